//! Puts a range of code on huge pages, by raw Linux system calls. On any failure it stays as it is.

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use relace_linker::{Batch, Target};

use super::{RoutineAssembler, syscall};

pub(in crate::isa::x86_64) const HUGE_PAGE_SIZE: u64 = 2 << 20;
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

pub(in crate::isa::x86_64) fn use_huge_pages(
    start: Target,
    size: u64,
    continues_at: Option<Target>,
    batch: &mut Batch,
) -> Result<(), IcedError> {
    let mut asm = RoutineAssembler::new()?;
    let [mut done, mut policy_file] = asm.create_labels();
    asm.save_registers()?;
    asm.load_address(START, start)?;
    asm.mov(SIZE, size)?;
    asm.add(SIZE, START)?;
    asm.and(SIZE, -HUGE)?;
    asm.add(START, HUGE - 1)?;
    asm.and(START, -HUGE)?;
    asm.sub(SIZE, START)?;
    asm.jle(done)?;
    stop_if_disabled(&mut asm, policy_file, done)?;
    // Where this works the file stays mapped, so processes share it and profilers find it.
    call_on_range(&mut asm, syscall::MADVISE, START, MADV_COLLAPSE)?;
    asm.jz(done)?;
    map_aligned(&mut asm, done)?;
    swap_in_copy(&mut asm, done)?;
    asm.place(&mut done)?;
    asm.restore_and_leave(continues_at)?;
    asm.place(&mut policy_file)?;
    asm.db(POLICY_FILE)?;
    asm.finish(batch, done).map(drop)
}

/// Makes a call on `SIZE` bytes from `start`, and tests its result.
fn call_on_range(
    asm: &mut RoutineAssembler,
    number: u32,
    start: AsmRegister64,
    argument: u32,
) -> Result<(), IcedError> {
    asm.mov(rdi, start)?;
    asm.mov(rsi, SIZE)?;
    asm.mov(edx, argument)?;
    asm.system_call(number)?;
    asm.test(rax, rax)
}

/// The policy reads `always madvise [never]` if a copy would only waste memory.
fn stop_if_disabled(
    asm: &mut RoutineAssembler,
    path: CodeLabel,
    done: CodeLabel,
) -> Result<(), IcedError> {
    let mut unknown = asm.create_label();
    asm.lea(rdi, ptr(path))?;
    asm.mov(esi, 0o2_000_000)?; // O_RDONLY | O_CLOEXEC
    asm.system_call(syscall::OPEN)?;
    asm.mov(rdi, rax)?;
    asm.test(rax, rax)?;
    asm.js(unknown)?;
    // Signals leave the red zone alone.
    asm.lea(rsi, ptr(rsp - POLICY_SIZE))?;
    asm.mov(edx, POLICY_SIZE)?;
    asm.system_call(syscall::READ)?;
    asm.mov(rdx, rax)?;
    asm.system_call(syscall::CLOSE)?;
    asm.sub(rdx, 8)?;
    asm.jl(unknown)?;
    asm.mov(rax, u64::from_le_bytes(*b"[never]\n"))?;
    asm.cmp(rax, ptr(rsi + rdx))?;
    asm.je(done)?;
    asm.place(&mut unknown)
}

fn map_aligned(asm: &mut RoutineAssembler, done: CodeLabel) -> Result<(), IcedError> {
    asm.xor(edi, edi)?;
    asm.lea(rsi, ptr(SIZE + HUGE))?;
    asm.mov(edx, 3)?; // PROT_READ | PROT_WRITE
    asm.mov(r10d, 0x22)?; // MAP_PRIVATE | MAP_ANONYMOUS
    asm.or(r8, -1)?;
    asm.xor(r9d, r9d)?;
    asm.system_call(syscall::MMAP)?;
    asm.mov(MAPPING, rax)?;
    asm.test(rax, rax)?;
    asm.js(done)?;
    asm.lea(COPY, ptr(MAPPING + (HUGE - 1)))?;
    asm.and(COPY, -HUGE)?;
    // The spare ends go now: once the copy has moved, another thread may map something between them.
    asm.mov(rdi, MAPPING)?;
    asm.mov(rsi, COPY)?;
    asm.sub(rsi, MAPPING)?;
    asm.system_call(syscall::MUNMAP)?;
    asm.lea(rdi, ptr(COPY + SIZE))?;
    asm.neg(rsi)?;
    asm.add(rsi, HUGE)?;
    asm.system_call(syscall::MUNMAP)
}

/// One call replaces the code, so it is never missing, even to a thread that runs in it.
fn swap_in_copy(asm: &mut RoutineAssembler, done: CodeLabel) -> Result<(), IcedError> {
    let mut failed = asm.create_label();
    call_on_range(asm, syscall::MADVISE, COPY, MADV_HUGEPAGE)?;
    asm.jnz(failed)?;
    asm.mov(rsi, START)?;
    asm.mov(rcx, SIZE)?;
    asm.rep().movsb()?;
    call_on_range(asm, syscall::MPROTECT, COPY, 5)?; // PROT_READ | PROT_EXEC
    asm.jnz(failed)?;
    asm.mov(rdx, SIZE)?;
    asm.mov(r10d, 3)?; // MREMAP_MAYMOVE | MREMAP_FIXED
    asm.mov(r8, START)?;
    asm.system_call(syscall::MREMAP)?;
    asm.test(rax, rax)?;
    asm.jns(done)?;
    asm.place(&mut failed)?;
    call_on_range(asm, syscall::MUNMAP, COPY, 0)
}
