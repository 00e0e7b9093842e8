//! Describes instructions as [`Step`]s.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};
use relace_linker::EdgeKind;

use super::decoder;
use crate::ir::{Memory, Operand, Operation, Register, Step};

pub(crate) const RETURN_VALUE: Register = Register(0);
pub(crate) const STACK_POINTER: Register = Register(4);
pub(crate) const FRAME_POINTER: Register = Register(5);
/// The registers that a call preserves: rbx, rbp and r12 to r15.
const PRESERVED: u64 = 0xf028;

pub(crate) fn survives_calls(register: Register) -> bool {
    PRESERVED & register.bit() != 0
}

/// The field through which the first instruction of `bytes` names `value`: its offset, and the
/// kind and addend of an edge that would make it name something else.
pub(crate) fn constant_field(
    bytes: &[u8],
    address: u64,
    value: u64,
) -> Option<(u8, EdgeKind, i64)> {
    let mut decoder = decoder(bytes, address);
    let instruction = decoder.decode();
    let offsets = decoder.get_constant_offsets(&instruction);
    if offsets.displacement_size() == 4 && instruction.memory_displacement64() == value {
        let field = offsets.displacement_offset() as u8;
        return Some(match instruction.is_ip_rel_memory_operand() {
            true => (
                field,
                EdgeKind::Delta32,
                i64::from(field) - instruction.len() as i64,
            ),
            false => (field, EdgeKind::Pointer32Signed, 0),
        });
    }
    let kind = match offsets.immediate_size() {
        4 => EdgeKind::Pointer32Signed,
        8 => EdgeKind::Pointer64,
        _ => return None,
    };
    (instruction.try_immediate(1).ok()? == value).then_some((
        offsets.immediate_offset() as u8,
        kind,
        0,
    ))
}

/// Whether `memory` looks like a place where a register is spilled.
pub(crate) fn is_stack_slot(memory: Memory) -> bool {
    memory.index.is_none() && matches!(memory.base, Some(STACK_POINTER | FRAME_POINTER))
}

pub(crate) struct StepDecoder(InstructionInfoFactory);

impl Default for StepDecoder {
    fn default() -> Self {
        Self(InstructionInfoFactory::new())
    }
}

impl StepDecoder {
    /// A call changes only the return value: GCC keeps values in scratch registers across calls
    /// that it knows to leave them alone.
    pub(crate) fn decode(&mut self, bytes: &[u8], address: u64, steps: &mut impl Extend<Step>) {
        steps.extend(
            decoder(bytes, address)
                .into_iter()
                .map(|instruction| self.step(&instruction)),
        );
    }

    fn step(&mut self, instruction: &Instruction) -> Step {
        let info = self.0.info(instruction);
        let computes =
            instruction.rflags_modified() != 0 || instruction.mnemonic() == Mnemonic::Lea;
        let operation = operation(instruction).unwrap_or(if computes {
            Operation::Compute
        } else {
            Operation::Other
        });
        let written = u16::from(matches!(operation, Operation::Call(_))) << RETURN_VALUE.0;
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
