//! Puts a range of code on huge pages, by raw Linux system calls. On any failure it stays as it is.

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use relace_linker::{Batch, Target};

use super::{Routine, call};

pub(crate) const HUGE_PAGE_SIZE: u64 = 2 << 20;
const HUGE: i32 = HUGE_PAGE_SIZE as i32;
const POLICY_FILE: &[u8] = b"/sys/kernel/mm/transparent_hugepage/enabled\0";
const POLICY_SIZE: i32 = 64;
const MADV_HUGEPAGE: u32 = 14;
const MADV_COLLAPSE: u32 = 25;

/// The huge pages that lie wholly within the range, wherever it was loaded.
const START: AsmRegister64 = rbx;
const SIZE: AsmRegister64 = rbp;
/// A mapping with a huge page to spare, and the aligned part of it.
const MAPPING: AsmRegister64 = r12;
const COPY: AsmRegister64 = r13;

pub(crate) fn use_huge_pages(
    start: Target,
    size: u64,
    continues_at: Option<Target>,
    batch: &mut Batch,
) -> Result<(), IcedError> {
    let mut it = Routine::new()?;
    let [mut done, mut policy_file] = [(); 2].map(|()| it.code.create_label());
    it.save_registers()?;
    it.load_address(START, start)?;
    it.code.mov(SIZE, size)?;
    it.code.add(SIZE, START)?;
    it.code.and(SIZE, -HUGE)?;
    it.code.add(START, HUGE - 1)?;
    it.code.and(START, -HUGE)?;
    it.code.sub(SIZE, START)?;
    it.code.jle(done)?;
    stop_if_disabled(&mut it, policy_file, done)?;
    // Where this works the file stays mapped, so processes share it and profilers find it.
    on_range(&mut it, call::MADVISE, START, MADV_COLLAPSE)?;
    it.code.jz(done)?;
    map_aligned(&mut it, done)?;
    swap_in_copy(&mut it, done)?;
    it.place(&mut done)?;
    it.restore_and_leave(continues_at)?;
    it.place(&mut policy_file)?;
    it.code.db(POLICY_FILE)?;
    it.finish(batch, done).map(drop)
}

/// Makes a call on `SIZE` bytes from `start`, and tests its result.
fn on_range(
    it: &mut Routine,
    number: u32,
    start: AsmRegister64,
    argument: u32,
) -> Result<(), IcedError> {
    it.code.mov(rdi, start)?;
    it.code.mov(rsi, SIZE)?;
    it.code.mov(edx, argument)?;
    it.system_call(number)?;
    it.code.test(rax, rax)
}

/// The policy reads `always madvise [never]` if a copy would only waste memory.
fn stop_if_disabled(it: &mut Routine, path: CodeLabel, done: CodeLabel) -> Result<(), IcedError> {
    let mut unknown = it.code.create_label();
    it.code.lea(rdi, ptr(path))?;
    it.code.mov(esi, 0o2_000_000)?; // O_RDONLY | O_CLOEXEC
    it.system_call(call::OPEN)?;
    it.code.mov(rdi, rax)?;
    it.code.test(rax, rax)?;
    it.code.js(unknown)?;
    // Signals leave the red zone alone.
    it.code.lea(rsi, ptr(rsp - POLICY_SIZE))?;
    it.code.mov(edx, POLICY_SIZE)?;
    it.system_call(call::READ)?;
    it.code.mov(rdx, rax)?;
    it.system_call(call::CLOSE)?;
    it.code.sub(rdx, 8)?;
    it.code.jl(unknown)?;
    it.code.mov(rax, u64::from_le_bytes(*b"[never]\n"))?;
    it.code.cmp(rax, ptr(rsi + rdx))?;
    it.code.je(done)?;
    it.place(&mut unknown)
}

fn map_aligned(it: &mut Routine, done: CodeLabel) -> Result<(), IcedError> {
    it.code.xor(edi, edi)?;
    it.code.lea(rsi, ptr(SIZE + HUGE))?;
    it.code.mov(edx, 3)?; // PROT_READ | PROT_WRITE
    it.code.mov(r10d, 0x22)?; // MAP_PRIVATE | MAP_ANONYMOUS
    it.code.or(r8, -1)?;
    it.code.xor(r9d, r9d)?;
    it.system_call(call::MMAP)?;
    it.code.mov(MAPPING, rax)?;
    it.code.test(rax, rax)?;
    it.code.js(done)?;
    it.code.lea(COPY, ptr(MAPPING + (HUGE - 1)))?;
    it.code.and(COPY, -HUGE)?;
    // The spare ends go now: once the copy has moved, another thread may map something between them.
    it.code.mov(rdi, MAPPING)?;
    it.code.mov(rsi, COPY)?;
    it.code.sub(rsi, MAPPING)?;
    it.system_call(call::MUNMAP)?;
    it.code.lea(rdi, ptr(COPY + SIZE))?;
    it.code.neg(rsi)?;
    it.code.add(rsi, HUGE)?;
    it.system_call(call::MUNMAP)
}

/// One call replaces the code, so it is never missing, even to a thread that runs in it.
fn swap_in_copy(it: &mut Routine, done: CodeLabel) -> Result<(), IcedError> {
    let mut failed = it.code.create_label();
    on_range(it, call::MADVISE, COPY, MADV_HUGEPAGE)?;
    it.code.jnz(failed)?;
    it.code.mov(rsi, START)?;
    it.code.mov(rcx, SIZE)?;
    it.code.rep().movsb()?;
    on_range(it, call::MPROTECT, COPY, 5)?; // PROT_READ | PROT_EXEC
    it.code.jnz(failed)?;
    it.code.mov(rdx, SIZE)?;
    it.code.mov(r10d, 3)?; // MREMAP_MAYMOVE | MREMAP_FIXED
    it.code.mov(r8, START)?;
    it.system_call(call::MREMAP)?;
    it.code.test(rax, rax)?;
    it.code.jns(done)?;
    it.place(&mut failed)?;
    on_range(it, call::MUNMAP, COPY, 0)
}
