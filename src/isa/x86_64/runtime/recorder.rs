//! Counts the target of an indirect call in a hash table that all sites share.
//!
//! The caller pushes the target, then the site's number. Every register and flag is kept. A slot
//! is a key, the site above the target's offset in the code, and a count. A target that lies
//! outside the file, or finds its bucket full, is not recorded: it shows as the site's remainder.

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use relace_linker::Batch;

use super::Routine;
use crate::isa::Recorder;

/// Saved registers, the flags, and where the search began.
const FRAME: i32 = 40;
const SITE: i32 = FRAME + 8;
const TARGET: i32 = FRAME + 16;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

pub(crate) fn recorder(settings: &Recorder, batch: &mut Batch) -> Result<Vec<u8>, IcedError> {
    let mut it = Routine::new()?;
    let [mut found, mut claim, mut next, mut done] = [(); 4].map(|()| it.code.create_label());
    it.code.lea(rsp, ptr(rsp - FRAME))?;
    it.code.mov(ptr(rsp), rax)?;
    it.code.mov(ptr(rsp + 8), rcx)?;
    it.code.mov(ptr(rsp + 16), rdx)?;
    it.code.lahf()?;
    it.code.seto(al)?;
    it.code.mov(ptr(rsp + 24), eax)?;

    it.code.mov(rcx, ptr(rsp + TARGET))?;
    it.load_address(rax, settings.code[1])?;
    it.code.cmp(rcx, rax)?;
    it.code.jae(done)?;
    it.load_address(rax, settings.code[0])?;
    it.code.sub(rcx, rax)?;
    it.code.jb(done)?;
    it.code.mov(eax, ptr(rsp + SITE))?;
    it.code.shl(rax, 32)?;
    it.code.or(rcx, rax)?;
    it.code.mov(rdx, GOLDEN_RATIO)?;
    it.code.imul_2(rdx, rcx)?;
    it.code.shr(rdx, 64 - settings.slots.ilog2())?;
    it.code.shl(rdx, 4)?;
    it.load_address(rax, settings.table)?;
    it.code.add(rdx, rax)?;
    it.code.mov(ptr(rsp + 32), dl)?;

    let probe = it.here()?;
    it.code.mov(rax, ptr(rdx))?;
    it.code.cmp(rax, rcx)?;
    it.code.jne(claim)?;
    it.place(&mut found)?;
    if settings.is_atomic {
        it.code.lock().inc(qword_ptr(rdx + 8))
    } else {
        it.code.inc(qword_ptr(rdx + 8))
    }?;
    it.place(&mut done)?;
    it.code.mov(eax, ptr(rsp + 24))?;
    // One plus 127 overflows and zero plus 127 does not, which brings the overflow flag back.
    it.code.add(al, 127)?;
    it.code.sahf()?;
    it.code.mov(rax, ptr(rsp))?;
    it.code.mov(rcx, ptr(rsp + 8))?;
    it.code.mov(rdx, ptr(rsp + 16))?;
    it.code.lea(rsp, ptr(rsp + FRAME))?;
    let returns = it.here()?;
    it.code.ret()?;

    it.place(&mut claim)?;
    it.code.test(rax, rax)?;
    it.code.jnz(next)?;
    it.code.lock().cmpxchg(ptr(rdx), rcx)?;
    it.code.jmp(probe)?;
    it.place(&mut next)?;
    it.code.add(dl, 16)?;
    it.code.cmp(dl, ptr(rsp + 32))?;
    it.code.jne(probe)?;
    it.code.jmp(done)?;
    Ok(unwind_program(it.finish(batch, returns)?))
}

/// The frame exists from the second instruction on, except at the `ret`.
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
