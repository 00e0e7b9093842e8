//! A process beside the program that clears old counts, so that the file holds a window of time.
//!
//! At each tick it takes away what the counters held at the tick before. So the file always has a
//! whole period in it, whenever it is copied, and a run of less than two periods loses nothing.

use std::num::NonZero;

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::{
    COUNTERS, FILE, HEADER, MAPPING, MappingRoutine, NAME_END, NUMBER, OPEN_FLAGS, PATH, SCRATCH,
};
use crate::formats::counter_file::header;
use crate::isa::x86_64::runtime::call;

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
const ALL_SIGNALS: i32 = SCRATCH + 32;
const OLD_SIGNALS: i32 = SCRATCH + 40;

/// The name is settled by now, so its registers are free.
const PROGRAMS_FILE: AsmRegister64 = NAME_END;
const POLLS_LEFT: AsmRegister64 = NUMBER;

impl MappingRoutine<'_> {
    /// Starts the watcher, unless the file has one. It must come before the counters are mapped, as
    /// the watcher would inherit the mapping, and so find the file in use for ever.
    pub(super) fn start_watcher(&mut self, seconds: NonZero<u32>) -> Result<(), IcedError> {
        let [mut started, mut close, mut done] = [(); 3].map(|()| self.it.code.create_label());
        self.lock_byte(SET_LOCK, SHARED, IN_USE)?;
        self.it.code.mov(PROGRAMS_FILE, FILE)?;
        self.it.code.lea(rdi, ptr(rsp + PATH))?;
        self.it.code.mov(esi, OPEN_FLAGS)?;
        self.it.code.mov(edx, 0o644)?;
        self.it.system_call(call::OPEN)?;
        self.it.code.mov(FILE, rax)?;
        self.it.code.test(rax, rax)?;
        self.it.code.js(done)?;
        self.lock_byte(SET_LOCK, EXCLUSIVE, WATCHED)?;
        self.it.code.jnz(close)?;
        // None of the program's handlers may ever run in the watcher.
        self.it.code.mov(qword_ptr(rsp + ALL_SIGNALS), -1)?;
        self.set_signal_mask(ALL_SIGNALS, OLD_SIGNALS)?;
        // A child with no exit signal sends no SIGCHLD, and a plain `wait` does not see it.
        self.it.code.xor(edi, edi)?;
        self.it.code.xor(esi, esi)?;
        self.it.system_call(call::CLONE)?;
        self.it.code.test(eax, eax)?;
        self.it.code.jnz(started)?;
        self.close_other_files()?;
        self.watch(seconds)?;
        self.it.place(&mut started)?;
        self.set_signal_mask(OLD_SIGNALS, ALL_SIGNALS)?;
        self.it.place(&mut close)?;
        self.on_file(call::CLOSE)?;
        self.it.place(&mut done)?;
        self.it.code.mov(FILE, PROGRAMS_FILE)
    }

    /// Sets the zero flag on success. The `struct flock` stays in the scratch space.
    fn lock_byte(&mut self, command: u32, kind: i32, byte: i32) -> Result<(), IcedError> {
        for (offset, value) in [(0, kind), (8, byte), (16, 1), (24, 0)] {
            (self.it.code).mov(qword_ptr(rsp + (SCRATCH + offset)), value)?;
        }
        self.it.code.mov(esi, command)?;
        self.it.code.lea(rdx, ptr(rsp + SCRATCH))?;
        self.on_file(call::FCNTL)?;
        self.it.code.test(eax, eax)
    }

    fn set_signal_mask(&mut self, new: i32, old: i32) -> Result<(), IcedError> {
        self.it.code.mov(edi, SIG_SETMASK)?;
        self.it.code.lea(rsi, ptr(rsp + new))?;
        self.it.code.lea(rdx, ptr(rsp + old))?;
        self.it.code.mov(r10d, 8)?;
        self.it.system_call(call::SIGPROCMASK)
    }

    /// Whoever reads the program's output waits until nobody has the pipe open.
    fn close_other_files(&mut self) -> Result<(), IcedError> {
        let it = &mut self.it;
        let mut spared = it.code.create_label();
        it.code.lea(edi, ptr(FILE + USUAL_DESCRIPTORS))?;
        it.code.mov(esi, u32::MAX)?;
        it.code.xor(edx, edx)?;
        it.system_call(call::CLOSE_RANGE)?;
        let next = it.here()?;
        it.code.cmp(rdi, FILE)?;
        it.code.je(spared)?;
        it.system_call(call::CLOSE)?;
        it.place(&mut spared)?;
        it.code.dec(rdi)?;
        it.code.jns(next)
    }

    /// The life of the watcher, which ends when no process counts into the file any more.
    fn watch(&mut self, seconds: NonZero<u32>) -> Result<(), IcedError> {
        let mut exit = self.it.code.create_label();
        self.map_anywhere(exit)?;
        let period = self.it.here()?;
        let polls = u64::from(seconds.get()) * u64::from(POLLS_PER_SECOND);
        self.it.code.mov(POLLS_LEFT, polls)?;
        let poll = self.it.here()?;
        let nanoseconds = (1_000_000_000 / POLLS_PER_SECOND) as i32;
        self.it.code.mov(qword_ptr(rsp + SCRATCH), 0)?;
        (self.it.code).mov(qword_ptr(rsp + (SCRATCH + 8)), nanoseconds)?;
        self.it.code.lea(rdi, ptr(rsp + SCRATCH))?;
        self.it.code.xor(esi, esi)?;
        self.it.system_call(call::NANOSLEEP)?;
        self.lock_byte(TEST_LOCK, EXCLUSIVE, IN_USE)?;
        self.it.code.jnz(exit)?;
        self.it.code.cmp(word_ptr(rsp + SCRATCH), FREE)?;
        self.it.code.je(exit)?;
        self.it.code.dec(POLLS_LEFT)?;
        self.it.code.jnz(poll)?;
        self.take_away_old_counts()?;
        self.it.code.jmp(period)?;
        self.it.place(&mut exit)?;
        self.it.code.xor(edi, edi)?;
        self.it.system_call(call::EXIT)
    }

    /// The watcher's private counter pages remember the last tick.
    fn take_away_old_counts(&mut self) -> Result<(), IcedError> {
        self.counters_extent(rsi, r9)?;
        let it = &mut self.it;
        let [mut count, mut remember] = [(); 2].map(|()| it.code.create_label());
        it.code.xor(ecx, ecx)?;
        let next = it.here()?;
        it.code.cmp(rcx, ptr(HEADER + header::TABLE_SIZE))?;
        it.code.jae(count)?;
        // A slot of the target table keeps its key.
        it.code.add(rcx, 8)?;
        it.place(&mut count)?;
        it.code.mov(rax, ptr(MAPPING + rcx))?;
        it.code.mov(rdx, ptr(COUNTERS + rcx))?;
        // Threads that race can set a counter back.
        it.code.cmp(rdx, rax)?;
        it.code.cmova(rdx, rax)?;
        it.code.sub(rax, rdx)?;
        // Writing a zero would dirty the page for nothing.
        it.code.test(rdx, rdx)?;
        it.code.jz(remember)?;
        it.code.lock().sub(ptr(MAPPING + rcx), rdx)?;
        it.place(&mut remember)?;
        it.code.mov(ptr(COUNTERS + rcx), rax)?;
        it.code.add(rcx, 8)?;
        it.code.cmp(rcx, rsi)?;
        it.code.jb(next)
    }
}
