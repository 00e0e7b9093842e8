//! What small functions without a frame look like.

use iced_x86::{FlowControl, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::decoder;

pub(super) fn ignores_the_stack(bytes: &[u8]) -> bool {
    let mut facts = InstructionInfoFactory::new();
    decoder(bytes, 0).into_iter().all(|instruction| {
        let mut used = facts.info(&instruction).used_registers().iter();
        instruction.flow_control() == FlowControl::Next
            && !used.any(|it| it.register().full_register() == Register::RSP)
            && !matches!(
                instruction.mnemonic(),
                Mnemonic::Rdsspd
                    | Mnemonic::Rdsspq
                    | Mnemonic::Incsspd
                    | Mnemonic::Incsspq
                    | Mnemonic::Rstorssp
                    | Mnemonic::Saveprevssp
                    | Mnemonic::Hlt
            )
    })
}

pub(super) fn is_plain_return(bytes: &[u8]) -> bool {
    matches!(bytes, [0xc3] | [0xf3, 0xc3])
}

pub(super) fn is_lone_access(bytes: &[u8]) -> bool {
    let mut decoder = decoder(bytes, 0);
    let (access, next) = (decoder.decode(), decoder.decode());
    access.op_kinds().any(|kind| kind == OpKind::Memory)
        && access.memory_base().is_gpr64()
        && !matches!(access.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)
        && next.flow_control() == FlowControl::Return
}
