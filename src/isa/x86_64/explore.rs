//! Follows direct control flow through bytes whose extent as code is not known.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic};

use super::{decoder, padding_length};
use crate::ir::bits;

/// What direct control flow reaches from the first byte.
#[derive(Default)]
pub(crate) struct Explored {
    /// A bit for each instruction that is reached.
    pub(super) reached: Vec<u64>,
    /// The offset past the last of them.
    pub(crate) end: usize,
    /// Where its calls lead, and the jumps that leave the bytes.
    pub(crate) callees: Vec<u64>,
    /// The addresses that it takes.
    pub(crate) addresses: Vec<u64>,
    pub(crate) jumps_through_register: bool,
    /// It reaches bytes that do not decode, or that no program would hold.
    pub(crate) is_implausible: bool,
}

pub(crate) fn explore(bytes: &[u8], address: u64) -> Explored {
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

/// Old glibc branches over a lock prefix while there is one thread. Such a branch is copied along
/// with the instruction that it leads into.
pub(super) fn skips_lock_prefix(instruction: &Instruction, following: &[u8]) -> bool {
    instruction.is_jcc_short()
        && instruction.near_branch64() == instruction.next_ip() + 1
        && following.first() == Some(&0xf0)
}

/// The length of `bytes` without the padding after their last instruction.
pub(crate) fn code_length(bytes: &[u8]) -> usize {
    let (mut end, mut tested_from) = (0, 0);
    for instruction in decoder(bytes, 0) {
        end = bytes.len().min(instruction.next_ip() as usize);
        // Padding that code follows is tested once, not again from each of its bytes.
        if end >= tested_from {
            tested_from = end + padding_length(&bytes[end..]);
            if tested_from == bytes.len() {
                break;
            }
        }
    }
    end
}

/// Decodes `bytes` from one end to the other, and keeps nothing.
pub(crate) fn count_instructions(bytes: &[u8]) -> u64 {
    let (mut decoder, mut instruction) = (decoder(bytes, 0), iced_x86::Instruction::default());
    let mut count = 0;
    while decoder.can_decode() {
        decoder.decode_out(&mut instruction);
        count += 1;
    }
    count
}
