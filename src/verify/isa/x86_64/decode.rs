//! Decodes x86-64 instructions into their effect on control flow and their operand fields.

use iced_x86::{Code, Decoder, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::decoder;
use crate::verify::isa::{
    BranchTest, Continuation, FlowEffect, InstructionSweep, OperandField, OperandMeaning,
};

/// The test for a condition code, which is the low four bits of a `jcc` opcode. The lowest bit
/// negates the condition.
pub(super) const fn flags_test(code: u8) -> BranchTest {
    BranchTest::Invertible {
        condition: code >> 1,
        is_negated: code & 1 == 1,
    }
}

/// The instruction that `bytes` start with, and its length.
#[inline]
pub(super) fn flow_effect(bytes: &[u8], address: u64) -> (FlowEffect, u64) {
    let to = |length: u64, distance: i32| (address + length).wrapping_add_signed(distance.into());
    // Nearly every instruction between runs is one of these four forms of `jmp` and `jcc`, and
    // building a decoder costs more than reading them by hand.
    match *bytes {
        [0xeb, near, ..] => (FlowEffect::Jump(to(2, (near as i8).into())), 2),
        [0xe9, a, b, c, d, ..] => (FlowEffect::Jump(to(5, i32::from_le_bytes([a, b, c, d]))), 5),
        [opcode @ 0x70..=0x7f, near, ..] => {
            let target = to(2, (near as i8).into());
            (FlowEffect::Branch(flags_test(opcode & 15), target), 2)
        }
        [0x0f, opcode @ 0x80..=0x8f, a, b, c, d, ..] => {
            let target = to(6, i32::from_le_bytes([a, b, c, d]));
            (FlowEffect::Branch(flags_test(opcode & 15), target), 6)
        }
        _ => {
            let instruction = decoder(bytes, address).decode();
            (classify(&instruction), instruction.len() as u64)
        }
    }
}

fn classify(instruction: &Instruction) -> FlowEffect {
    let target = instruction.near_branch_target();
    if instruction.is_jcc_short_or_near() {
        // The decoder numbers conditions as the CPU does, but from one.
        return FlowEffect::Branch(flags_test(instruction.condition_code() as u8 - 1), target);
    }
    match instruction.mnemonic() {
        Mnemonic::Nop => FlowEffect::NoOperation,
        _ if instruction.code() == Code::Retnq => FlowEffect::Return,
        Mnemonic::Int3 => FlowEffect::Trap,
        // Calls come before the test for a target of zero, because a call to an undefined weak
        // function has that target.
        _ if instruction.is_call_near() => FlowEffect::Call(target),
        _ if target == 0 => counter_step(instruction).unwrap_or(FlowEffect::Other),
        Mnemonic::Jmp => FlowEffect::Jump(target),
        _ => FlowEffect::Branch(BranchTest::Other(instruction.code() as u16), target),
    }
}

/// Recognises the instructions that counter updates are made of. It does not check that the
/// registers and flags which they change are dead.
fn counter_step(instruction: &Instruction) -> Option<FlowEffect> {
    let moves_stack = |descent| FlowEffect::CounterStep {
        descent,
        store: None,
    };
    let writes_memory = instruction.op0_kind() == OpKind::Memory;
    let writes_stack_pointer = instruction.op0_register().full_register() == Register::RSP;
    match instruction.mnemonic() {
        Mnemonic::Push | Mnemonic::Pushfq => {}
        Mnemonic::Pop | Mnemonic::Popfq if !writes_memory && !writes_stack_pointer => {}
        Mnemonic::Lea if instruction.op0_register() == Register::RSP => {
            let is_step = instruction.memory_base() == Register::RSP
                && instruction.memory_index() == Register::None;
            return is_step.then(|| moves_stack(-(instruction.memory_displacement64() as i64)));
        }
        _ if writes_stack_pointer => return None,
        Mnemonic::Inc | Mnemonic::Add | Mnemonic::Mov if writes_memory => {
            return (instruction.memory_base() == Register::RIP).then(|| FlowEffect::CounterStep {
                descent: 0,
                store: Some(instruction.memory_displacement64()),
            });
        }
        Mnemonic::Mov | Mnemonic::Lea | Mnemonic::Lahf | Mnemonic::Sahf => {}
        // The overflow flag is saved by `seto`, and restored by an addition.
        Mnemonic::Seto | Mnemonic::Add if instruction.op0_register().is_gpr8() => {}
        _ => return None,
    }
    Some(moves_stack(-i64::from(
        instruction.stack_pointer_increment(),
    )))
}

pub(in crate::verify) struct IcedSweep<'a> {
    decoder: Decoder<'a>,
    instruction: Instruction,
}

