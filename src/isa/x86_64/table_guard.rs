//! Guards the load that reads a jump table of 32-bit distances, for a table whose length could not
//! be proved.
//!
//! ```text
//! movslq (BASE,INDEX,4), ENTRY      cmp    $ENTRIES, INDEX
//!                                   jae    OLD_LOAD
//!                                   movslq COPY-TABLE(BASE,INDEX,4), ENTRY
//! ```
//!
//! BASE still holds the address of the old table, so a displacement steers the load to the copy. An
//! index past the copy continues at the same load in the old body.

use bumpalo::Bump;
use relace_linker::{EdgeKind, Target};

use super::snippet::SnippetBuilder;
use crate::ir::{Referent, Snippet};

/// `movslq (BASE,INDEX,4), ENTRY`, taken apart.
struct TableLoad {
    rex: u8,
    modrm: u8,
    sib: u8,
    length: u8,
}

impl TableLoad {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let [rex @ 0x48..=0x4f, 0x63, modrm, sib, ref rest @ ..] = *bytes else {
            return None;
        };
        // With rbp or r13 as the base, the encoding needs a displacement, even of zero.
        let length = match (modrm & 0xc7, sib & 7, rest) {
            (0x04, base, _) if base != 5 => 4,
            (0x44, _, [0, ..]) => 5,
            _ => return None,
        };
        let read = Self {
            rex,
            modrm,
            sib,
            length,
        };
        // In place of an index, the number of rsp means none.
        (sib >> 6 == 2 && read.index() != 4).then_some(read)
    }

    fn index(&self) -> u8 {
        (self.rex & 2) << 2 | self.sib >> 3 & 7
    }
}

pub(super) fn is_guardable_read(bytes: &[u8]) -> bool {
    TableLoad::parse(bytes).is_some()
}

pub(super) fn guarded_read<'a>(
    arena: &'a Bump,
    (bytes, address): (&[u8], u64),
    (table, entries): (u64, u32),
    copy: Target,
) -> Option<(Snippet<'a>, u8)> {
    let (read, mut code) = (TableLoad::parse(bytes)?, SnippetBuilder::default());
    let (rex, register) = (0x48 | read.index() >> 3, 0xf8 | read.index() & 7);
    match i8::try_from(entries) {
        Ok(small) => code.bytes(&[rex, 0x83, register, small as u8]),
        Err(_) => code
            .bytes(&[rex, 0x81, register])
            .bytes(&entries.to_le_bytes()),
    }; // cmp
    code.bytes(&[0x0f, 0x83])
        .distance(Referent::Fixed(Target::Absolute(address)), 0); // jae
    // The old load, with its mode changed to a 32-bit displacement.
    code.bytes(&[read.rex, 0x63, read.modrm & 0x3f | 0x80, read.sib])
        .field(
            EdgeKind::Pointer32Signed,
            Referent::Fixed(copy),
            -(table as i64),
        );
    Some((code.finish(arena), read.length))
}
