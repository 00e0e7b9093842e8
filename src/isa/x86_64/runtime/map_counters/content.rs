//! Checks, fills and maps the counter file, once it is open and locked.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::{
    COUNTERS, FILE, HEADER, IS_NEW, MAPPING, MappingRoutine, PATH, SCRATCH, STAT_SIZE, UNLOCK,
};
use crate::formats::counter_file::header;
use crate::isa::x86_64::runtime::call;

impl MappingRoutine<'_> {
    /// Accepts a whole file of this binary, fills an empty or unfinished one, and passes over others.
    pub(super) fn check_content(&mut self) -> Result<(), IcedError> {
        let [mut fill, mut ready] = [(); 2].map(|()| self.it.code.create_label());
        self.it.code.mov(dword_ptr(rsp + IS_NEW), 0)?;
        self.read_status()?;
        self.it
            .code
            .mov(MAPPING, ptr(rsp + (SCRATCH + STAT_SIZE)))?;
        self.it.code.test(MAPPING, MAPPING)?;
        self.it.code.jz(fill)?;
        self.it.code.lea(rsi, ptr(rsp + SCRATCH))?;
        self.it.code.mov(edx, header::SIZE)?;
        self.it.code.xor(r10d, r10d)?;
        self.on_file(call::PREAD)?;
        let code = &mut self.it.code;
        code.cmp(rax, header::SIZE)?;
        code.jne(self.close_and_go_on)?;
        code.lea(rsi, ptr(rsp + (SCRATCH + header::VERSION)))?;
        code.lea(rdi, ptr(HEADER + header::VERSION))?;
        code.mov(ecx, header::SIZE - header::VERSION)?;
        code.repe().cmpsb()?;
        code.jne(self.close_and_go_on)?;
        code.mov(rax, ptr(rsp + SCRATCH))?;
        code.test(rax, rax)?;
        code.jz(fill)?;
        code.cmp(rax, ptr(HEADER))?;
        code.jne(self.close_and_go_on)?;
        code.cmp(MAPPING, ptr(HEADER + header::FILE_SIZE))?;
        code.jne(self.close_and_go_on)?;
        code.jmp(ready)?;
        self.it.place(&mut fill)?;
        self.fill(ready)?;
        self.it.place(&mut ready)
    }

    /// Writing the counters reserves their blocks, so a full disk cannot raise SIGBUS later.
    /// The magic goes last: until then the file is unfinished.
    fn fill(&mut self, ready: CodeLabel) -> Result<(), IcedError> {
        let mut failed = self.it.code.create_label();
        let write = |writer: &mut Self| {
            writer.on_file(call::PWRITE)?;
            writer.it.code.cmp(rax, rdx)?;
            writer.it.code.jne(failed)
        };
        self.it.code.lea(rsi, ptr(HEADER + header::VERSION))?;
        self.it.code.mov(r10d, header::VERSION)?;
        self.it
            .code
            .mov(rdx, ptr(HEADER + header::DESCRIPTION_END))?;
        self.it.code.sub(rdx, r10)?;
        write(self)?;
        self.it.code.mov(rsi, COUNTERS)?;
        self.counters_extent(rdx, r10)?;
        write(self)?;
        self.it.code.mov(rsi, HEADER)?;
        self.it.code.mov(edx, header::VERSION)?;
        self.it.code.xor(r10d, r10d)?;
        write(self)?;
        self.it.code.inc(dword_ptr(rsp + IS_NEW))?;
        self.it.code.jmp(ready)?;
        self.it.place(&mut failed)?;
        self.it.code.lea(rdi, ptr(rsp + PATH))?;
        self.it.system_call(call::UNLINK)?;
        self.it.code.jmp(self.close_and_stop)
    }

    pub(super) fn counters_extent(
        &mut self,
        size: AsmRegister64,
        offset: AsmRegister64,
    ) -> Result<(), IcedError> {
        self.it.code.mov(offset, ptr(HEADER + header::COUNTERS))?;
        self.it.code.mov(size, ptr(HEADER + header::FILE_SIZE))?;
        self.it.code.sub(size, offset)
    }

    /// Maps the file elsewhere, adds what was counted so far, and moves it over the counters.
    pub(super) fn map(&mut self) -> Result<(), IcedError> {
        let mut added = self.it.code.create_label();
        if !self.settings.file_per_process {
            self.it.code.mov(esi, UNLOCK)?;
            self.on_file(call::FLOCK)?;
        }
        if let Some(seconds) = self.settings.window_seconds {
            self.start_watcher(seconds)?;
        }
        self.map_anywhere(self.close_and_stop)?;
        self.it.code.cmp(dword_ptr(rsp + IS_NEW), 0)?;
        self.it.code.jne(added)?;
        self.add_early_counts()?;
        self.it.place(&mut added)?;
        self.it.code.mov(rdi, MAPPING)?;
        self.it.code.mov(rdx, rsi)?;
        self.it.code.mov(r10d, 3)?; // MREMAP_MAYMOVE | MREMAP_FIXED
        self.it.code.mov(r8, COUNTERS)?;
        self.it.system_call(call::MREMAP)?;
        self.it.code.test(rax, rax)?;
        self.it.code.jns(self.close_and_stop)?;
        self.it.system_call(call::MUNMAP)
    }

    /// Leaves the address of the file's counters in `MAPPING`, and their size in `rsi`.
    pub(super) fn map_anywhere(&mut self, failed: CodeLabel) -> Result<(), IcedError> {
        self.counters_extent(rsi, r9)?;
        self.it.code.xor(edi, edi)?;
        self.it.code.mov(edx, 3)?; // PROT_READ | PROT_WRITE
        self.it.code.mov(r10d, 1)?; // MAP_SHARED
        self.it.code.mov(r8, FILE)?;
        self.it.system_call(call::MMAP)?;
        self.it.code.mov(MAPPING, rax)?;
        self.it.code.test(rax, rax)?;
        self.it.code.js(failed)
    }

    /// IFUNC resolvers and other libraries' constructors run before we do. `rsi` is the size.
    fn add_early_counts(&mut self) -> Result<(), IcedError> {
        let it = &mut self.it;
        let [mut add, mut advance] = [(); 2].map(|()| it.code.create_label());
        it.code.xor(ecx, ecx)?;
        let next_word = it.here()?;
        it.code.mov(rdx, ptr(COUNTERS + rcx))?;
        it.code.test(rdx, rdx)?;
        it.code.jz(advance)?;
        it.code.cmp(rcx, ptr(HEADER + header::TABLE_SIZE))?;
        it.code.jae(add)?;
        // A key of the target table: its count is added only if the slot is free or the same.
        it.code.xor(eax, eax)?;
        it.code.lock().cmpxchg(ptr(MAPPING + rcx), rdx)?;
        it.code.add(rcx, 8)?;
        it.code.cmp(rdx, ptr(MAPPING + rcx - 8))?;
        it.code.jne(advance)?;
        it.code.mov(rdx, ptr(COUNTERS + rcx))?;
        it.place(&mut add)?;
        it.code.lock().add(ptr(MAPPING + rcx), rdx)?;
        it.place(&mut advance)?;
        it.code.add(rcx, 8)?;
        it.code.cmp(rcx, rsi)?;
        it.code.jb(next_word)
    }
}
