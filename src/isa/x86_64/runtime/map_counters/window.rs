//! A process beside the program that clears old counts, so that the file holds a window of time.
//!
//! At each tick it takes away what the counters held at the tick before. So the file always has a
//! whole period in it, whenever it is copied, and a run of less than two periods loses nothing.

use std::num::NonZero;

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::{
    BUFFER, COUNTERS, FILE, HEADER, MAPPING, MappingRoutine, NAME_END, OPEN_FLAGS, PATH,
    SERIES_NUMBER,
};
use crate::formats::counter_file::header;
use crate::isa::x86_64::runtime::syscall;

/// Locks on a byte of the file, which last as long as the open file or a mapping of it does.
const TEST_LOCK: u32 = 36; // F_OFD_GETLK
const SET_LOCK: u32 = 37; // F_OFD_SETLK
const SHARED: i32 = 0;
const EXCLUSIVE: i32 = 1;
const FREE: i32 = 2;
/// Every process that counts into the file shares the lock on this byte.
const IN_USE: i32 = 0;
/// The one process that clears the file holds the lock on this one.
const WATCHED: i32 = 1;
const POLLS_PER_SECOND: u32 = 10;
/// Before Linux 5.9 descriptors are closed one by one, up to the usual limit.
const USUAL_DESCRIPTORS: i32 = 1024;
const SIG_SETMASK: u32 = 2;
/// In the scratch space, after a `struct flock`.
const ALL_SIGNALS: i32 = BUFFER + 32;
const OLD_SIGNALS: i32 = BUFFER + 40;

/// The name is settled by now, so its registers are free.
const PROGRAMS_FILE: AsmRegister64 = NAME_END;
const POLLS_LEFT: AsmRegister64 = SERIES_NUMBER;

