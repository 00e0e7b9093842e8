//! Describes instructions as [`Step`]s.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};

use super::abi::RETURN_VALUE;
use super::decoder;
use crate::ir::{Memory, Operand, Operation, Register, Step};
use crate::isa::semantics::StepDecoder;

pub(super) struct X86StepDecoder {
    facts: InstructionInfoFactory,
    steps: Vec<Step>,
}

impl Default for X86StepDecoder {
    fn default() -> Self {
        Self {
            facts: InstructionInfoFactory::new(),
            steps: Vec::new(),
        }
    }
}

impl StepDecoder for X86StepDecoder {
    fn decode(&mut self, bytes: &[u8], address: u64) -> &[Step] {
        self.steps.clear();
        for instruction in decoder(bytes, address) {
            let step = self.step(&instruction);
            self.steps.push(step);
        }
        &self.steps
    }
}

impl X86StepDecoder {
    fn step(&mut self, instruction: &Instruction) -> Step {
        let info = self.facts.info(instruction);
        let computes =
            instruction.rflags_modified() != 0 || instruction.mnemonic() == Mnemonic::Lea;
        let operation = operation(instruction).unwrap_or(if computes {
            Operation::Compute
        } else {
            Operation::Other
        });
        let written = u64::from(matches!(operation, Operation::Call(_))) << RETURN_VALUE.0;
        let mut step = Step {
            address: instruction.ip(),
            written,
            read: 0,
            loaded: None,
            stored: None,
            operation,
        };
        for used in info.used_registers() {
            let bit = general(used.register()).map_or(0, |register| 1 << register.0);
            step.written |= if is_write(used.access()) { bit } else { 0 };
            step.read |= if is_read(used.access()) { bit } else { 0 };
        }
        if let Some(index) = instruction
            .op_kinds()
            .position(|kind| kind == OpKind::Memory)
        {
            let access = info.op_access(index as u32);
            step.loaded = memory(instruction).filter(|_| is_read(access));
            step.stored = memory(instruction).filter(|_| is_write(access));
        }
        step
    }
}

fn is_read(access: OpAccess) -> bool {
    matches!(
        access,
        OpAccess::Read | OpAccess::CondRead | OpAccess::ReadWrite | OpAccess::ReadCondWrite
    )
}

pub(super) fn is_write(access: OpAccess) -> bool {
    matches!(
        access,
        OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite
    )
}

pub(super) fn is_conditional_move(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(
        mnemonic,
        Cmova
            | Cmovae
            | Cmovb
            | Cmovbe
            | Cmove
            | Cmovg
            | Cmovge
            | Cmovl
            | Cmovle
            | Cmovne
            | Cmovno
            | Cmovnp
            | Cmovns
            | Cmovo
            | Cmovp
            | Cmovs
    )
}

pub(super) fn general(register: iced_x86::Register) -> Option<Register> {
    register
        .is_gpr()
        .then(|| Register(register.full_register().number() as u8))
}

pub(super) fn memory(instruction: &Instruction) -> Option<Memory> {
    let is_thread_local = matches!(
        instruction.segment_prefix(),
        iced_x86::Register::FS | iced_x86::Register::GS
    );
    (!is_thread_local).then(|| Memory {
        base: general(instruction.memory_base()),
        index: general(instruction.memory_index()),
        scale: instruction.memory_index_scale() as u8,
        displacement: instruction.memory_displacement64(),
    })
}

/// An operand and its width in bytes.
fn operand(instruction: &Instruction, index: u32) -> Option<(Operand, u8)> {
    match instruction.op_kind(index) {
        OpKind::Register => {
            let register = instruction.op_register(index);
            Some((Operand::Register(general(register)?), register.size() as u8))
        }
        OpKind::Memory => Some((
            Operand::Memory(memory(instruction)?),
            instruction.memory_size().size() as u8,
        )),
        _ => Some((Operand::Constant(instruction.try_immediate(index).ok()?), 8)),
    }
}

fn operation(instruction: &Instruction) -> Option<Operation> {
    let register = || {
        instruction
            .op0_register()
            .is_gpr64()
            .then(|| general(instruction.op0_register()))?
    };
    let copy = |signed| {
        let ((to, to_width), (from, width)) = (operand(instruction, 0)?, operand(instruction, 1)?);
        // Writing one or two bytes of a register leaves the rest of it.
        (to_width >= 4).then_some(Operation::Copy {
            to,
            from,
            width: width.min(to_width),
            signed,
        })
    };
    match instruction.mnemonic() {
        Mnemonic::Mov | Mnemonic::Movzx => copy(false),
        Mnemonic::Movsxd | Mnemonic::Movsx => copy(true),
        Mnemonic::Cdqe => {
            let to = Operand::Register(RETURN_VALUE);
            Some(Operation::Copy {
                to,
                from: to,
                width: 4,
                signed: true,
            })
        }
        Mnemonic::Add => {
            let to = register()?;
            Some(Operation::Add {
                to,
                left: Operand::Register(to),
                right: operand(instruction, 1)?.0,
            })
        }
        Mnemonic::Lea => {
            let (to, address) = (register()?, memory(instruction)?);
            let constant = Operand::Constant(address.displacement);
            match (
                address.base,
                address.index,
                address.scale,
                address.displacement,
            ) {
                (None, None, ..) => Some(Operation::Copy {
                    to: Operand::Register(to),
                    from: constant,
                    width: 8,
                    signed: false,
                }),
                (Some(base), None, ..) => Some(Operation::Add {
                    to,
                    left: Operand::Register(base),
                    right: constant,
                }),
                (Some(base), Some(index), 1, 0) => Some(Operation::Add {
                    to,
                    left: Operand::Register(base),
                    right: Operand::Register(index),
                }),
                _ => None,
            }
        }
        Mnemonic::Cmp | Mnemonic::And => Some(Operation::Limit(instruction.try_immediate(1).ok()?)),
        Mnemonic::Call => Some(Operation::Call(
            instruction
                .is_call_near()
                .then(|| instruction.near_branch64()),
        )),
        Mnemonic::Jmp => Some(Operation::Jump(operand(instruction, 0)?.0)),
        mnemonic if is_conditional_move(mnemonic) => Some(Operation::Select {
            to: register()?,
            from: operand(instruction, 1)?.0,
        }),
        _ => None,
    }
}
