//! The start-up routine that puts a range of code on transparent huge pages, to save iTLB misses.
//!
//! ```text
//! shrink the range to whole huge pages, and stop if there are none
//! stop if transparent huge pages are switched off
//! madvise(range, MADV_COLLAPSE), and stop if that works
//! copy = mmap(anonymous memory, aligned to a huge page)
//! madvise(copy, MADV_HUGEPAGE); copy the code; mprotect(copy, read and execute)
//! mremap(copy over range)
//! ```
//!
//! The code is replaced by one `mremap` of identical bytes, so it is never missing, even to a
//! thread that is running in it. After any failure the code stays as it is and the program runs on.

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

/// The start and size of the huge pages that lie wholly within the range, wherever it was loaded.
const START: AsmRegister64 = rbx;
const SIZE: AsmRegister64 = rbp;
/// An anonymous mapping that is one huge page larger than `SIZE`, and the aligned part of it.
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
    // Collapsing is preferred because the code stays mapped from its file, so processes share it
    // and profilers can name it.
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

/// Makes the system call `number` on `SIZE` bytes from `start`, and sets the flags from its result.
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

/// Jumps to `done` if the kernel's policy ends in `[never]`, in which case a copy would only waste
/// memory. A policy that cannot be read does not stop the routine.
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
    // The buffer lies in the red zone, which signal handlers leave alone.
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

/// Maps `SIZE` bytes at a multiple of the huge page size, and leaves their address in `COPY`.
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
    // The unaligned ends are unmapped now. One `munmap` of the whole mapping after the copy has
    // moved could hit something that another thread has mapped into the hole.
    asm.mov(rdi, MAPPING)?;
    asm.mov(rsi, COPY)?;
    asm.sub(rsi, MAPPING)?;
    asm.system_call(syscall::MUNMAP)?;
    asm.lea(rdi, ptr(COPY + SIZE))?;
    asm.neg(rsi)?;
    asm.add(rsi, HUGE)?;
    asm.system_call(syscall::MUNMAP)
}

/// Fills the copy and moves it over the original code. If a step fails, the copy is unmapped.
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
