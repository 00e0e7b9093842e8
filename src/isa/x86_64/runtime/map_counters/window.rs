//! The *watcher*: a child process that clears old counts, so that the counter file holds only a
//! recent window of time. The start-up routine forks it if `-instrumentation-sleep-time` is given.
//!
//! Setting the counters to zero would leave the file nearly empty just after each tick. Instead, at
//! each tick the watcher subtracts what the counters held after the tick before. Whenever the file
//! is copied it thus holds at least one whole period, and a run of less than two periods loses
//! nothing.
//!
//! Locks on two bytes of the file coordinate the processes. One makes sure that a file has a single
//! watcher, and the other tells that watcher when the last counting process has gone.

use std::num::NonZero;

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::{
    BUFFER, COUNTERS, FILE, HEADER, MAPPING, MappingRoutine, NAME_END, OPEN_FLAGS, PATH,
    SERIES_NUMBER,
};
use crate::formats::counter_file::header;
use crate::isa::x86_64::runtime::syscall;

/// The `fcntl` commands for open file description locks. Such a lock lasts as long as the open
/// file, or a mapping of it, does.
const TEST_LOCK: u32 = 36; // F_OFD_GETLK
const SET_LOCK: u32 = 37; // F_OFD_SETLK
/// `F_RDLCK`, `F_WRLCK` and `F_UNLCK`.
const SHARED: i32 = 0;
const EXCLUSIVE: i32 = 1;
const FREE: i32 = 2;
/// Every process that counts into the file shares the lock on this byte.
const IN_USE: i32 = 0;
/// The watcher holds an exclusive lock on this byte.
const POSITION_OBSERVED: i32 = 1;
const POLLS_PER_SECOND: u32 = 10;
/// Before Linux 5.9 descriptors are closed one by one, up to the usual limit.
const USUAL_DESCRIPTORS: i32 = 1024;
const SIG_SETMASK: u32 = 2;
/// Two signal masks in the buffer, after a `struct flock`.
const ALL_SIGNALS: i32 = BUFFER + 32;
const OLD_SIGNALS: i32 = BUFFER + 40;

/// The program's descriptor, while `FILE` holds the watcher's. The name is settled by now, so this
/// and the next variable can reuse its registers.
const PROGRAMS_FILE: AsmRegister64 = NAME_END;
const POLLS_LEFT: AsmRegister64 = SERIES_NUMBER;

impl MappingRoutine<'_> {
    /// Starts the watcher, unless the file already has one. This must come before the counters are
    /// mapped: the watcher would inherit the mapping, with its lock, and so find the file in use
    /// for ever.
    pub(super) fn start_watcher(&mut self, seconds: NonZero<u32>) -> Result<(), IcedError> {
        let [mut started, mut close, mut done] = self.asm.create_labels();
        self.lock_byte(SET_LOCK, SHARED, IN_USE)?;
        // The watcher opens the file anew, so that its locks are not the program's.
        self.asm.mov(PROGRAMS_FILE, FILE)?;
        self.asm.lea(rdi, ptr(rsp + PATH))?;
        self.asm.mov(esi, OPEN_FLAGS)?;
        self.asm.mov(edx, 0o644)?;
        self.asm.system_call(syscall::OPEN)?;
        self.asm.mov(FILE, rax)?;
        self.asm.test(rax, rax)?;
        self.asm.js(done)?;
        self.lock_byte(SET_LOCK, EXCLUSIVE, POSITION_OBSERVED)?;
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

    /// Sets or tests a lock on one byte, and sets the zero flag on success. The `struct flock`
    /// stays in the buffer.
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

    /// Closes every descriptor of the watcher but `FILE`. Otherwise, whoever reads the program's
    /// output through a pipe would have to wait for the watcher too.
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

    /// The main loop of the watcher, which exits when no process counts into the file any more.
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

    /// Subtracts the previous tick's counts from the file. The watcher remembers them in its own
    /// private copy of the counter pages.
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
        // Threads that race can set a counter back, so no more is subtracted than it holds.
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
