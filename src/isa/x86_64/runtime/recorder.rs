//! The routine that counts the targets of indirect calls and jumps in an instrumented binary.
//!
//! The instrumented site pushes its target, then its own number, which is never zero, and calls
//! this routine. Every register and flag is preserved. All sites share one hash table:
//!
//! ```text
//! key    = site << 32 | (target - start of the code)       zero marks a free slot
//! slot   = key, count                                      16 bytes
//! bucket = 16 slots, aligned to 256 bytes
//! ```
//!
//! The search starts at the slot that the key hashes to, and wraps around within the bucket, which
//! takes only an addition to the low byte of the slot's address. A free slot is claimed with
//! `lock cmpxchg`, so threads and processes can share the table. A target that lies outside the
//! file's code, or that finds its bucket full, is not recorded. The profile then shows it as the
//! difference between the site's count and its recorded targets.

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use relace_linker::Batch;

use super::RoutineAssembler;
use crate::isa::Recorder;

/// The size of the frame: rax, rcx and rdx, the flags at 24, and at 32 the low byte of the address
/// where the search began.
const FRAME: i32 = 40;
/// The offsets of the two arguments, which lie above the return address.
const SITE: i32 = FRAME + 8;
const TARGET: i32 = FRAME + 16;
/// The multiplier of Fibonacci hashing.
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

pub(in crate::isa::x86_64) fn recorder(
    settings: &Recorder,
    batch: &mut Batch,
) -> Result<Vec<u8>, IcedError> {
    let mut asm = RoutineAssembler::new()?;
    let [mut found, mut claim, mut next, mut done] = asm.create_labels();
    asm.lea(rsp, ptr(rsp - FRAME))?;
    asm.mov(ptr(rsp), rax)?;
    asm.mov(ptr(rsp + 8), rcx)?;
    asm.mov(ptr(rsp + 16), rdx)?;
    // This saves the status flags, and is much faster than `pushfq` with `popfq`.
    asm.lahf()?;
    asm.seto(al)?;
    asm.mov(ptr(rsp + 24), eax)?;

    // Build the key in rcx, and the address of its first slot in rdx.
    asm.mov(rcx, ptr(rsp + TARGET))?;
    asm.load_address(rax, settings.code[1])?;
    asm.cmp(rcx, rax)?;
    asm.jae(done)?;
    asm.load_address(rax, settings.code[0])?;
    asm.sub(rcx, rax)?;
    asm.jb(done)?;
    asm.mov(eax, ptr(rsp + SITE))?;
    asm.shl(rax, 32)?;
    asm.or(rcx, rax)?;
    asm.mov(rdx, GOLDEN_RATIO)?;
    asm.imul_2(rdx, rcx)?;
    asm.shr(rdx, 64 - settings.slots.ilog2())?;
    asm.shl(rdx, 4)?;
    asm.load_address(rax, settings.table)?;
    asm.add(rdx, rax)?;
    asm.mov(ptr(rsp + 32), dl)?;

    let probe = asm.label_here()?;
    asm.mov(rax, ptr(rdx))?;
    asm.cmp(rax, rcx)?;
    asm.jne(claim)?;
    asm.place(&mut found)?;
    if settings.is_atomic {
        asm.lock().inc(qword_ptr(rdx + 8))
    } else {
        asm.inc(qword_ptr(rdx + 8))
    }?;
    asm.place(&mut done)?;
    asm.mov(eax, ptr(rsp + 24))?;
    // One plus 127 overflows and zero plus 127 does not, which brings the overflow flag back.
    asm.add(al, 127)?;
    asm.sahf()?;
    asm.mov(rax, ptr(rsp))?;
    asm.mov(rcx, ptr(rsp + 8))?;
    asm.mov(rdx, ptr(rsp + 16))?;
    asm.lea(rsp, ptr(rsp + FRAME))?;
    let returns = asm.label_here()?;
    asm.ret()?;

    // The slot holds another key, or none. After an attempt to claim it, it is probed again, as
    // another thread may have got there first.
    asm.place(&mut claim)?;
    asm.test(rax, rax)?;
    asm.jnz(next)?;
    asm.lock().cmpxchg(ptr(rdx), rcx)?;
    asm.jmp(probe)?;
    asm.place(&mut next)?;
    asm.add(dl, 16)?;
    asm.cmp(dl, ptr(rsp + 32))?;
    asm.jne(probe)?;
    asm.jmp(done)?;
    Ok(unwind_program(asm.finish(batch, returns)?))
}

/// The routine's call frame instructions. The frame exists from the second instruction on, except
/// at the `ret`.
fn unwind_program(return_offset: u32) -> Vec<u8> {
    const FIRST_INSTRUCTION: u8 = 5;
    let advance = |bytes: u8| [gimli::DW_CFA_advance_loc1.0, bytes];
    let depth = |bytes: i32| [gimli::DW_CFA_def_cfa_offset.0, bytes as u8 + 8];
    let to_return = return_offset as u8 - FIRST_INSTRUCTION;
    [
        advance(FIRST_INSTRUCTION),
        depth(FRAME),
        advance(to_return),
        depth(0),
        advance(1),
        depth(FRAME),
    ]
    .concat()
}
