//! Calls and jumps that take the place of others, and the guards that choose between them.

use bumpalo::Bump;
use iced_x86::{Code, Register};
use relace_linker::{EdgeKind, Target};

use super::snippet::Builder;
use super::{JUMP_OPCODE, decoder, target_marker_size};
use crate::ir::{Condition, Referent, Snippet};
use crate::isa::encoding::CallOrJump;

/// Holds after a [`guard`] whose operand has the value.
pub(super) const EQUAL: Condition = Condition(4);

pub(super) fn transfer_to(arena: &Bump, transfer: CallOrJump, target: u64) -> Snippet<'_> {
    let opcode = match transfer {
        CallOrJump::Call => 0xe8,
        CallOrJump::Jump => JUMP_OPCODE,
    };
    let mut code = Builder::default();
    code.code(&[opcode])
        .distance(Referent::Code(target), 0)
        .finish(arena)
}

/// `call *slot(%rip)` or `jmp *slot(%rip)`.
pub(super) fn transfer_through(arena: &Bump, transfer: CallOrJump, slot: u64) -> Snippet<'_> {
    let mode = match transfer {
        CallOrJump::Call => 0x15,
        CallOrJump::Jump => 0x25,
    };
    let slot = Referent::Fixed(Target::Absolute(slot));
    Builder::default()
        .code(&[0xff, mode])
        .distance(slot, 0)
        .finish(arena)
}

pub(super) fn slot_of(bytes: &[u8], address: u64) -> Option<u64> {
    match *bytes.strip_prefix(&[0xf2]).unwrap_or(bytes) {
        [0xff, 0x15 | 0x25, a, b, c, d, ref rest @ ..] => {
            let end = address + (bytes.len() - rest.len()) as u64;
            Some(end.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
        }
        _ => None,
    }
}

/// The slot of a PLT entry that does nothing but jump through it. mold's set a register first.
pub(super) fn slot_of_stub(bytes: &[u8], address: u64) -> Option<u64> {
    let start = target_marker_size(bytes);
    let (bytes, address) = (&bytes[start as usize..], address + start);
    slot_of(bytes, address).filter(|_| matches!(bytes, [0xff, 0x25, ..] | [0xf2, 0xff, 0x25, ..]))
}

pub(super) fn slot_behind_stub(bytes: &[u8], address: u64) -> Option<u64> {
    let start = target_marker_size(bytes);
    match &bytes[start as usize..] {
        // `mov $index, %r11d`
        [0x41, 0xbb, _, _, _, _, jump @ ..] => slot_of_stub(jump, address + start + 6),
        _ => slot_of_stub(bytes, address),
    }
}

pub(super) fn guard<'a>(
    arena: &'a Bump,
    bytes: &[u8],
    address: u64,
    value: Referent,
    fits_immediate: bool,
) -> Option<Snippet<'a>> {
    let instruction = decoder(bytes, address).decode();
    let registers = [
        instruction.op0_register(),
        instruction.memory_base(),
        instruction.memory_index(),
    ];
    let is_near = matches!(instruction.code(), Code::Call_rm64 | Code::Jmp_rm64);
    (is_near && !registers.contains(&Register::RSP)).then_some(())?;
    let bytes = &bytes[..instruction.len()];
    // `notrack` and `bnd` mean nothing to a comparison.
    let (extension, operand) = match bytes
        .strip_prefix(&[0x3e])
        .or(bytes.strip_prefix(&[0xf2]))
        .unwrap_or(bytes)
    {
        [0xff, operand @ ..] => (0, operand),
        [prefix @ 0x40..=0x4f, 0xff, operand @ ..] => (prefix & 3, operand),
        _ => return None,
    };
    let add_operand = |code: &mut Builder, register: u8, bytes_after: i64| {
        code.code(&[operand[0] & 0xc7 | register << 3]);
        if instruction.is_ip_rel_memory_operand() {
            let slot = Target::Absolute(instruction.memory_displacement64());
            code.distance(Referent::Fixed(slot), -bytes_after);
        } else {
            code.code(&operand[1..]);
        }
    };
    let mut code = Builder::default();
    if fits_immediate {
        add_operand(code.code(&[0x48 | extension, 0x81]), 7, 4);
        return Some(
            code.field(EdgeKind::Pointer32Signed, value, 0)
                .finish(arena),
        );
    }
    let scratch = [Register::R11, Register::R10, Register::R9];
    let scratch = scratch.iter().find(|it| !registers.contains(it))?.number() as u8 & 7;
    // A call overwrites the red zone anyway, but only once it has read its operand.
    let keeps_red_zone = instruction.code() == Code::Jmp_rm64
        || instruction.memory_base().is_gpr64()
        || instruction.memory_index().is_gpr64();
    if keeps_red_zone {
        code.skip_red_zone();
    }
    code.code(&[0x41, 0x50 | scratch]).lowered(8); // push
    code.code(&[0x4c, 0x8d, scratch << 3 | 5])
        .distance(value, 0); // lea
    add_operand(code.code(&[0x4c | extension, 0x39]), scratch, 0); // cmp
    code.code(&[0x41, 0x58 | scratch]).lowered(-8); // pop
    if keeps_red_zone {
        code.restore_stack();
    }
    Some(code.finish(arena))
}
