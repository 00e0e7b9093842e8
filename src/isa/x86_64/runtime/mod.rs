//! The routines that a file can gain. They use no library and no thread-local storage.

mod huge_pages;
mod map_counters;
mod recorder;
mod wrappers;

use std::ops::{Deref, DerefMut};

use iced_x86::code_asm::*;
use iced_x86::{BlockEncoderOptions, IcedError};
use relace_linker::{Batch, Edge, EdgeKind, Target};

pub(super) use self::huge_pages::{HUGE_PAGE_SIZE, use_huge_pages};
pub(super) use self::map_counters::map_counters;
pub(super) use self::recorder::recorder;
pub(super) use self::wrappers::{
    call_before, call_each, call_sparing, jump_through, locate_in_thread,
};
use super::branches::JUMP_OPCODE;

/// Linux's system calls.
mod syscall {
    pub(super) const READ: u32 = 0;
    pub(super) const OPEN: u32 = 2;
    pub(super) const CLOSE: u32 = 3;
    pub(super) const FSTAT: u32 = 5;
    pub(super) const MMAP: u32 = 9;
    pub(super) const MPROTECT: u32 = 10;
    pub(super) const MUNMAP: u32 = 11;
    pub(super) const SIGPROCMASK: u32 = 14;
    pub(super) const PREAD: u32 = 17;
    pub(super) const PWRITE: u32 = 18;
    pub(super) const MREMAP: u32 = 25;
    pub(super) const MADVISE: u32 = 28;
    pub(super) const NANOSLEEP: u32 = 35;
    pub(super) const CLONE: u32 = 56;
    pub(super) const EXIT: u32 = 60;
    pub(super) const FCNTL: u32 = 72;
    pub(super) const FLOCK: u32 = 73;
    pub(super) const UNLINK: u32 = 87;
    pub(super) const GETRLIMIT: u32 = 97;
    pub(super) const GETUID: u32 = 102;
    pub(super) const GETGID: u32 = 104;
    pub(super) const GETEUID: u32 = 107;
    pub(super) const GETEGID: u32 = 108;
    pub(super) const PRCTL: u32 = 157;
    pub(super) const CLOSE_RANGE: u32 = 436;
}

const SAVED: [AsmRegister64; 15] = [
    rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15,
];

/// An assembler whose code can name link targets.
struct RoutineAssembler {
    code: CodeAssembler,
    /// The ends of instructions whose last four bytes are the distance to a target.
    fields: Vec<(CodeLabel, Target)>,
}

impl Deref for RoutineAssembler {
    type Target = CodeAssembler;

    fn deref(&self) -> &CodeAssembler {
        &self.code
    }
}

impl DerefMut for RoutineAssembler {
    fn deref_mut(&mut self) -> &mut CodeAssembler {
        &mut self.code
    }
}

impl RoutineAssembler {
    fn new() -> Result<Self, IcedError> {
        Ok(Self {
            code: CodeAssembler::new(64)?,
            fields: Vec::new(),
        })
    }

    fn create_labels<const COUNT: usize>(&mut self) -> [CodeLabel; COUNT] {
        std::array::from_fn(|_| self.code.create_label())
    }

    fn place(&mut self, label: &mut CodeLabel) -> Result<(), IcedError> {
        self.code.set_label(label)?;
        self.code.zero_bytes()
    }

    /// A label for the next instruction.
    fn label_here(&mut self) -> Result<CodeLabel, IcedError> {
        let mut label = self.code.create_label();
        self.place(&mut label)?;
        Ok(label)
    }

    fn emit_with_target(&mut self, opcode: &[u8], target: Target) -> Result<(), IcedError> {
        self.code.db(opcode)?;
        self.code.dd(&[0])?;
        let end = self.label_here()?;
        self.fields.push((end, target));
        Ok(())
    }

    /// `lea TARGET(%rip), REGISTER`
    fn load_address(&mut self, register: AsmRegister64, target: Target) -> Result<(), IcedError> {
        let number = iced_x86::Register::from(register).number() as u8;
        self.emit_with_target(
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
            Some(target) => self.emit_with_target(&[JUMP_OPCODE], target),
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
