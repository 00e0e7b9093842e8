//! Finds shorter encodings of the same instructions. Many exist where an assembler had to leave
//! room for a value that only the linker knew.
//!
//! ```text
//! rep ret                       ret
//! movabs $1, %rax               mov $1, %eax
//! add $imm32, %rax              add $imm8, %rax
//! mov disp32(%rdi), %eax        mov disp8(%rdi), %eax
//! ```

use std::ops::Range;

use iced_x86::{Code, Decoder, EncodingKind, FlowControl, Instruction, Mnemonic, OpKind};
use smallvec::SmallVec;

use super::decoder;

type InstructionBytes = SmallVec<[u8; 16]>;

pub(super) fn shorter_encodings(bytes: &[u8], mut found: impl FnMut(Range<usize>, &[u8])) {
    let mut decoder = decoder(bytes, 0);
    let mut follows_lock_skip = false;
    while decoder.can_decode() {
        let instruction = decoder.decode();
        let extent = instruction.ip() as usize..decoder.position();
        // The only branch within a block skips the `lock` prefix of the next instruction. The two
        // are copied together, unchanged.
        if !std::mem::replace(&mut follows_lock_skip, instruction.is_jcc_short())
            && let Some(shorter) = shorten(&decoder, &instruction, &bytes[extent.clone()])
        {
            found(extent, &shorter);
        }
    }
}

fn shorten(decoder: &Decoder, instruction: &Instruction, bytes: &[u8]) -> Option<InstructionBytes> {
    if bytes == [0xf3, 0xc3] {
        return Some(bytes[1..].into());
    }
    // Any byte 0x67 is taken for an address-size prefix, which changes what a displacement means.
    let is_plain = instruction.flow_control() == FlowControl::Next
        && instruction.encoding() == EncodingKind::Legacy
        && instruction.mnemonic() != Mnemonic::Nop
        && !instruction.is_ip_rel_memory_operand()
        && !bytes.contains(&0x67);
    is_plain.then_some(())?;
    move_to_low_half(instruction).or_else(|| narrow_fields(decoder, instruction, bytes))
}

/// Turns a 64-bit move of a small constant into a 32-bit move, which clears the register's high
/// half.
fn move_to_low_half(instruction: &Instruction) -> Option<InstructionBytes> {
    let is_wide = matches!(
        instruction.code(),
        Code::Mov_r64_imm64 | Code::Mov_rm64_imm32
    );
    (is_wide && instruction.op0_kind() == OpKind::Register).then_some(())?;
    let value = u32::try_from(instruction.immediate(1)).ok()?;
    let register = instruction.op0_register().number() as u8;
    let prefix = (register >= 8).then_some(0x41);
    Some(
        prefix
            .into_iter()
            .chain([0xb8 | register & 7])
            .chain(value.to_le_bytes())
            .collect(),
    )
}

/// Cuts an immediate or a displacement of four bytes down to one.
fn narrow_fields(
    decoder: &Decoder,
    instruction: &Instruction,
    bytes: &[u8],
) -> Option<InstructionBytes> {
    let offsets = decoder.get_constant_offsets(instruction);
    let is_small = |offset: usize, size: usize| {
        let word = bytes[offset..]
            .first_chunk()
            .copied()
            .map(i32::from_le_bytes);
        size == 4 && word.is_some_and(|it| i8::try_from(it).is_ok())
    };
    let mut shorter = InstructionBytes::from(bytes);
    let opcode = bytes
        .iter()
        .position(|byte| !matches!(byte, 0x40..=0x4f | 0xf0 | 0x64 | 0x65))?;
    let (immediate, displacement) = (offsets.immediate_offset(), offsets.displacement_offset());
    // Arithmetic, `imul` and `push` each have a twin opcode that sign-extends one byte.
    if matches!(bytes[opcode], 0x81 | 0x69 | 0x68) && is_small(immediate, offsets.immediate_size())
    {
        shorter[opcode] |= 2;
        shorter.truncate(immediate + 1);
    }
    let base = instruction.memory_base();
    if base.is_gpr64() && is_small(displacement, offsets.displacement_size()) {
        // An index, or a base of rsp or r12, needs a SIB byte after the ModRM byte. Any other
        // operand may have a needless one, and is left alone if that is possible.
        let needs_sib = instruction.memory_index().is_gpr64() || base.number() & 7 == 4;
        let modrm = displacement - 1 - usize::from(needs_sib);
        let low_bits = if needs_sib {
            4
        } else {
            base.number() as u8 & 7
        };
        let may_be_sib = !needs_sib && bytes[modrm] >> 3 & 7 == 4;
        if bytes[modrm] & 0xc7 == 0x80 | low_bits && !may_be_sib {
            shorter[modrm] ^= 0xc0;
            shorter.drain(displacement + 1..displacement + 4);
        }
    }
    (shorter.len() < bytes.len()).then_some(shorter)
}
