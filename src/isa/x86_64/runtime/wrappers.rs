//! The wrappers that `relace patch` puts between a binary and its new code.
//!
//! A compiler that sees a callee may keep values across the call in registers that the ABI lets it
//! change, and a hook that runs before a function must not disturb its arguments. A wrapper
//! therefore saves registers, calls the new code with the arguments that it got, and restores what
//! the old code relies on. The wrappers that make a call share one frame layout:
//!
//! ```text
//! rbp + 16    the caller's stack arguments
//! rbp +  8    the return address
//! rbp         the caller's rbp
//! rbp - 72    the nine scratch registers, with rax highest
//!             vector registers or the `xsave` area, then `errno`, as needed
//! rsp         a copy of the stack arguments, aligned to 64 bytes
//! ```
//!
//! The trait `Patching` says what each wrapper is for.

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use relace_linker::{Batch, Target};

use super::{RoutineAssembler, syscall};
use crate::isa::x86_64::PAGE_SIZE;
use crate::isa::x86_64::branches::{CALL_OPCODE, JUMP_OPCODE};
use crate::isa::{RegisterSet, WrappedCall};

/// The general registers that the ABI lets a function change. They lie below the frame pointer.
const SCRATCH: [AsmRegister64; 9] = [rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11];
const SCRATCH_SIZE: i32 = 8 * SCRATCH.len() as i32;
const VECTORS: [AsmRegisterXmm; 16] = [
    xmm0, xmm1, xmm2, xmm3, xmm4, xmm5, xmm6, xmm7, xmm8, xmm9, xmm10, xmm11, xmm12, xmm13, xmm14,
    xmm15,
];
/// The components that `xsave` saves (x87, SSE, AVX and AVX-512), the most room that they take, and
/// the offset of the header within that.
const STATE_MASK: u32 = 0xe7;
const STATE_SIZE: i32 = 2688;
const STATE_HEADER: i32 = 512;
/// The bit OSXSAVE, which `cpuid` leaf 1 returns in ecx.
const HAS_XSAVE: u32 = 1 << 27;
/// The distances below rbp at which the address of `errno` and its value are kept. They lie below
/// the `xsave` area and its room for alignment.
const ERRNO_ADDRESS: i32 = SCRATCH_SIZE + STATE_SIZE + 64 + 8;
const ERRNO_VALUE: i32 = ERRNO_ADDRESS + 8;
const EFAULT_RESULT: i32 = -14;

pub(in crate::isa::x86_64) fn call_before(
    hook: &WrappedCall,
    next: Target,
    features: Target,
    errno_locator: Option<Target>,
    batch: &mut Batch,
) -> Result<Vec<u8>, IcedError> {
    let mut asm = open_frame(ERRNO_VALUE - SCRATCH_SIZE)?;
    let mut known = asm.create_label();
    // `cpuid` is slow under a hypervisor, so its answer is kept in `features`. The lowest bit is
    // set to tell an answer from the initial zero.
    asm.load_address(r11, features)?;
    asm.cmp(dword_ptr(r11), 0)?;
    asm.jne(known)?;
    asm.mov(r10, rbx)?;
    asm.mov(eax, 1)?;
    asm.cpuid()?;
    asm.mov(rbx, r10)?;
    asm.or(ecx, 1)?;
    asm.mov(ptr(r11), ecx)?;
    asm.place(&mut known)?;
    transfer_state(&mut asm, features, true)?;
    if let Some(locator) = errno_locator {
        asm.and(rsp, -16)?;
        asm.emit_with_target(&[0xff, 0x15], locator)?;
        asm.mov(ptr(rbp - ERRNO_ADDRESS), rax)?;
        asm.mov(eax, ptr(rax))?;
        asm.mov(ptr(rbp - ERRNO_VALUE), eax)?;
    }
    forward_call(&mut asm, hook)?;
    if errno_locator.is_some() {
        asm.mov(rax, ptr(rbp - ERRNO_ADDRESS))?;
        asm.mov(ecx, ptr(rbp - ERRNO_VALUE))?;
        asm.mov(ptr(rax), ecx)?;
    }
    transfer_state(&mut asm, features, false)?;
    restore(&mut asm, u16::MAX)?;
    asm.leave()?;
    let frame_closed = asm.label_here()?;
    asm.emit_with_target(&[JUMP_OPCODE], next)?;
    Ok(unwind_program(asm.finish(batch, frame_closed)?))
}

