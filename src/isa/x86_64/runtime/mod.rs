//! The routines that Relace adds to an output, assembled with iced-x86 for each rewrite.
//!
//! | File | Routine |
//! |---|---|
//! | `map_counters` | At start-up, maps the counter file of an instrumented binary |
//! | `recorder` | Counts the targets of indirect calls and jumps |
//! | `huge_pages` | At start-up, moves the hot code onto huge pages |
//! | `wrappers` | Stands between a binary and the new code of `relace patch` |
//!
//! A start-up routine takes the place of the entry point or of `DT_INIT`, so it may run before the
//! C library is ready, or in a file that has none. It uses raw system calls and no thread-local
//! storage. It saves every general register, and in the end jumps to the code that used to run
//! first, which finds them as the loader left them.
//!
//! The Rust code here does not run in the output: each call on an assembler appends one
//! instruction, with the destination first, as in Intel syntax. A system call takes its arguments
//! in rdi, rsi, rdx, r10, r8 and r9, returns its result or a negated `errno` in rax, and changes
//! only rcx and r11 besides. The routines rely on that to reuse arguments from one call to the
//! next.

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

/// The numbers of Linux's system calls.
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

/// The registers that a start-up routine saves, in the order in which it pushes them.
const SAVED: [AsmRegister64; 15] = [
    rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15,
];

/// iced-x86's assembler, extended so that its code can refer to link targets.
struct RoutineAssembler {
    code: CodeAssembler,
    /// A label at the end of each instruction whose last four bytes are the distance to a target.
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

    /// Binds `label` to the next instruction. The assembler allows only one label on an
    /// instruction, so each label gets an empty pseudo-instruction of its own.
    fn place(&mut self, label: &mut CodeLabel) -> Result<(), IcedError> {
        self.code.set_label(label)?;
        self.code.zero_bytes()
    }

    /// Returns a new label that is bound to the next instruction.
    fn label_here(&mut self) -> Result<CodeLabel, IcedError> {
        let mut label = self.code.create_label();
        self.place(&mut label)?;
        Ok(label)
    }

    /// Appends `opcode` and a 32-bit RIP-relative field that the linker will point at `target`.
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

    /// Appends the prologue of a start-up routine.
    fn save_registers(&mut self) -> Result<(), IcedError> {
        self.code.endbr64()?;
        SAVED.iter().try_for_each(|&it| self.code.push(it))
    }

    /// Appends the epilogue of a start-up routine. It jumps to the original entry point or
    /// `DT_INIT`, or returns if there was none.
    fn restore_and_leave(&mut self, continues_at: Option<Target>) -> Result<(), IcedError> {
        SAVED.iter().rev().try_for_each(|&it| self.code.pop(it))?;
        match continues_at {
            Some(target) => self.emit_with_target(&[JUMP_OPCODE], target),
            None => self.code.ret(),
        }
    }

    /// Assembles the routine into the open block of `batch`. Returns the offset of `label`, which
    /// callers use to describe the routine to unwinders.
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
