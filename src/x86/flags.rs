//! What becomes of the status flags from some instruction on.

use iced_x86::{FlowControl, Instruction, Mnemonic, RflagsBits};

use super::decoder;

/// How many instructions are looked at.
const HORIZON: usize = 64;
const STATUS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FlagFate {
    Overwritten,
    Read,
    /// They reach a return, an indirect transfer or the horizon.
    PassedOn,
}

/// Follows direct jumps and calls. `code_at` gives the input's bytes from an address on.
pub(crate) fn flag_fate<'a>(code_at: impl Fn(u64) -> &'a [u8], address: u64) -> FlagFate {
    let mut live = STATUS;
    let mut decoder = decoder(code_at(address), address);
    for _ in 0..HORIZON {
        let instruction = decoder.decode();
        match instruction.flow_control() {
            FlowControl::Next | FlowControl::ConditionalBranch
                if instruction.rflags_read() & live != 0 =>
            {
                return FlagFate::Read;
            }
            FlowControl::Next => live &= !surely_written(&instruction),
            FlowControl::UnconditionalBranch | FlowControl::Call
                if instruction.near_branch_target() != 0 =>
            {
                let target = instruction.near_branch_target();
                decoder = super::decoder(code_at(target), target);
            }
            _ => break,
        }
        if live == 0 {
            return FlagFate::Overwritten;
        }
    }
    FlagFate::PassedOn
}

/// With a count of zero, shifts and repeated comparisons change nothing.
fn surely_written(instruction: &Instruction) -> u32 {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    match instruction.mnemonic() {
        Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shld | Shr | Shrd if !has_count(instruction) => 0,
        _ if instruction.is_string_instruction() => 0,
        _ => instruction.rflags_modified(),
    }
}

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

/// Whether `bytes` end in a jump to a sum that was just made. The flags then tell only of an address.
pub(crate) fn jumps_to_sum(bytes: &[u8]) -> bool {
    let last_two = decoder(bytes, 0)
        .into_iter()
        .fold([Instruction::default(); 2], |[_, last], next| [last, next]);
    let [sum, jump] = last_two;
    sum.mnemonic() == Mnemonic::Add
        && jump.op0_register().is_gpr64()
        && sum.op0_register() == jump.op0_register()
}
