//! The steps of the start-up routine that check, fill and map the counter file, once it is open and
//! locked.
//!
//! ```text
//! 0       8                     DESCRIPTION_END   COUNTERS                  FILE_SIZE
//! | magic | header, description | unused          | target table, counters  |
//! ```
//!
//! Only the last part is mapped. The binary holds its own copy of the first two, at `HEADER`. A
//! file belongs to this binary if its header equals that copy, which includes a hash of the
//! description. The magic is written last, so a file whose magic is zero was left unfinished and
//! can be filled again.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::{
    BUFFER, COUNTERS, FILE, HEADER, IS_NEW, MAPPING, MappingRoutine, PATH, STAT_SIZE, UNLOCK,
};
use crate::formats::counter_file::header;
use crate::isa::x86_64::runtime::syscall;

impl MappingRoutine<'_> {
    /// Accepts a finished file of this binary, fills an empty or unfinished one, and goes on to the
    /// next name for any other. Meanwhile `MAPPING` holds the file's size.
    pub(super) fn check_content(&mut self) -> Result<(), IcedError> {
        let [mut fill, mut ready] = self.asm.create_labels();
        self.asm.mov(dword_ptr(rsp + IS_NEW), 0)?;
        self.read_status()?;
        self.asm.mov(MAPPING, ptr(rsp + (BUFFER + STAT_SIZE)))?;
        self.asm.test(MAPPING, MAPPING)?;
        self.asm.jz(fill)?;
        self.asm.lea(rsi, ptr(rsp + BUFFER))?;
        self.asm.mov(edx, header::SIZE)?;
        self.asm.xor(r10d, r10d)?;
        self.call_on_file(syscall::PREAD)?;
        let asm = &mut self.asm;
        asm.cmp(rax, header::SIZE)?;
        asm.jne(self.close_and_go_on)?;
        asm.lea(rsi, ptr(rsp + (BUFFER + header::VERSION)))?;
        asm.lea(rdi, ptr(HEADER + header::VERSION))?;
        asm.mov(ecx, header::SIZE - header::VERSION)?;
        asm.repe().cmpsb()?;
        asm.jne(self.close_and_go_on)?;
        asm.mov(rax, ptr(rsp + BUFFER))?;
        asm.test(rax, rax)?;
        asm.jz(fill)?;
        asm.cmp(rax, ptr(HEADER))?;
        asm.jne(self.close_and_go_on)?;
        asm.cmp(MAPPING, ptr(HEADER + header::FILE_SIZE))?;
        asm.jne(self.close_and_go_on)?;
        asm.jmp(ready)?;
        self.asm.place(&mut fill)?;
        self.fill(ready)?;
        self.asm.place(&mut ready)
    }

    /// Writes the header and description, the counters as they are now, and then the magic. Writing
    /// the counters allocates their disk blocks, so a full disk cannot raise `SIGBUS` in the
    /// program later. If a write fails, the file is removed.
    fn fill(&mut self, ready: CodeLabel) -> Result<(), IcedError> {
        let mut failed = self.asm.create_label();
        let write = |routine: &mut Self| {
            routine.call_on_file(syscall::PWRITE)?;
            routine.asm.cmp(rax, rdx)?;
            routine.asm.jne(failed)
        };
        self.asm.lea(rsi, ptr(HEADER + header::VERSION))?;
        self.asm.mov(r10d, header::VERSION)?;
        self.asm.mov(rdx, ptr(HEADER + header::DESCRIPTION_END))?;
        self.asm.sub(rdx, r10)?;
        write(self)?;
        self.asm.mov(rsi, COUNTERS)?;
        self.counters_extent(rdx, r10)?;
        write(self)?;
        self.asm.mov(rsi, HEADER)?;
        self.asm.mov(edx, header::VERSION)?;
        self.asm.xor(r10d, r10d)?;
        write(self)?;
        self.asm.inc(dword_ptr(rsp + IS_NEW))?;
        self.asm.jmp(ready)?;
        self.asm.place(&mut failed)?;
        self.asm.lea(rdi, ptr(rsp + PATH))?;
        self.asm.system_call(syscall::UNLINK)?;
        self.asm.jmp(self.close_and_stop)
    }

    /// Loads the size and the file offset of the part that is mapped.
    pub(super) fn counters_extent(
        &mut self,
        size: AsmRegister64,
        offset: AsmRegister64,
    ) -> Result<(), IcedError> {
        self.asm.mov(offset, ptr(HEADER + header::COUNTERS))?;
        self.asm.mov(size, ptr(HEADER + header::FILE_SIZE))?;
        self.asm.sub(size, offset)
    }

    /// Maps the file's counters at any address, adds what was counted so far unless `fill` has just
    /// written it, and moves the mapping over the private counters.
    pub(super) fn map(&mut self) -> Result<(), IcedError> {
        let mut added = self.asm.create_label();
        if !self.settings.file_per_process {
            self.asm.mov(esi, UNLOCK)?;
            self.call_on_file(syscall::FLOCK)?;
        }
        if let Some(seconds) = self.settings.window_seconds {
            self.start_watcher(seconds)?;
        }
        self.map_anywhere(self.close_and_stop)?;
        self.asm.cmp(dword_ptr(rsp + IS_NEW), 0)?;
        self.asm.jne(added)?;
        self.add_early_counts()?;
        self.asm.place(&mut added)?;
        self.asm.mov(rdi, MAPPING)?;
        self.asm.mov(rdx, rsi)?;
        self.asm.mov(r10d, 3)?; // MREMAP_MAYMOVE | MREMAP_FIXED
        self.asm.mov(r8, COUNTERS)?;
        self.asm.system_call(syscall::MREMAP)?;
        self.asm.test(rax, rax)?;
        self.asm.jns(self.close_and_stop)?;
        self.asm.system_call(syscall::MUNMAP)
    }

    /// Maps the file's counters where the kernel likes. Leaves their address in `MAPPING`, and
    /// their size in `rsi`.
    pub(super) fn map_anywhere(&mut self, failed: CodeLabel) -> Result<(), IcedError> {
        self.counters_extent(rsi, r9)?;
        self.asm.xor(edi, edi)?;
        self.asm.mov(edx, 3)?; // PROT_READ | PROT_WRITE
        self.asm.mov(r10d, 1)?; // MAP_SHARED
        self.asm.mov(r8, FILE)?;
        self.asm.system_call(syscall::MMAP)?;
        self.asm.mov(MAPPING, rax)?;
        self.asm.test(rax, rax)?;
        self.asm.js(failed)
    }

    /// Adds the private counters to the file's. They need not be zero, because IFUNC resolvers and
    /// other libraries' constructors can run instrumented code before this routine. `rsi` holds
    /// their size.
    fn add_early_counts(&mut self) -> Result<(), IcedError> {
        let asm = &mut self.asm;
        let [mut add, mut advance] = asm.create_labels();
        asm.xor(ecx, ecx)?;
        let next_word = asm.label_here()?;
        asm.mov(rdx, ptr(COUNTERS + rcx))?;
        asm.test(rdx, rdx)?;
        asm.jz(advance)?;
        asm.cmp(rcx, ptr(HEADER + header::TABLE_SIZE))?;
        asm.jae(add)?;
        // This word is a key of the target table. Its count is added only if the file's slot is
        // free or has the same key.
        asm.xor(eax, eax)?;
        asm.lock().cmpxchg(ptr(MAPPING + rcx), rdx)?;
        asm.add(rcx, 8)?;
        asm.cmp(rdx, ptr(MAPPING + rcx - 8))?;
        asm.jne(advance)?;
        asm.mov(rdx, ptr(COUNTERS + rcx))?;
        asm.place(&mut add)?;
        asm.lock().add(ptr(MAPPING + rcx), rdx)?;
        asm.place(&mut advance)?;
        asm.add(rcx, 8)?;
        asm.cmp(rcx, rsi)?;
        asm.jb(next_word)
    }
}
