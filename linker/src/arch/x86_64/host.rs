//! Running linked code in an x86-64 Linux process, by the System V calling convention.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::mem;

use object::elf;

use super::X86_64;
use crate::arch::host::{ArgumentWrapper, DynamicRelocationTypes, HostSupport, MainCaller};
use crate::{Arch, Batch, EdgeKind, Target};

/// The encodings of `rdi`, `rsi`, `rdx` and `rcx`, which hold the first four arguments.
const ARGUMENT_REGISTERS: [u8; 4] = [7, 6, 2, 1];
const MOVABS_RAX: [u8; 2] = [0x48, 0xb8];
const JMP_RAX: [u8; 2] = [0xff, 0xe0];

impl Arch {
    /// The CPU that this process runs on, and the only one that a [`Session`](crate::Session) can
    /// link for.
    pub fn host() -> Self {
        X86_64
    }

    pub(crate) fn host_support() -> &'static dyn HostSupport {
        &X86Host
    }
}

struct X86Host;

impl HostSupport for X86Host {
    fn page_size(&self) -> u64 {
        4096
    }

    fn relative_reach(&self) -> u64 {
        (1 << 31) - (1 << 20)
    }

    fn dynamic_relocation_types(&self) -> DynamicRelocationTypes {
        DynamicRelocationTypes {
            jump_slot: elf::R_X86_64_JUMP_SLOT,
            tls_module: elf::R_X86_64_DTPMOD64,
            tls_module_offset: elf::R_X86_64_DTPOFF64,
            tls_thread_offset: elf::R_X86_64_TPOFF64,
        }
    }

    /// For `atexit`, which passes on one argument and adds a null pointer, this gives:
    ///
    /// ```text
    /// xor    %esi, %esi
    /// lea    last(%rip), %rdx
    /// movabs $callee, %rax
    /// jmp    *%rax
    /// ```
    fn write_wrapper(&self, wrapper: ArgumentWrapper, batch: &mut Batch<'_>) {
        let last = wrapper.passed + wrapper.nulls;
        for register in &ARGUMENT_REGISTERS[wrapper.passed..last] {
            batch.extend(&[0x31, 0xc0 | register << 3 | register]);
        }
        batch.extend(&[0x48, 0x8d, 0x05 | ARGUMENT_REGISTERS[last] << 3]);
        batch.push_field(EdgeKind::Delta32, wrapper.last, -4);
        batch.extend(&MOVABS_RAX);
        batch.push_field(EdgeKind::Pointer64, Target::Absolute(wrapper.callee), 0);
        batch.extend(&JMP_RAX);
    }

    fn main_caller(&self) -> MainCaller {
        call_as_outermost_frame
    }

    unsafe fn call_ifunc_resolver(&self, resolver: u64) -> u64 {
        // SAFETY: the caller answers for the resolver, which takes no arguments on this CPU.
        unsafe { mem::transmute::<u64, extern "C" fn() -> u64>(resolver)() }
    }
}

/// The first three arguments are already in the registers where `function` expects them. The `push`
/// aligns the stack to 16 bytes, and an undefined return address tells unwinders to stop.
#[unsafe(naked)]
unsafe extern "C" fn call_as_outermost_frame(
    argc: c_int,
    argv: *mut *mut c_char,
    envp: *mut *mut c_char,
    function: u64,
) -> c_int {
    std::arch::naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined rip",
        "push rax",
        ".cfi_adjust_cfa_offset 8",
        "call rcx",
        "pop rcx",
        ".cfi_adjust_cfa_offset -8",
        "ret",
        ".cfi_endproc",
    )
}