impl MappingRoutine<'_> {
    /// Starts the watcher, unless the file has one. It must come before the counters are mapped, as
    /// the watcher would inherit the mapping, and so find the file in use for ever.
    pub(super) fn start_watcher(&mut self, seconds: NonZero<u32>) -> Result<(), IcedError> {
        let [mut started, mut close, mut done] = self.asm.create_labels();
        self.lock_byte(SET_LOCK, SHARED, IN_USE)?;
        self.asm.mov(PROGRAMS_FILE, FILE)?;
        self.asm.lea(rdi, ptr(rsp + PATH))?;
        self.asm.mov(esi, OPEN_FLAGS)?;
        self.asm.mov(edx, 0o644)?;
        self.asm.system_call(syscall::OPEN)?;
        self.asm.mov(FILE, rax)?;
        self.asm.test(rax, rax)?;
        self.asm.js(done)?;
        self.lock_byte(SET_LOCK, EXCLUSIVE, WATCHED)?;
        self.asm.jnz(close)?;
        // None of the program's handlers may ever run in the watcher.
        self.asm.mov(qword_ptr(rsp + ALL_SIGNALS), -1)?;
        self.set_signal_mask(ALL_SIGNALS, OLD_SIGNALS)?;
        // A child with no exit signal sends no SIGCHLD, and a plain `wait` does not see it.
        self.asm.xor(edi, edi)?;
        self.asm.xor(esi, esi)?;
        self.asm.system_call(syscall::CLONE)?;
        self.asm.test(eax, eax)?;
        self.asm.jnz(started)?;
        self.close_other_files()?;
        self.watch(seconds)?;
        self.asm.place(&mut started)?;
        self.set_signal_mask(OLD_SIGNALS, ALL_SIGNALS)?;
        self.asm.place(&mut close)?;
        self.call_on_file(syscall::CLOSE)?;
        self.asm.place(&mut done)?;
        self.asm.mov(FILE, PROGRAMS_FILE)
    }

    /// Sets the zero flag on success. The `struct flock` stays in the scratch space.
    fn lock_byte(&mut self, command: u32, kind: i32, byte: i32) -> Result<(), IcedError> {
        for (offset, value) in [(0, kind), (8, byte), (16, 1), (24, 0)] {
            self.asm.mov(qword_ptr(rsp + (BUFFER + offset)), value)?;
        }
        self.asm.mov(esi, command)?;
        self.asm.lea(rdx, ptr(rsp + BUFFER))?;
        self.call_on_file(syscall::FCNTL)?;
        self.asm.test(eax, eax)
    }

    fn set_signal_mask(&mut self, new: i32, old: i32) -> Result<(), IcedError> {
        self.asm.mov(edi, SIG_SETMASK)?;
        self.asm.lea(rsi, ptr(rsp + new))?;
        self.asm.lea(rdx, ptr(rsp + old))?;
        self.asm.mov(r10d, 8)?;
        self.asm.system_call(syscall::SIGPROCMASK)
    }

    /// Whoever reads the program's output waits until nobody has the pipe open.
    fn close_other_files(&mut self) -> Result<(), IcedError> {
        let asm = &mut self.asm;
        let mut spared = asm.create_label();
        asm.lea(edi, ptr(FILE + USUAL_DESCRIPTORS))?;
        asm.mov(esi, u32::MAX)?;
        asm.xor(edx, edx)?;
        asm.system_call(syscall::CLOSE_RANGE)?;
        let next = asm.label_here()?;
        asm.cmp(rdi, FILE)?;
        asm.je(spared)?;
        asm.system_call(syscall::CLOSE)?;
        asm.place(&mut spared)?;
        asm.dec(rdi)?;
        asm.jns(next)
    }

    /// The life of the watcher, which ends when no process counts into the file any more.
    fn watch(&mut self, seconds: NonZero<u32>) -> Result<(), IcedError> {
        let mut exit = self.asm.create_label();
        self.map_anywhere(exit)?;
        let period = self.asm.label_here()?;
        let polls = u64::from(seconds.get()) * u64::from(POLLS_PER_SECOND);
        self.asm.mov(POLLS_LEFT, polls)?;
        let poll = self.asm.label_here()?;
        let nanoseconds = (1_000_000_000 / POLLS_PER_SECOND) as i32;
        self.asm.mov(qword_ptr(rsp + BUFFER), 0)?;
        self.asm.mov(qword_ptr(rsp + (BUFFER + 8)), nanoseconds)?;
        self.asm.lea(rdi, ptr(rsp + BUFFER))?;
        self.asm.xor(esi, esi)?;
        self.asm.system_call(syscall::NANOSLEEP)?;
        self.lock_byte(TEST_LOCK, EXCLUSIVE, IN_USE)?;
        self.asm.jnz(exit)?;
        self.asm.cmp(word_ptr(rsp + BUFFER), FREE)?;
        self.asm.je(exit)?;
        self.asm.dec(POLLS_LEFT)?;
        self.asm.jnz(poll)?;
        self.take_away_old_counts()?;
        self.asm.jmp(period)?;
        self.asm.place(&mut exit)?;
        self.asm.xor(edi, edi)?;
        self.asm.system_call(syscall::EXIT)
    }

    /// The watcher's private counter pages remember the last tick.
    fn take_away_old_counts(&mut self) -> Result<(), IcedError> {
        self.counters_extent(rsi, r9)?;
        let asm = &mut self.asm;
        let [mut count, mut remember] = asm.create_labels();
        asm.xor(ecx, ecx)?;
        let next = asm.label_here()?;
        asm.cmp(rcx, ptr(HEADER + header::TABLE_SIZE))?;
        asm.jae(count)?;
        // A slot of the target table keeps its key.
        asm.add(rcx, 8)?;
        asm.place(&mut count)?;
        asm.mov(rax, ptr(MAPPING + rcx))?;
        asm.mov(rdx, ptr(COUNTERS + rcx))?;
        // Threads that race can set a counter back.
        asm.cmp(rdx, rax)?;
        asm.cmova(rdx, rax)?;
        asm.sub(rax, rdx)?;
        // Writing a zero would dirty the page for nothing.
        asm.test(rdx, rdx)?;
        asm.jz(remember)?;
        asm.lock().sub(ptr(MAPPING + rcx), rdx)?;
        asm.place(&mut remember)?;
        asm.mov(ptr(COUNTERS + rcx), rax)?;
        asm.add(rcx, 8)?;
        asm.cmp(rcx, rsi)?;
        asm.jb(next)
    }
}
