//! Makes up instructions with every opcode of every map, and asks iced-x86 what they are.

use std::sync::LazyLock;

use fastrand::Rng;
use iced_x86::{ConstantOffsets, Decoder, DecoderOptions, Instruction, Register, RflagsBits};

use crate::verify::isa::model::{REGISTER_LIMIT, StateSet};

/// The address of every sample, which is also where `host` puts code.
pub(super) const CODE: u64 = 0x2000_0000;

/// Bytes that start with an instruction which iced-x86 finds valid.
#[derive(Clone)]
pub(super) struct X86Sample {
    pub(super) padded: Vec<u8>,
    pub(super) iced: Instruction,
    pub(super) offsets: ConstantOffsets,
}

impl X86Sample {
    pub(super) fn new(padded: Vec<u8>) -> Option<Self> {
        let mut decoder = Decoder::with_ip(64, &padded, CODE, DecoderOptions::NONE);
        let iced = decoder.decode();
        let offsets = decoder.get_constant_offsets(&iced);
        (!iced.is_invalid()).then_some(Self {
            padded,
            iced,
            offsets,
        })
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.padded[..self.iced.len()]
    }

    /// An entry for `assert_no_faults`.
    pub(super) fn fault(&self, what: &str) -> (String, String) {
        let kind = format!("{what} of {:?}", self.iced.mnemonic());
        (kind, hex::encode(self.bytes()))
    }
}

pub(super) const LEGACY_PREFIXES: &[u8] = b"\x66\xf2\xf3\xf0\x67\x26\x2e\x36\x3e\x64\x65";

/// Numbers near the limits of each width are far more likely than by chance.
pub(super) fn number(rng: &mut Rng) -> u64 {
    match rng.u8(..8) {
        0 => rng.u64(..3).wrapping_sub(1),
        1 => rng.u64(..70),
        2 => rng.i8(..) as u64,
        3 => (1u64 << (8 * rng.u32(1..9) - 1)).wrapping_sub(rng.u64(..2)),
        4 => rng.u32(..).into(),
        _ => rng.u64(..),
    }
}

fn legacy_prefixes(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(32);
    while rng.u8(..6) == 0 {
        let prefix = LEGACY_PREFIXES[rng.usize(..LEGACY_PREFIXES.len())];
        bytes.push([prefix, rng.u8(0x40..0x50)][usize::from(rng.u8(..8) == 0)]);
    }
    bytes.extend([0x66, 0x66, 0xf2, 0xf3].get(rng.usize(..8)));
    bytes.extend(rng.bool().then(|| rng.u8(0x40..0x50)));
    bytes
}

/// A VEX, EVEX or XOP prefix. Most instructions need some of its fields unused, so they often are.
fn vector_prefix(rng: &mut Rng, first: u8, map: u8) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(32);
    bytes.extend([0x67, 0x64, 0x65, 0x2e].get(rng.usize(..32)));
    let registers = rng.u8(..) | if rng.bool() { 0xf0 } else { 0 };
    let operand = rng.u8(..) | if rng.u8(..4) > 0 { 0x78 } else { 0 };
    let masking = [rng.u8(..), rng.u8(..3) << 5 | 8 | rng.u8(..2)][usize::from(rng.u8(..4) > 0)];
    match first {
        0xc5 => bytes.extend([first, operand]),
        0x62 => bytes.extend([first, registers & 0xf0 | map, operand | 4, masking]),
        0x8f => bytes.extend([first, registers & 0xe0 | map, operand & !3]),
        _ => bytes.extend([first, registers & 0xe0 | map, operand]),
    }
    bytes
}

pub(super) static SAMPLES: LazyLock<Vec<X86Sample>> = LazyLock::new(|| {
    let (rng, mut samples) = (&mut Rng::with_seed(1), Vec::new());
    let mut add = |rng: &mut Rng, mut bytes: Vec<u8>, opcode: u8, modrm: u8| {
        bytes.extend_from_slice(&[opcode, modrm]);
        bytes.extend(rng.bool().then(|| rng.u8(..)));
        bytes.extend_from_slice(&number(rng).to_le_bytes());
        bytes.extend_from_slice(&number(rng).to_le_bytes());
        samples.extend(X86Sample::new(bytes));
    };
    for opcode in 0..=255 {
        for escape in [&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]] {
            // In these groups each ModRM byte may be another instruction with each prefix.
            let rounds = match (escape, opcode) {
                ([0x0f], 0x01 | 0x0f | 0x1e | 0xae | 0xc7) => 32,
                (
                    [],
                    0x80..=0x83
                    | 0x8d
                    | 0x90
                    | 0x9c
                    | 0x9d
                    | 0xc0..=0xc7
                    | 0xd0..=0xdf
                    | 0xf6
                    | 0xf7
                    | 0xff,
                ) => 4,
                _ => 1,
            };
            for modrm in 0..256 * rounds {
                let mut bytes = legacy_prefixes(rng);
                bytes.extend_from_slice(escape);
                add(rng, bytes, opcode, modrm as u8);
            }
        }
        for (first, maps) in [(0xc5, 1..2), (0xc4, 1..8), (0x62, 1..8), (0x8f, 8..11)] {
            for map in maps {
                for _ in 0..if map <= 3 { 160 } else { 48 } {
                    let modrm = [0xc0 | rng.u8(..), rng.u8(..)][usize::from(rng.u8(..3) > 0)];
                    let bytes = vector_prefix(rng, first, map);
                    add(rng, bytes, opcode, modrm);
                }
            }
        }
    }
    rng.shuffle(&mut samples);
    samples
});

/// The number of the general register that `register` is a part of, if there is one.
pub(super) fn register_number(register: Register) -> Option<u8> {
    (register.is_gpr()).then(|| register.full_register().number() as u8)
}

/// Converts a set of flags from iced-x86, and drops all but the status flags.
pub(super) fn flag_set(flags: u32) -> StateSet {
    use RflagsBits as Bits;
    let has = |flag| u64::from(flags & flag != 0);
    let low = has(Bits::CF) | has(Bits::PF) << 2 | has(Bits::AF) << 4 | has(Bits::ZF) << 6;
    (low | has(Bits::SF) << 7 | has(Bits::OF) << 11) << REGISTER_LIMIT
}
