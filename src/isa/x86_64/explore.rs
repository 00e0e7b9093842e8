//! Reads bytes whose extent as code is not known: follows direct control flow through them, finds
//! where their padding starts, and measures single instructions.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic};

use super::decoder;
use super::padding::padding_length;
use crate::ir::bits;
use crate::isa::Explored;

/// Assumes that every call returns, and does not enter callees.
pub(super) fn explore(bytes: &[u8], address: u64) -> Explored {
    let mut explored = Explored {
        reached: vec![0; bits::words_for(bytes.len())],
        ..Explored::default()
    };
    let mut pending = vec![0];
    while let Some(offset) = pending.pop() {
        if offset >= bytes.len() || bits::get(&explored.reached, offset) {
            continue;
        }
        bits::set(&mut explored.reached, offset);
        let instruction = decoder(&bytes[offset..], address + offset as u64).decode();
        let (flow, next) = (instruction.flow_control(), offset + instruction.len());
        explored.end = explored.end.max(next);
        // Zero bytes decode as `add %al, (%rax)`, which no real code holds.
        explored.is_implausible |= instruction.is_invalid()
            || instruction.code() == Code::Add_rm8_r8 && bytes[offset..].starts_with(&[0, 0]);
        explored.jumps_through_register |=
            flow == FlowControl::IndirectBranch && !instruction.is_ip_rel_memory_operand();
        if instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand() {
            explored.addresses.push(instruction.ip_rel_memory_address());
        }
        let target = instruction.near_branch_target();
        if target != 0
            && (flow == FlowControl::Call || target.wrapping_sub(address) >= bytes.len() as u64)
        {
            explored.callees.push(target);
        } else if target != 0 && !skips_lock_prefix(&instruction, &bytes[next..]) {
            pending.push((target - address) as usize);
        }
        let stops = matches!(
            flow,
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch | FlowControl::Return
        );
        if !stops && !instruction.is_invalid() {
            pending.push(next);
        }
    }
    explored
}

/// Whether `instruction` branches over a `lock` prefix at the start of `following`, as old glibc
/// does while there is only one thread:
///
/// ```text
///    je 1f
///    lock
/// 1: cmpxchg %ecx, (%rdx)
/// ```
///
/// Such a branch gets no site, and is copied together with the instruction that it leads into.
pub(super) fn skips_lock_prefix(instruction: &Instruction, following: &[u8]) -> bool {
    instruction.is_jcc_short()
        && instruction.near_branch64() == instruction.next_ip() + 1
        && following.first() == Some(&0xf0)
}

/// Decodes from the start, because the last bytes of an instruction can look like padding.
pub(super) fn code_length(bytes: &[u8]) -> usize {
    let (mut end, mut tested_from) = (0, 0);
    for instruction in decoder(bytes, 0) {
        end = bytes.len().min(instruction.next_ip() as usize);
        // A run of padding in the middle of the code is measured once, and not again from each of
        // its instructions.
        if end >= tested_from {
            tested_from = end + padding_length(&bytes[end..]);
            if tested_from == bytes.len() {
                break;
            }
        }
    }
    end
}

pub(super) fn count_instructions(bytes: &[u8]) -> u64 {
    let (mut decoder, mut instruction) = (decoder(bytes, 0), Instruction::default());
    let mut count = 0;
    while decoder.can_decode() {
        decoder.decode_out(&mut instruction);
        count += 1;
    }
    count
}

pub(super) fn first_instruction(bytes: &[u8], address: u64) -> (u64, Option<u64>) {
    let to =
        |length: u64, distance: i32| Some((address + length).wrapping_add_signed(distance.into()));
    // Callers nearly always ask about one of these four branches, and matching them costs less than
    // building a decoder.
    match *bytes {
        [0xeb, near, ..] => (2, to(2, (near as i8).into())),
        [0xe9, a, b, c, d, ..] => (5, to(5, i32::from_le_bytes([a, b, c, d]))),
        [0x70..=0x7f, _, ..] => (2, None),
        [0x0f, 0x80..=0x8f, _, _, _, _, ..] => (6, None),
        _ => {
            let instruction = decoder(bytes, address).decode();
            let is_jump = instruction.is_jmp_short_or_near();
            (
                instruction.len().max(1) as u64,
                is_jump.then(|| instruction.near_branch_target()),
            )
        }
    }
}
