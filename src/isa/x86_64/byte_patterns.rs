//! Recognises address fields by the bytes before them, without decoding. This serves where it is
//! not known where instructions start, so a match may be an accident.
//!
//! ```text
//! e8, e9          call, jmp rel32        70..7f, eb   jcc, jmp rel8
//! 0f 80..8f       jcc rel32              e0..e3       loop, jrcxz rel8
//! c7 f8           xbegin rel32           8d           lea
//! 00 xxx 101      the ModRM byte of an operand disp32(%rip)
//! ```

use crate::isa::FieldUse;

pub(super) fn field_use(before: &[u8]) -> Option<FieldUse> {
    match *before {
        [.., 0xe8 | 0xe9] | [.., 0x0f, 0x80..=0x8f] | [.., 0xc7, 0xf8] => Some(FieldUse::Branch),
        [.., modrm] if modrm & 0xc7 == 0x05 => Some(FieldUse::Operand),
        _ => None,
    }
}

pub(super) fn possible_references(
    bytes: &[u8],
    address: u64,
    mut found: impl FnMut(FieldUse, u64),
) {
    for field in 1..bytes.len() {
        let place = address + field as u64;
        if matches!(bytes[field - 1], 0x70..=0x7f | 0xe0..=0xe3 | 0xeb) {
            found(
                FieldUse::Branch,
                (place + 1).wrapping_add_signed((bytes[field] as i8).into()),
            );
        }
        if let Some((usage, value)) = field_use(&bytes[..field]).zip(bytes[field..].first_chunk()) {
            found(
                usage,
                (place + 4).wrapping_add_signed(i32::from_le_bytes(*value).into()),
            );
        }
    }
}

/// Reports the target of every byte that could be the opcode of a call, a `jmp rel32` or a
/// RIP-relative `lea`.
pub(super) fn possible_function_references(bytes: &[u8], address: u64, mut found: impl FnMut(u64)) {
    for opcode in memchr::memchr3_iter(0xe8, 0xe9, 0x8d, bytes) {
        let field = match bytes[opcode..] {
            [0x8d, modrm, ..] if modrm & 0xc7 == 0x05 => opcode + 2,
            [0x8d, ..] => continue,
            _ => opcode + 1,
        };
        if let Some(value) = bytes[field..].first_chunk() {
            found(
                (address + field as u64 + 4).wrapping_add_signed(i32::from_le_bytes(*value).into()),
            );
        }
    }
}

/// Matches `push $imm32`, `mov $imm32, %reg`, and a `mov` to an operand of up to three bytes.
pub(super) fn may_precede_immediate(before: &[u8]) -> bool {
    matches!(
        before,
        [.., 0x68 | 0xb8..=0xbf] | [.., 0xc7, _] | [.., 0xc7, _, _] | [.., 0xc7, _, _, _]
    )
}
