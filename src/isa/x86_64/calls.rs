//! Encodes direct calls and jumps, reads and writes those that go through the GOT, and encodes the
//! guard that tests whether an indirect call or jump goes to its usual target.

use bumpalo::Bump;
use iced_x86::{Code, Register};
use relace_linker::{EdgeKind, Target};

use super::branches::{CALL_OPCODE, JUMP_OPCODE, target_marker_size};
use super::decoder;
use super::snippet::SnippetBuilder;
use crate::ir::{Referent, Snippet};
use crate::isa::CallOrJump;

pub(super) fn transfer_to(arena: &Bump, transfer: CallOrJump, target: u64) -> Snippet<'_> {
    let opcode = match transfer {
        CallOrJump::Call => CALL_OPCODE,
        CallOrJump::Jump => JUMP_OPCODE,
    };
    let mut code = SnippetBuilder::default();
    code.bytes(&[opcode])
        .distance(Referent::Code(target), 0)
        .finish(arena)
}

/// `call *slot(%rip)` or `jmp *slot(%rip)`.
pub(super) fn transfer_through(arena: &Bump, transfer: CallOrJump, slot: u64) -> Snippet<'_> {
    let modrm = match transfer {
        CallOrJump::Call => 0x15,
        CallOrJump::Jump => 0x25,
    };
    let slot = Referent::Fixed(Target::Absolute(slot));
    SnippetBuilder::default()
        .bytes(&[0xff, modrm])
        .distance(slot, 0)
        .finish(arena)
}

/// The slot of `call *slot(%rip)` or `jmp *slot(%rip)`, with or without a `bnd` prefix.
pub(super) fn slot_of(bytes: &[u8], address: u64) -> Option<u64> {
    match *bytes.strip_prefix(&[0xf2]).unwrap_or(bytes) {
        [0xff, 0x15 | 0x25, a, b, c, d, ref rest @ ..] => {
            let end = address + (bytes.len() - rest.len()) as u64;
            Some(end.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
        }
        _ => None,
    }
}

/// The slot of a PLT entry that does nothing but jump through it.
pub(super) fn slot_of_stub(bytes: &[u8], address: u64) -> Option<u64> {
    let start = target_marker_size(bytes);
    let (bytes, address) = (&bytes[start as usize..], address + start);
    slot_of(bytes, address).filter(|_| matches!(bytes, [0xff, 0x25, ..] | [0xf2, 0xff, 0x25, ..]))
}

/// Also accepts mold's PLT entries, which set r11 before they jump.
pub(super) fn slot_behind_stub(bytes: &[u8], address: u64) -> Option<u64> {
    let start = target_marker_size(bytes);
    match &bytes[start as usize..] {
        // `mov $index, %r11d`
        [0x41, 0xbb, _, _, _, _, jump @ ..] => slot_of_stub(jump, address + start + 6),
        _ => slot_of_stub(bytes, address),
    }
}

/// Turns `call *OPERAND` or `jmp *OPERAND` into a comparison of the same operand with `value`.
/// Without `fits_immediate`, the value goes through a register that is saved around it:
///
/// ```text
/// cmpq $VALUE, OPERAND       or       lea  -128(%rsp), %rsp     (if needed)
///                                     push %r11
///                                     lea  VALUE(%rip), %r11
///                                     cmp  %r11, OPERAND
///                                     pop  %r11
///                                     lea  128(%rsp), %rsp      (if needed)
/// ```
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
    // The prefixes `notrack` and `bnd` mean nothing to a comparison. Of a REX prefix, the bits X
    // and B belong to the operand.
    let (rex_bits, operand) = match bytes
        .strip_prefix(&[0x3e])
        .or(bytes.strip_prefix(&[0xf2]))
        .unwrap_or(bytes)
    {
        [0xff, operand @ ..] => (0, operand),
        [prefix @ 0x40..=0x4f, 0xff, operand @ ..] => (prefix & 3, operand),
        _ => return None,
    };
    // Appends the operand with `register` in its ModRM byte. `bytes_after` is the size of an
    // immediate that follows, which a RIP-relative displacement has to allow for.
    let add_operand = |code: &mut SnippetBuilder, register: u8, bytes_after: i64| {
        code.bytes(&[operand[0] & 0xc7 | register << 3]);
        if instruction.is_ip_rel_memory_operand() {
            let slot = Target::Absolute(instruction.memory_displacement64());
            code.distance(Referent::Fixed(slot), -bytes_after);
        } else {
            code.bytes(&operand[1..]);
        }
    };
    let mut code = SnippetBuilder::default();
    if fits_immediate {
        add_operand(code.bytes(&[0x48 | rex_bits, 0x81]), 7, 4);
        return Some(
            code.field(EdgeKind::Pointer32Signed, value, 0)
                .finish(arena),
        );
    }
    let scratch = [Register::R11, Register::R10, Register::R9];
    let scratch = scratch.iter().find(|it| !registers.contains(it))?.number() as u8 & 7;
    // A jump must leave the red zone alone. A call overwrites it anyway, but only after it has read
    // its operand, and an operand that is addressed through a register may lie there.
    let keeps_red_zone = instruction.code() == Code::Jmp_rm64
        || instruction.memory_base().is_gpr64()
        || instruction.memory_index().is_gpr64();
    if keeps_red_zone {
        code.skip_red_zone();
    }
    code.bytes(&[0x41, 0x50 | scratch]).stack_grew(8); // push
    code.bytes(&[0x4c, 0x8d, scratch << 3 | 5])
        .distance(value, 0); // lea
    add_operand(code.bytes(&[0x4c | rex_bits, 0x39]), scratch, 0); // cmp
    code.bytes(&[0x41, 0x58 | scratch]).stack_grew(-8); // pop
    if keeps_red_zone {
        code.restore_stack();
    }
    Some(code.finish(arena))
}
