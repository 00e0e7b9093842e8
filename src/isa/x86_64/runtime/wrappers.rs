//! The routines between a binary and its patch.

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use relace_linker::{Batch, Target};

use super::Routine;
use crate::isa::Wrapped;
use crate::isa::patching::RegisterSet;
use crate::isa::x86_64::{JUMP_OPCODE, PAGE_SIZE};

const CALL_OPCODE: u8 = 0xe8;
/// The general registers that the ABI lets a function change. They lie below the frame pointer.
const SCRATCH: [AsmRegister64; 9] = [rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11];
const SCRATCH_SIZE: i32 = 8 * SCRATCH.len() as i32;
const VECTORS: [AsmRegisterXmm; 16] = [
    xmm0, xmm1, xmm2, xmm3, xmm4, xmm5, xmm6, xmm7, xmm8, xmm9, xmm10, xmm11, xmm12, xmm13, xmm14,
    xmm15,
];
/// For `xsave`: x87, SSE, AVX and AVX-512, and the most room that they take.
const STATE_MASK: u32 = 0xe7;
const STATE_SIZE: i32 = 2688;
const STATE_HEADER: i32 = 512;
const HAS_XSAVE: u32 = 1 << 27;
/// Below the saved state and its room for alignment: where `errno` is, and its value.
const ERRNO_ADDRESS: i32 = SCRATCH_SIZE + STATE_SIZE + 64 + 8;
const ERRNO_VALUE: i32 = ERRNO_ADDRESS + 8;
const RT_SIGPROCMASK: u32 = 14;
const BAD_ADDRESS: i32 = -14;

pub(crate) fn call_before(
    hook: &Wrapped,
    next: Target,
    features: Target,
    errno_locator: Option<Target>,
    batch: &mut Batch,
) -> Result<Vec<u8>, IcedError> {
    let mut it = open_frame(ERRNO_VALUE - SCRATCH_SIZE)?;
    let mut known = it.code.create_label();
    // `cpuid` is slow under a hypervisor, so its answer is kept.
    it.load_address(r11, features)?;
    it.code.cmp(dword_ptr(r11), 0)?;
    it.code.jne(known)?;
    it.code.mov(r10, rbx)?;
    it.code.mov(eax, 1)?;
    it.code.cpuid()?;
    it.code.mov(rbx, r10)?;
    it.code.or(ecx, 1)?;
    it.code.mov(ptr(r11), ecx)?;
    it.place(&mut known)?;
    transfer_state(&mut it, features, true)?;
    if let Some(locator) = errno_locator {
        it.code.and(rsp, -16)?;
        it.with_field(&[0xff, 0x15], locator)?;
        it.code.mov(ptr(rbp - ERRNO_ADDRESS), rax)?;
        it.code.mov(eax, ptr(rax))?;
        it.code.mov(ptr(rbp - ERRNO_VALUE), eax)?;
    }
    forward_call(&mut it, hook)?;
    if errno_locator.is_some() {
        it.code.mov(rax, ptr(rbp - ERRNO_ADDRESS))?;
        it.code.mov(ecx, ptr(rbp - ERRNO_VALUE))?;
        it.code.mov(ptr(rax), ecx)?;
    }
    transfer_state(&mut it, features, false)?;
    restore(&mut it, u16::MAX)?;
    it.code.leave()?;
    let left = it.here()?;
    it.with_field(&[JUMP_OPCODE], next)?;
    Ok(unwind_program(it.finish(batch, left)?))
}

pub(crate) fn call_sparing(
    function: &Wrapped,
    spared: RegisterSet,
    batch: &mut Batch,
) -> Result<Vec<u8>, IcedError> {
    let mut it = open_frame(16 * VECTORS.len() as i32)?;
    let vectors = || {
        let all = (0..).zip(VECTORS);
        let chosen = all.filter(|(number, _)| spared.vector >> number & 1 == 1);
        chosen.map(|(number, register)| (register, rbp - (SCRATCH_SIZE + 16 + 16 * number)))
    };
    vectors().try_for_each(|(register, slot)| it.code.movups(ptr(slot), register))?;
    forward_call(&mut it, function)?;
    vectors().try_for_each(|(register, slot)| it.code.movups(register, ptr(slot)))?;
    restore(&mut it, spared.general as u16)?;
    it.code.leave()?;
    let left = it.here()?;
    it.code.ret()?;
    Ok(unwind_program(it.finish(batch, left)?))
}

pub(crate) fn call_each(constructors: &[Target], batch: &mut Batch) -> Result<Vec<u8>, IcedError> {
    let mut it = open_frame(8)?;
    for &constructor in constructors {
        restore(&mut it, u16::MAX)?;
        it.with_field(&[CALL_OPCODE], constructor)?;
    }
    it.code.leave()?;
    let left = it.here()?;
    it.code.ret()?;
    Ok(unwind_program(it.finish(batch, left)?))
}

pub(crate) fn jump_through(slot: Target, batch: &mut Batch) -> Result<(), IcedError> {
    let mut it = Routine::new()?;
    let start = it.here()?;
    it.code.endbr64()?;
    it.with_field(&[0xff, 0x25], slot)?;
    it.finish(batch, start).map(drop)
}

