//! Reads the commonest instructions from tables, in a fraction of the time that decoding takes.
//!
//! The scan visits every instruction of the input, and of most it needs only the length. That
//! follows from a few bytes:
//!
//! ```text
//! 48     8b      44     24     08       mov 8(%rsp), %rax
//! REX    opcode  ModRM  SIB    disp8    (and an immediate, if the opcode has one)
//! ```
//!
//! [`OPCODE_FORMS`] says whether the opcode has a ModRM byte and how long its immediate is.
//! [`MODRM_FACTS`] says whether a SIB byte follows and how long the displacement is.
//!
//! [`read`] may decline any instruction, but when it answers it must agree with iced-x86. It
//! answers only for common moves and arithmetic, for `push` and `pop` of a register, and for plain
//! direct calls, jumps and branches. It declines anything with a legacy or VEX prefix, a
//! RIP-relative or absolute operand, or an encoding that might be invalid. A test compares the two
//! on every combination of opcode and ModRM byte.

use std::hint::select_unpredictable;

use crate::ir::{Condition, SiteKind};

/// This many bytes must be available from the start of an instruction for it to be read here.
pub(super) const WINDOW: usize = 16;

/// What the scan needs to know of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum QuickInstruction {
    /// An instruction that does not transfer control, and is no register-only operation on rsp.
    Plain {
        length: u8,
        /// Whether it has an immediate or a displacement that is wide enough to be an address.
        is_wide: bool,
        /// Whether it has a memory operand whose base may be the stack or frame pointer.
        is_on_stack: bool,
        /// The displacement of its memory operand, or zero.
        displacement: i32,
    },
    /// `push` or `pop` of a register, which moves the stack pointer down by `descent`.
    Stack { length: u8, descent: i8 },
    /// A direct call, jump or branch. The target lies `distance` bytes past the end of the
    /// instruction, whose last `width` bytes hold that number.
    Transfer {
        length: u8,
        kind: SiteKind,
        width: u8,
        distance: i32,
    },
}

// The bits of an entry in `OPCODE_FORMS`. The lowest three are the size of the immediate.
const IS_KNOWN: u8 = 1 << 7;
const HAS_MODRM: u8 = 1 << 6;
/// The register field of the ModRM byte extends the opcode, and the entry holds only if that field
/// is zero.
const NEEDS_EXTENSION_ZERO: u8 = 1 << 5;
/// The opcode is invalid unless its ModRM byte names memory.
const NEEDS_MEMORY: u8 = 1 << 4;

/// Indexed by opcode. An opcode that follows the escape byte 0x0f has 0x100 added.
static OPCODE_FORMS: [u8; 512] = {
    let mut forms = [0; 512];
    let mut opcode = 0;
    while opcode < forms.len() {
        const WITH_MODRM: u8 = IS_KNOWN | HAS_MODRM;
        forms[opcode] = match opcode {
            // add, or, adc, sbb, and, sub, xor and cmp, in six forms each
            0x00..=0x3f if opcode & 7 < 4 => WITH_MODRM,
            0x00..=0x3f if opcode & 7 == 4 => IS_KNOWN | 1,
            0x00..=0x3f if opcode & 7 == 5 => IS_KNOWN | 4,
            // movsxd, test, xchg, mov, and shifts by one or by cl
            0x63 | 0x84..=0x8b | 0xd0..=0xd3 => WITH_MODRM,
            // imul, arithmetic and shifts with an immediate
            0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 => WITH_MODRM | 1,
            0x69 | 0x81 => WITH_MODRM | 4,
            0x8d => WITH_MODRM | NEEDS_MEMORY,
            // cltq, cqto, and test and mov with an immediate
            0x98 | 0x99 => IS_KNOWN,
            0xa8 | 0xb0..=0xb7 => IS_KNOWN | 1,
            0xa9 | 0xb8..=0xbf => IS_KNOWN | 4,
            0xc6 | 0xf6 => WITH_MODRM | NEEDS_EXTENSION_ZERO | 1,
            0xc7 | 0xf7 => WITH_MODRM | NEEDS_EXTENSION_ZERO | 4,
            0xff => WITH_MODRM | NEEDS_EXTENSION_ZERO,
            // movups, movaps, cmov, xorps, set, imul, movzx and movsx
            0x110 | 0x111 | 0x128 | 0x129 | 0x140..=0x14f | 0x157 | 0x190..=0x19f => WITH_MODRM,
            0x1af | 0x1b6 | 0x1b7 | 0x1be | 0x1bf => WITH_MODRM,
            _ => 0,
        };
        opcode += 1;
    }
    forms
};

