//! Where the System V ABI and Linux put things, as far as following an address needs it.

pub(crate) use super::steps::{FRAME_POINTER, RETURN_VALUE, STACK_POINTER};
use crate::ir::Register;

/// The registers of the first six arguments: rdi, rsi, rdx, rcx, r8 and r9.
pub(crate) const ARGUMENTS: [Register; 6] = [
    Register(7),
    Register(6),
    Register(2),
    Register(1),
    Register(8),
    Register(9),
];

/// A call moves the stack pointer down by this much.
pub(crate) const RETURN_ADDRESS_SIZE: i32 = 8;

/// The offset of `uc_mcontext.gregs[REG_RIP]` in the `ucontext_t` that a signal handler receives.
pub(crate) const INTERRUPTED_ADDRESS_OFFSET: i32 = 168;

/// The number by which unwind rules name the stack or frame pointer.
pub(crate) fn dwarf_number(register: Register) -> u8 {
    if register == STACK_POINTER { 7 } else { 6 }
}

/// Whether `code` starts with the system call `rt_sigreturn`. The C library hands the address of
/// such code to the kernel whenever it installs a signal handler.
pub(crate) fn returns_from_signal(code: &[u8]) -> bool {
    matches!(
        code,
        [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05, ..] | [0xb8, 15, 0, 0, 0, 0x0f, 0x05, ..]
    )
}

/// Whether `code` compares bytes with those of that system call, as libgcc's unwinder does where it
/// finds no unwind entry.
pub(crate) fn looks_for_signal_return(code: &[u8]) -> bool {
    memchr::memmem::find(code, &[0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05]).is_some()
}

/// The offset of `si_addr` in the `siginfo_t` that a signal handler receives.
pub(crate) const SIGNAL_ADDRESS_OFFSET: i32 = 16;