impl<'a> IcedSweep<'a> {
    #[inline]
    pub(super) fn new(bytes: &'a [u8], address: u64) -> Self {
        Self {
            decoder: decoder(bytes, address),
            instruction: Instruction::default(),
        }
    }
}

impl InstructionSweep for IcedSweep<'_> {
    #[inline]
    fn advance(&mut self) -> Option<usize> {
        self.decoder.can_decode().then(|| {
            self.decoder.decode_out(&mut self.instruction);
            self.instruction.len()
        })
    }

    #[inline]
    fn is_invalid(&self) -> bool {
        self.instruction.is_invalid()
    }

    fn continuation(&self) -> Continuation {
        match self.instruction.flow_control() {
            _ if self.is_invalid() => Continuation::Invalid,
            FlowControl::Return
            | FlowControl::IndirectBranch
            | FlowControl::UnconditionalBranch => Continuation::Elsewhere,
            FlowControl::Interrupt | FlowControl::Exception => Continuation::Resumption,
            FlowControl::Next if self.instruction.code() == Code::Hlt => Continuation::Resumption,
            FlowControl::Next | FlowControl::ConditionalBranch => Continuation::Next,
            _ => Continuation::Return,
        }
    }

    #[inline]
    fn is_relative(&self) -> bool {
        self.instruction.op0_kind() == OpKind::NearBranch64
            || self.instruction.is_ip_rel_memory_operand()
    }

    fn fields(&self) -> impl Iterator<Item = OperandField> {
        let instruction = &self.instruction;
        let offsets = self.decoder.get_constant_offsets(instruction);
        let displacement = OperandField {
            offset: offsets.displacement_offset(),
            width: offsets.displacement_size(),
            meaning: match instruction.mnemonic() {
                _ if !instruction.is_ip_rel_memory_operand() => OperandMeaning::Number,
                Mnemonic::Lea => OperandMeaning::Address,
                _ => OperandMeaning::Access(instruction.memory_size().size() as u16),
            },
        };
        let immediate = OperandField {
            offset: offsets.immediate_offset(),
            width: offsets.immediate_size(),
            meaning: match instruction.op0_kind() {
                OpKind::NearBranch64 if instruction.is_call_near() => OperandMeaning::Call,
                OpKind::NearBranch64 => OperandMeaning::Jump,
                _ => OperandMeaning::Number,
            },
        };
        [displacement, immediate]
            .into_iter()
            .filter(|field| field.meaning != OperandMeaning::Number || field.width >= 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_does_not_change_what_a_branch_tests() {
        for opcode in 0x70..=0x7f {
            assert_eq!(
                flow_effect(&[0x3e, opcode, 9], 99).0,
                flow_effect(&[opcode, 9], 100).0
            );
        }
    }

    #[test]
    fn a_counter_step_accounts_for_the_stack_and_for_stores() {
        let step = |descent, store| FlowEffect::CounterStep { descent, store };
        let cases: [(&[u8], FlowEffect); 9] = [
            (&[0x48, 0x8d, 0x64, 0x24, 0x80], step(128, None)),
            (&[0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0], step(-128, None)),
            (&[0x50], step(8, None)),
            (&[0x9d], step(-8, None)),
            (&[0x04, 0x7f], step(0, None)),
            (&[0xf0, 0x48, 0xff, 0x05, 1, 0, 0, 0], step(0, Some(109))),
            // `inc (%rax)`, `mov %rax, %rsp` and `pop %rsp`.
            (&[0x48, 0xff, 0x00], FlowEffect::Other),
            (&[0x48, 0x89, 0xc4], FlowEffect::Other),
            (&[0x5c], FlowEffect::Other),
        ];
        for (bytes, expected) in cases {
            assert_eq!(flow_effect(bytes, 100), (expected, bytes.len() as u64));
        }
    }
}