pub(in crate::isa::x86_64) fn call_sparing(
    function: &WrappedCall,
    spared: RegisterSet,
    batch: &mut Batch,
) -> Result<Vec<u8>, IcedError> {
    let mut asm = open_frame(16 * VECTORS.len() as i32)?;
    let vectors = || {
        let all = (0..).zip(VECTORS);
        let chosen = all.filter(|(number, _)| spared.vector >> number & 1 == 1);
        chosen.map(|(number, register)| (register, rbp - (SCRATCH_SIZE + 16 + 16 * number)))
    };
    vectors().try_for_each(|(register, slot)| asm.movups(ptr(slot), register))?;
    forward_call(&mut asm, function)?;
    vectors().try_for_each(|(register, slot)| asm.movups(register, ptr(slot)))?;
    restore(&mut asm, spared.general as u16)?;
    asm.leave()?;
    let frame_closed = asm.label_here()?;
    asm.ret()?;
    Ok(unwind_program(asm.finish(batch, frame_closed)?))
}

pub(in crate::isa::x86_64) fn call_each(
    constructors: &[Target],
    batch: &mut Batch,
) -> Result<Vec<u8>, IcedError> {
    let mut asm = open_frame(8)?;
    for &constructor in constructors {
        restore(&mut asm, u16::MAX)?;
        asm.emit_with_target(&[CALL_OPCODE], constructor)?;
    }
    asm.leave()?;
    let frame_closed = asm.label_here()?;
    asm.ret()?;
    Ok(unwind_program(asm.finish(batch, frame_closed)?))
}

pub(in crate::isa::x86_64) fn jump_through(
    slot: Target,
    batch: &mut Batch,
) -> Result<(), IcedError> {
    let mut asm = RoutineAssembler::new()?;
    let start = asm.label_here()?;
    asm.endbr64()?;
    asm.emit_with_target(&[0xff, 0x25], slot)?;
    asm.finish(batch, start).map(drop)
}

pub(in crate::isa::x86_64) fn locate_in_thread(
    offset: i32,
    batch: &mut Batch,
) -> Result<(), IcedError> {
    let mut asm = RoutineAssembler::new()?;
    let start = asm.label_here()?;
    asm.endbr64()?;
    asm.mov(rax, qword_ptr(0).fs())?;
    asm.add(rax, offset)?;
    asm.ret()?;
    asm.finish(batch, start).map(drop)
}

/// Starts a wrapper: sets up rbp, pushes the scratch registers and reserves `room` more bytes.
fn open_frame(room: i32) -> Result<RoutineAssembler, IcedError> {
    let mut asm = RoutineAssembler::new()?;
    asm.endbr64()?;
    asm.push(rbp)?;
    asm.mov(rbp, rsp)?;
    SCRATCH
        .iter()
        .try_for_each(|&register| asm.push(register))?;
    asm.sub(rsp, room)?;
    Ok(asm)
}

/// Reloads those scratch registers that have a bit in `registers`, by their number in the encoding.
fn restore(asm: &mut RoutineAssembler, registers: u16) -> Result<(), IcedError> {
    for (slot, register) in (1..).zip(SCRATCH) {
        if registers >> iced_x86::Register::from(register).number() & 1 == 1 {
            asm.mov(register, ptr(rbp - 8 * slot))?;
        }
    }
    Ok(())
}

