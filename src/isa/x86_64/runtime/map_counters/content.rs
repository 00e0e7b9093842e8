//! Checks, fills and maps the counter file, once it is open and locked.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::{
    BUFFER, COUNTERS, FILE, HEADER, IS_NEW, MAPPING, MappingRoutine, PATH, STAT_SIZE, UNLOCK,
};
use crate::formats::counter_file::header;
use crate::isa::x86_64::runtime::syscall;

impl MappingRoutine<'_> {
    /// Accepts a whole file of this binary, fills an empty or unfinished one, and passes over others.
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

    /// Writing the counters reserves their blocks, so a full disk cannot raise SIGBUS later.
    /// The magic goes last: until then the file is unfinished.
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

    pub(super) fn counters_extent(
        &mut self,
        size: AsmRegister64,
        offset: AsmRegister64,
    ) -> Result<(), IcedError> {
        self.asm.mov(offset, ptr(HEADER + header::COUNTERS))?;
        self.asm.mov(size, ptr(HEADER + header::FILE_SIZE))?;
        self.asm.sub(size, offset)
    }

    /// Maps the file elsewhere, adds what was counted so far, and moves it over the counters.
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

    /// Leaves the address of the file's counters in `MAPPING`, and their size in `rsi`.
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

    /// IFUNC resolvers and other libraries' constructors run before we do. `rsi` is the size.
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
        // A key of the target table: its count is added only if the slot is free or the same.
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