/// What a ModRM byte says of the bytes that follow it.
#[derive(Clone, Copy)]
struct ModRmFacts {
    /// The length of the ModRM byte, and of the SIB byte if there is one.
    size: u8,
    displacement_size: u8,
    /// An instruction whose entry in [`OPCODE_FORMS`] has any of these bits is declined. For a
    /// RIP-relative operand this includes `IS_KNOWN`, which declines every opcode.
    contradicts: u8,
    /// If the operand is a register: the REX bit R (4) or B (1) of each field that holds the number
    /// 4. That register is rsp, unless the REX prefix has the bit and so makes it r12.
    rsp_without: u8,
}

/// Indexed by ModRM byte. The extra entry at the end stands for an instruction that has none.
static MODRM_FACTS: [ModRmFacts; 257] = {
    let mut operands = [ModRmFacts {
        size: 0,
        displacement_size: 0,
        contradicts: 0,
        rsp_without: 0,
    }; 257];
    let mut modrm = 0;
    while modrm < 256 {
        let (mode, register, base) = (modrm >> 6, modrm >> 3 & 7, modrm & 7);
        operands[modrm] = ModRmFacts {
            size: 1 + (mode != 3 && base == 4) as u8,
            displacement_size: [0, 1, 4, 0][mode],
            contradicts: (mode == 0 && base == 5) as u8 * IS_KNOWN
                + (register != 0) as u8 * NEEDS_EXTENSION_ZERO
                + (mode == 3) as u8 * NEEDS_MEMORY,
            rsp_without: (mode == 3) as u8 * ((base == 4) as u8 + (register == 4) as u8 * 4),
        };
        modrm += 1;
    }
    operands
};

/// Reads the instruction that `bytes` start with. Returns `None` if the decoder must read it.
///
/// The CPU cannot predict which kind of instruction comes next, so this selects by arithmetic and
/// tables, with `&` and `|` in place of `&&` and `||`. Only two branches depend on the instruction.
#[inline]
pub(super) fn read(bytes: &[u8; WINDOW]) -> Option<QuickInstruction> {
    let has_rex = bytes[0] & 0xf0 == 0x40;
    let is_escaped = bytes[usize::from(has_rex)] == 0x0f;
    let at = usize::from(has_rex) + usize::from(is_escaped);
    let opcode = usize::from(bytes[at]) | usize::from(is_escaped) << 8;
    let form = OPCODE_FORMS[opcode];
    if form & IS_KNOWN == 0 {
        return read_stack_or_transfer(bytes, opcode, at as u8 + 1, has_rex);
    }
    let (modrm, has_modrm) = (bytes[at + 1], form & HAS_MODRM != 0);
    let operand = MODRM_FACTS[select_unpredictable(has_modrm, usize::from(modrm), 256)];
    let is_64_bit = bytes[0] & 0xf8 == 0x48;
    // The base register is in the SIB byte if there is one, and otherwise in the ModRM byte.
    let base = bytes[at + usize::from(operand.size & 3)] & 7;
    let is_memory = has_modrm & (modrm < 0xc0);
    // With mode 0, a SIB byte whose base is 5 has no base, but a displacement.
    let has_no_base = has_modrm & (modrm < 0x40) & (base == 5);
    let names_stack = is_64_bit & (operand.rsp_without & !bytes[0] != 0);
    if (form & operand.contradicts != 0) | has_no_base | names_stack {
        return None;
    }
    // With REX.W, `mov $imm, %reg` has an immediate of eight bytes.
    let immediate = (form & 7) << u8::from(is_64_bit & (opcode & !7 == 0xb8));
    let start = at + 1 + usize::from(operand.size & 3);
    let word = i32::from_le_bytes(*bytes[start..].first_chunk()?);
    let narrow = select_unpredictable(operand.displacement_size == 1, i32::from(word as i8), 0);
    Some(QuickInstruction::Plain {
        length: start as u8 + operand.displacement_size + immediate,
        is_wide: (operand.displacement_size | immediate) >= 4,
        is_on_stack: is_memory & (base & 6 == 4),
        displacement: select_unpredictable(operand.displacement_size == 4, word, narrow),
    })
}

