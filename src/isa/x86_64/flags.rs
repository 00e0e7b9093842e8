//! Liveness of the status flags from a given instruction on. Code that changes the flags, such as
//! an inserted comparison, may go only where they are dead.
//!
//! Hand-written assembly can pass flags across calls and jumps, so the search assumes no calling
//! convention. It follows every direct branch and call, and tracks for each path which flags still
//! hold their original values.

use iced_x86::{FlowControl, Instruction, Mnemonic, RflagsBits};
use smallvec::{SmallVec, smallvec};

use super::decoder;
use crate::isa::FlagFate;

/// How many instructions are looked at in all. An initialiser may store thousands of words in a
/// row.
const INSTRUCTION_LIMIT: usize = 1 << 16;
/// How many straight-line runs of instructions are looked at.
const PATH_LIMIT: usize = 1024;
const STATUS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;

pub(super) fn flag_fate<'a>(code_at: impl Fn(u64) -> &'a [u8], address: u64) -> FlagFate {
    // Each of these pairs is an address, and the flags that are still live there.
    let mut pending: SmallVec<[(u64, u32); 8]> = smallvec![(address, STATUS)];
    let mut visited = SmallVec::<[(u64, u32); 8]>::new();
    // The code after a call is searched only once some callee is seen to return with flags still
    // live, because what follows a call that never returns is unrelated. `returned` collects those
    // flags.
    let mut after_calls = SmallVec::<[u64; 8]>::new();
    let (mut fate, mut budget, mut returned) = (FlagFate::Overwritten, INSTRUCTION_LIMIT, 0);
    while let Some((start, mut live)) = pending.pop() {
        if visited.contains(&(start, live)) {
            continue;
        }
        visited.push((start, live));
        let mut decoder = decoder(code_at(start), start);
        while live != 0 {
            let instruction = decoder.decode();
            let (flow, target) = (instruction.flow_control(), instruction.near_branch_target());
            if budget == 0 || visited.len() > PATH_LIMIT {
                return FlagFate::Read;
            } else if flow != FlowControl::Next && target == 0 {
                fate = FlagFate::PassedOn;
                if flow == FlowControl::Return {
                    returned |= live;
                    pending.extend(after_calls.iter().map(|&it| (it, returned)));
                }
                break;
            } else if instruction.rflags_read() & live != 0 {
                return FlagFate::Read;
            }
            budget -= 1;
            live &= !surely_written(&instruction);
            pending.extend((target != 0).then_some((target, live)));
            if flow == FlowControl::Call {
                after_calls.push(instruction.next_ip());
                pending.extend((returned != 0).then_some((instruction.next_ip(), returned)));
            }
            if matches!(flow, FlowControl::UnconditionalBranch | FlowControl::Call) {
                break;
            }
        }
    }
    fate
}

/// The flags that `instruction` overwrites whenever it runs. With a count of zero, shifts and
/// repeated string comparisons change none.
fn surely_written(instruction: &Instruction) -> u32 {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    match instruction.mnemonic() {
        Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shld | Shr | Shrd if !has_count(instruction) => 0,
        _ if instruction.is_string_instruction() => 0,
        _ => instruction.rflags_modified(),
    }
}

/// Whether a shift has a constant count that is not zero after the CPU has masked it.
fn has_count(shift: &Instruction) -> bool {
    let mask = if shift.op0_register().is_gpr64() {
        63
    } else {
        31
    };
    shift
        .try_immediate(shift.op_count() - 1)
        .is_ok_and(|count| count & mask != 0)
}

pub(super) fn jumps_to_sum(bytes: &[u8]) -> bool {
    let last_two = decoder(bytes, 0)
        .into_iter()
        .fold([Instruction::default(); 2], |[_, last], next| [last, next]);
    let [sum, jump] = last_two;
    sum.mnemonic() == Mnemonic::Add
        && jump.op0_register().is_gpr64()
        && sum.op0_register() == jump.op0_register()
}

#[test]
fn flags_are_followed_through_repeated_calls_and_long_runs() {
    let fate = |code: &[u8]| flag_fate(|address| &code[address as usize - 0x100..], 0x100);
    let (add_carry, clear, ret) = ([0x11, 0xc0], [0x31, 0xc0], [0xc3]);
    // Both calls lead to the last byte.
    let calls = [0xe8, 8, 0, 0, 0, 0xe8, 3, 0, 0, 0];
    assert_eq!(
        fate(&[&calls[..], &add_carry, &ret, &ret].concat()),
        FlagFate::Read
    );
    let stores = [0x89, 0x07].repeat(10_000);
    assert_eq!(
        fate(&[&stores[..], &clear, &ret].concat()),
        FlagFate::Overwritten
    );
    assert_eq!(
        fate(&[&stores[..], &add_carry, &ret].concat()),
        FlagFate::Read
    );
}