/// Saves or restores all floating-point and vector registers, with `xsave` if the CPU has it and
/// otherwise with `fxsave`.
fn transfer_state(
    asm: &mut RoutineAssembler,
    features: Target,
    saves: bool,
) -> Result<(), IcedError> {
    let [mut legacy, mut done] = asm.create_labels();
    asm.lea(r10, ptr(rbp - (SCRATCH_SIZE + STATE_SIZE)))?;
    asm.and(r10, -64)?;
    asm.load_address(r11, features)?;
    asm.test(dword_ptr(r11), HAS_XSAVE)?;
    asm.jz(legacy)?;
    asm.mov(eax, STATE_MASK)?;
    asm.xor(edx, edx)?;
    if saves {
        // `xsave` writes only part of the header, and `xrstor` faults unless the rest is zero.
        (0..8).try_for_each(|word| asm.mov(ptr(r10 + (STATE_HEADER + 8 * word)), rdx))?;
        asm.xsave64(ptr(r10))?;
    } else {
        asm.xrstor64(ptr(r10))?;
    }
    asm.jmp(done)?;
    asm.place(&mut legacy)?;
    if saves {
        asm.fxsave64(ptr(r10))?;
    } else {
        asm.fxrstor64(ptr(r10))?;
    }
    asm.place(&mut done)
}

/// Calls the wrapped function with the registers and stack arguments that the wrapper got. The
/// stack is aligned anew, because GCC leaves it unaligned for a callee that it knows not to care.
fn forward_call(asm: &mut RoutineAssembler, call: &WrappedCall) -> Result<(), IcedError> {
    let [sure, most] = [call.stack.sure, call.stack.most].map(|size| size.next_multiple_of(8));
    asm.sub(rsp, most as i32)?;
    asm.and(rsp, -64)?;
    if most > 0 {
        let mut copied = asm.create_label();
        match most > sure {
            true => measure_stack(asm, sure, most)?,
            false => asm.mov(r11d, most)?,
        }
        let next_word = asm.label_here()?;
        asm.sub(r11, 8)?;
        asm.jb(copied)?;
        asm.mov(rax, ptr(rbp + r11 + 16))?;
        asm.mov(ptr(rsp + r11), rax)?;
        asm.jmp(next_word)?;
        asm.place(&mut copied)?;
    }
    restore(asm, u16::MAX)?;
    asm.emit_with_target(&[CALL_OPCODE], call.callee)
}

/// Sets r11 to the number of bytes of stack arguments that can be read, between `sure` and `most`.
///
/// To test a page without risking a fault, its address is passed to `rt_sigprocmask` with an
/// operation that does not exist. The kernel reads the mask first, so it fails with `EFAULT` if the
/// page cannot be read and with `EINVAL` if it can.
fn measure_stack(asm: &mut RoutineAssembler, sure: u32, most: u32) -> Result<(), IcedError> {
    let [mut whole, mut measured] = asm.create_labels();
    let page = PAGE_SIZE as i32;
    asm.lea(r8, ptr(rbp + 16))?;
    asm.lea(rsi, ptr(r8 + (sure as i32 - 1)))?;
    asm.and(rsi, -page)?;
    let next_page = asm.label_here()?;
    asm.add(rsi, page)?;
    asm.mov(r9, rsi)?;
    asm.sub(r9, r8)?;
    asm.cmp(r9, most as i32)?;
    asm.jae(whole)?;
    asm.mov(edi, -1)?;
    asm.xor(edx, edx)?;
    asm.mov(r10d, 8)?;
    asm.system_call(syscall::SIGPROCMASK)?;
    asm.cmp(eax, EFAULT_RESULT)?;
    asm.jne(next_page)?;
    asm.jmp(measured)?;
    asm.place(&mut whole)?;
    asm.mov(r9d, most)?;
    asm.place(&mut measured)?;
    asm.mov(r11, r9)
}

/// The call frame instructions of a wrapper. The CFA is based on rbp from the end of
/// `mov %rsp, %rbp`, at offset 8, to the offset `frame_closed`.
fn unwind_program(frame_closed: u32) -> Vec<u8> {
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
        &(frame_closed - 8).to_le_bytes(),
        &[
            gimli::DW_CFA_def_cfa.0,
            RSP,
            8,
            gimli::DW_CFA_restore.0 | RBP,
        ],
    ]
    .concat()
}
