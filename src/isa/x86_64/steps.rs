//! Summarises instructions as [`Step`]s. Only the moves, additions, bounds checks and transfers
//! that compilers build a jump table's dispatch from get an exact [`Operation`].

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpKind};

use super::abi::RETURN_VALUE;
use super::decoder;
use super::operands::{general_register, is_conditional_move, is_read, is_write, memory_operand};
use crate::ir::{Operand, Operation, Step};
use crate::isa::StepDecoder;

pub(super) struct X86StepDecoder {
    info_factory: InstructionInfoFactory,
    steps: Vec<Step>,
}

impl Default for X86StepDecoder {
    fn default() -> Self {
        Self {
            info_factory: InstructionInfoFactory::new(),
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
        let info = self.info_factory.info(instruction);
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
            let bit = general_register(used.register()).map_or(0, |register| 1 << register.0);
            step.written |= if is_write(used.access()) { bit } else { 0 };
            step.read |= if is_read(used.access()) { bit } else { 0 };
        }
        if let Some(index) = instruction
            .op_kinds()
            .position(|kind| kind == OpKind::Memory)
        {
            let access = info.op_access(index as u32);
            step.loaded = memory_operand(instruction).filter(|_| is_read(access));
            step.stored = memory_operand(instruction).filter(|_| is_write(access));
        }
        step
    }
}

/// An operand and its width in bytes.
fn operand(instruction: &Instruction, index: u32) -> Option<(Operand, u8)> {
    match instruction.op_kind(index) {
        OpKind::Register => {
            let register = instruction.op_register(index);
            Some((
                Operand::Register(general_register(register)?),
                register.size() as u8,
            ))
        }
        OpKind::Memory => Some((
            Operand::Memory(memory_operand(instruction)?),
            instruction.memory_size().size() as u8,
        )),
        _ => Some((Operand::Constant(instruction.try_immediate(index).ok()?), 8)),
    }
}

/// Returns `None` if no [`Operation`] describes the instruction exactly.
fn operation(instruction: &Instruction) -> Option<Operation> {
    // The destination, if it is a 64-bit general register.
    let register = || {
        instruction
            .op0_register()
            .is_gpr64()
            .then(|| general_register(instruction.op0_register()))?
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
            let (to, address) = (register()?, memory_operand(instruction)?);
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
