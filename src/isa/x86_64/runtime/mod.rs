//! The routines that a file can gain. They use no library and no thread-local storage.

mod huge_pages;
mod map_counters;
mod recorder;
mod wrappers;

use iced_x86::code_asm::*;
use iced_x86::{BlockEncoderOptions, IcedError};
use relace_linker::{Batch, Edge, EdgeKind, Target};

pub(crate) use self::huge_pages::{HUGE_PAGE_SIZE, use_huge_pages};
pub(crate) use self::map_counters::map_counters;
pub(crate) use self::recorder::recorder;
pub(crate) use self::wrappers::{
    call_before, call_each, call_sparing, jump_through, locate_in_thread,
};
use super::JUMP_OPCODE;

/// Linux's system calls.
mod call {
    pub const READ: u32 = 0;
    pub const OPEN: u32 = 2;
    pub const CLOSE: u32 = 3;
    pub const FSTAT: u32 = 5;
    pub const MMAP: u32 = 9;
    pub const MPROTECT: u32 = 10;
    pub const MUNMAP: u32 = 11;
    pub const SIGPROCMASK: u32 = 14;
    pub const PREAD: u32 = 17;
    pub const PWRITE: u32 = 18;
    pub const MREMAP: u32 = 25;
    pub const MADVISE: u32 = 28;
    pub const NANOSLEEP: u32 = 35;
    pub const CLONE: u32 = 56;
    pub const EXIT: u32 = 60;
    pub const FCNTL: u32 = 72;
    pub const FLOCK: u32 = 73;
    pub const UNLINK: u32 = 87;
    pub const GETRLIMIT: u32 = 97;
    pub const GETUID: u32 = 102;
    pub const GETGID: u32 = 104;
    pub const GETEUID: u32 = 107;
    pub const GETEGID: u32 = 108;
    pub const PRCTL: u32 = 157;
    pub const CLOSE_RANGE: u32 = 436;
}

const SAVED: [AsmRegister64; 15] = [
    rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15,
];

/// An assembler whose code can name link targets.
struct Routine {
    code: CodeAssembler,
    /// The ends of instructions whose last four bytes are the distance to a target.
    fields: Vec<(CodeLabel, Target)>,
}

impl Routine {
    fn new() -> Result<Self, IcedError> {
        Ok(Self {
            code: CodeAssembler::new(64)?,
            fields: Vec::new(),
        })
    }

    fn place(&mut self, label: &mut CodeLabel) -> Result<(), IcedError> {
        self.code.set_label(label)?;
        self.code.zero_bytes()
    }

    /// A label for the next instruction.
    fn here(&mut self) -> Result<CodeLabel, IcedError> {
        let mut label = self.code.create_label();
        self.place(&mut label)?;
        Ok(label)
    }

    fn with_field(&mut self, opcode: &[u8], target: Target) -> Result<(), IcedError> {
        self.code.db(opcode)?;
        self.code.dd(&[0])?;
        let end = self.here()?;
        self.fields.push((end, target));
        Ok(())
    }

    /// `lea TARGET(%rip), REGISTER`
    fn load_address(&mut self, register: AsmRegister64, target: Target) -> Result<(), IcedError> {
        let number = iced_x86::Register::from(register).number() as u8;
        self.with_field(
            &[0x48 | (number >> 3) << 2, 0x8d, (number & 7) << 3 | 5],
            target,
        )
    }

    fn system_call(&mut self, number: u32) -> Result<(), IcedError> {
        self.code.mov(eax, number)?;
        self.code.syscall()
    }

    /// Opens a start-up routine.
    fn save_registers(&mut self) -> Result<(), IcedError> {
        self.code.endbr64()?;
        SAVED.iter().try_for_each(|&it| self.code.push(it))
    }

    /// Closes one: it goes on to what ran first before, if anything did.
    fn restore_and_leave(&mut self, continues_at: Option<Target>) -> Result<(), IcedError> {
        SAVED.iter().rev().try_for_each(|&it| self.code.pop(it))?;
        match continues_at {
            Some(target) => self.with_field(&[JUMP_OPCODE], target),
            None => self.code.ret(),
        }
    }

    /// Fills the open block, and returns the offset of `label`.
    fn finish(mut self, batch: &mut Batch, label: CodeLabel) -> Result<u32, IcedError> {
        let result = self
            .code
            .assemble_options(0, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
        batch.extend(&result.inner.code_buffer);
        for (end, target) in &self.fields {
            batch.add_edge(Edge::new(
                result.label_ip(end)? as u32 - 4,
                EdgeKind::Delta32,
                *target,
                -4,
            ));
        }
        Ok(result.label_ip(&label)? as u32)
    }
}
