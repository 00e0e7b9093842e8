//! Translates iced-x86's view of operands into the neutral terms of the IR.

use iced_x86::{Instruction, Mnemonic, OpAccess};

use crate::ir::{Memory, Register};

pub(super) fn is_read(access: OpAccess) -> bool {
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

/// The 64-bit register that `register` is a part of, if it is a general register.
pub(super) fn general_register(register: iced_x86::Register) -> Option<Register> {
    register
        .is_gpr()
        .then(|| Register(register.full_register().number() as u8))
}

/// The instruction's memory operand, unless it is thread-local. The decoder has already turned a
/// RIP-relative displacement into the address that it names.
pub(super) fn memory_operand(instruction: &Instruction) -> Option<Memory> {
    let is_thread_local = matches!(
        instruction.segment_prefix(),
        iced_x86::Register::FS | iced_x86::Register::GS
    );
    (!is_thread_local).then(|| Memory {
        base: general_register(instruction.memory_base()),
        index: general_register(instruction.memory_index()),
        scale: instruction.memory_index_scale() as u8,
        displacement: instruction.memory_displacement64(),
    })
}