pub(crate) fn locate_in_thread(offset: i32, batch: &mut Batch) -> Result<(), IcedError> {
    let mut it = Routine::new()?;
    let start = it.here()?;
    it.code.endbr64()?;
    it.code.mov(rax, qword_ptr(0).fs())?;
    it.code.add(rax, offset)?;
    it.code.ret()?;
    it.finish(batch, start).map(drop)
}

fn open_frame(room: i32) -> Result<Routine, IcedError> {
    let mut it = Routine::new()?;
    it.code.endbr64()?;
    it.code.push(rbp)?;
    it.code.mov(rbp, rsp)?;
    SCRATCH
        .iter()
        .try_for_each(|&register| it.code.push(register))?;
    it.code.sub(rsp, room)?;
    Ok(it)
}

fn restore(it: &mut Routine, registers: u16) -> Result<(), IcedError> {
    for (slot, register) in (1..).zip(SCRATCH) {
        if registers >> iced_x86::Register::from(register).number() & 1 == 1 {
            it.code.mov(register, ptr(rbp - 8 * slot))?;
        }
    }
    Ok(())
}

/// Saves or restores all floating-point and vector registers.
fn transfer_state(it: &mut Routine, features: Target, saves: bool) -> Result<(), IcedError> {
    let [mut legacy, mut done] = [(); 2].map(|()| it.code.create_label());
    it.code.lea(r10, ptr(rbp - (SCRATCH_SIZE + STATE_SIZE)))?;
    it.code.and(r10, -64)?;
    it.load_address(r11, features)?;
    it.code.test(dword_ptr(r11), HAS_XSAVE)?;
    it.code.jz(legacy)?;
    it.code.mov(eax, STATE_MASK)?;
    it.code.xor(edx, edx)?;
    if saves {
        (0..8).try_for_each(|word| it.code.mov(ptr(r10 + (STATE_HEADER + 8 * word)), rdx))?;
        it.code.xsave64(ptr(r10))?;
    } else {
        it.code.xrstor64(ptr(r10))?;
    }
    it.code.jmp(done)?;
    it.place(&mut legacy)?;
    if saves {
        it.code.fxsave64(ptr(r10))?;
    } else {
        it.code.fxrstor64(ptr(r10))?;
    }
    it.place(&mut done)
}

/// The stack is aligned anew, as GCC leaves it unaligned for a callee that it knows not to care.
fn forward_call(it: &mut Routine, call: &Wrapped) -> Result<(), IcedError> {
    let [sure, most] = [call.stack.sure, call.stack.most].map(|it| it.next_multiple_of(8));
    it.code.sub(rsp, most as i32)?;
    it.code.and(rsp, -64)?;
    if most > 0 {
        let mut copied = it.code.create_label();
        match most > sure {
            true => measure_stack(it, sure, most)?,
            false => it.code.mov(r11d, most)?,
        }
        let next_word = it.here()?;
        it.code.sub(r11, 8)?;
        it.code.jb(copied)?;
        it.code.mov(rax, ptr(rbp + r11 + 16))?;
        it.code.mov(ptr(rsp + r11), rax)?;
        it.code.jmp(next_word)?;
        it.place(&mut copied)?;
    }
    restore(it, u16::MAX)?;
    it.with_field(&[CALL_OPCODE], call.callee)
}

/// Sets `r11` to how many bytes of arguments can be read, up to `most`. To try a page, the kernel
/// is handed it as a signal mask, with an operation that does not exist: it reads the mask first.
fn measure_stack(it: &mut Routine, sure: u32, most: u32) -> Result<(), IcedError> {
    let [mut whole, mut measured] = [(); 2].map(|()| it.code.create_label());
    let page = PAGE_SIZE as i32;
    it.code.lea(r8, ptr(rbp + 16))?;
    it.code.lea(rsi, ptr(r8 + (sure as i32 - 1)))?;
    it.code.and(rsi, -page)?;
    let next_page = it.here()?;
    it.code.add(rsi, page)?;
    it.code.mov(r9, rsi)?;
    it.code.sub(r9, r8)?;
    it.code.cmp(r9, most as i32)?;
    it.code.jae(whole)?;
    it.code.mov(edi, -1)?;
    it.code.xor(edx, edx)?;
    it.code.mov(r10d, 8)?;
    it.system_call(RT_SIGPROCMASK)?;
    it.code.cmp(eax, BAD_ADDRESS)?;
    it.code.jne(next_page)?;
    it.code.jmp(measured)?;
    it.place(&mut whole)?;
    it.code.mov(r9d, most)?;
    it.place(&mut measured)?;
    it.code.mov(r11, r9)
}

/// The frame pointer holds from the third instruction to the offset `left`.
fn unwind_program(left: u32) -> Vec<u8> {
    const RBP: u8 = 6;
    const RSP: u8 = 7;
    let advance = |bytes: u8| gimli::DW_CFA_advance_loc.0 | bytes;
    let pushed = [
        gimli::DW_CFA_def_cfa_offset.0,
        16,
        gimli::DW_CFA_offset.0 | RBP,
        2,
    ];
    [
        &[advance(5)][..],
        &pushed,
        &[advance(3), gimli::DW_CFA_def_cfa_register.0, RBP],
        &[gimli::DW_CFA_advance_loc4.0],
        &(left - 8).to_le_bytes(),
        &[
            gimli::DW_CFA_def_cfa.0,
            RSP,
            8,
            gimli::DW_CFA_restore.0 | RBP,
        ],
    ]
    .concat()
}
