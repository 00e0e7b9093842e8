//! Recognises particular sequences of instructions: leaf code that can be inlined, and the idioms
//! of runtimes that care where code lies. The trait `Semantics` says what each answer is for.

use iced_x86::{Code, FlowControl, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::decoder;
use crate::ir::Site;

/// Rejects any transfer of control, any use of rsp or the shadow stack, and `hlt`.
pub(super) fn ignores_the_stack(bytes: &[u8]) -> bool {
    let mut info_factory = InstructionInfoFactory::new();
    decoder(bytes, 0).into_iter().all(|instruction| {
        let mut used = info_factory.info(&instruction).used_registers().iter();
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

/// Matches `ret` and `rep ret`.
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

/// Before the call to `__morestack`, the sizes of the frame and of the arguments are put in r10 and
/// r11. A `ret` follows the call.
pub(super) fn calls_morestack(code: &[u8], call: &Site) -> bool {
    code.get(call.end() as usize) == Some(&0xc3) && {
        let before = &code[(call.offset as usize).saturating_sub(32)..call.offset as usize];
        let sets = |opcode| {
            before
                .windows(2)
                .any(|pair| pair[0] & 0xf7 == 0x41 && pair[1] == opcode)
        };
        sets(0xba) && (sets(0xbb) || before.ends_with(&[0x45, 0x31, 0xdb]))
    }
}

/// Looks for an `and` that could round an address down, and for
/// `PROT_READ | PROT_WRITE | PROT_EXEC` as the third argument.
pub(super) fn unprotects_a_page(bytes: &[u8]) -> bool {
    const READ_WRITE_EXECUTE: u32 = 7;
    let all = || decoder(bytes, 0).into_iter();
    all().any(|it| {
        it.mnemonic() == Mnemonic::And
            && it.op0_register().is_gpr64()
            && it.op0_register() != Register::RSP
    }) && all().any(|it| {
        (it.code(), it.op0_register(), it.immediate32())
            == (Code::Mov_r32_imm32, Register::EDX, READ_WRITE_EXECUTE)
    })
}

/// Matches `mov $15, %rax` or `mov $15, %eax`, followed by `syscall`.
pub(super) fn returns_from_signal(code: &[u8]) -> bool {
    matches!(
        code,
        [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05, ..] | [0xb8, 15, 0, 0, 0, 0x0f, 0x05, ..]
    )
}

/// libgcc compares with the last eight of those bytes as one immediate.
pub(super) fn looks_for_signal_return(code: &[u8]) -> bool {
    memchr::memmem::find(code, &[0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05]).is_some()
}