/// Reads a `push`, a `pop` or a direct transfer. `start` is the offset just past the opcode.
#[inline]
fn read_stack_or_transfer(
    bytes: &[u8; WINDOW],
    opcode: usize,
    start: u8,
    has_rex: bool,
) -> Option<QuickInstruction> {
    let condition = SiteKind::Branch(Condition(opcode as u8 & 15));
    let (kind, width) = match opcode {
        0x50..=0x5f => {
            let descent = if opcode < 0x58 { 8 } else { -8 };
            return Some(QuickInstruction::Stack {
                length: start,
                descent,
            });
        }
        _ if has_rex => return None,
        // A branch over one byte may skip a `lock` prefix, and then gets no site.
        0x70..=0x7f if bytes[1] != 1 => (condition, 1),
        0x180..=0x18f => (condition, 4),
        0xe8 => (SiteKind::Call, 4),
        0xe9 => (SiteKind::Jump, 4),
        0xeb => (SiteKind::Jump, 1),
        _ => return None,
    };
    let word = i32::from_le_bytes(*bytes[usize::from(start)..].first_chunk()?);
    Some(QuickInstruction::Transfer {
        length: start + width,
        kind,
        width,
        distance: if width == 1 {
            (word as i8).into()
        } else {
            word
        },
    })
}

#[cfg(test)]
mod tests {
    use iced_x86::{FlowControl, Mnemonic, Register};

    use super::*;

    /// Asserts that iced-x86 gives the same answer as the tables did.
    fn check(bytes: &[u8; WINDOW], quick: QuickInstruction) {
        let mut decoder = crate::isa::x86_64::decoder(bytes, 0x1000);
        let decoded = decoder.decode();
        assert!(
            !decoded.is_invalid() && !decoded.is_ip_rel_memory_operand(),
            "{bytes:x?}"
        );
        let offsets = decoder.get_constant_offsets(&decoded);
        let length = decoded.len() as u8;
        let expected = match (decoded.flow_control(), decoded.mnemonic()) {
            (FlowControl::Next, Mnemonic::Push | Mnemonic::Pop) => QuickInstruction::Stack {
                length,
                descent: -decoded.stack_pointer_increment() as i8,
            },
            (FlowControl::Next, mnemonic) => {
                let registers = [decoded.op0_register(), decoded.op1_register()];
                let adjusts = matches!(mnemonic, Mnemonic::Add | Mnemonic::Sub | Mnemonic::Mov);
                let has_registers_only =
                    decoded.memory_base() == Register::None && offsets.immediate_size() < 8;
                let is_accumulator = bytes[1] & 0xf8 == 0xb8;
                assert!(mnemonic != Mnemonic::Nop, "{bytes:x?}");
                assert!(
                    !(adjusts
                        && has_registers_only
                        && !is_accumulator
                        && registers.contains(&Register::RSP)),
                    "{bytes:x?}"
                );
                let base = decoded.memory_base();
                QuickInstruction::Plain {
                    length,
                    is_wide: offsets.immediate_size().max(offsets.displacement_size()) >= 4,
                    is_on_stack: base != Register::None && base.number() & 6 == 4,
                    displacement: match offsets.has_displacement() {
                        true => decoded.memory_displacement64() as i32,
                        false => 0,
                    },
                }
            }
            (flow, _) => QuickInstruction::Transfer {
                length,
                kind: match flow {
                    FlowControl::Call => SiteKind::Call,
                    FlowControl::UnconditionalBranch => SiteKind::Jump,
                    _ => SiteKind::Branch(Condition(decoded.condition_code() as u8 - 1)),
                },
                width: offsets.immediate_size() as u8,
                distance: decoded.near_branch64().wrapping_sub(decoded.next_ip()) as i32,
            },
        };
        assert_eq!(quick, expected, "{bytes:x?}");
    }

    #[test]
    fn the_tables_agree_with_the_decoder_wherever_they_answer() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut answers = 0;
        for rex in [
            None,
            Some(0x40),
            Some(0x41),
            Some(0x48),
            Some(0x4d),
            Some(0x4f),
        ] {
            for (opcode, modrm) in (0..512).flat_map(|it| (0..=255).map(move |modrm| (it, modrm))) {
                // Of a SIB byte, only the base changes the length.
                for base in 0..if modrm & 7 == 4 { 8 } else { 1 } {
                    let mut bytes = [0; WINDOW];
                    random.fill(&mut bytes);
                    let escape = (opcode > 255).then_some(0x0f);
                    let start = [
                        rex,
                        escape,
                        Some(opcode as u8),
                        Some(modrm),
                        Some(random.u8(..) & !7 | base),
                    ];
                    (bytes.iter_mut().zip(start.into_iter().flatten()))
                        .for_each(|(to, from)| *to = from);
                    if let Some(quick) = read(&bytes) {
                        check(&bytes, quick);
                        answers += 1;
                    }
                }
            }
        }
        assert!(answers > 300_000, "{answers}");
    }
}
