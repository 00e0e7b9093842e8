//! Jump tables, and which of the stored distances to code they explain.

mod bounds;
mod copies;
mod estimates;
mod guards;
mod jumps;
mod possible_tables;
mod relocated;

use relace_linker::EdgeKind;

pub(super) use self::copies::copy_tables;
pub(super) use self::estimates::estimate_tables;
pub(super) use self::jumps::{TableRoute, TracedJump, group_jumps, trace_jumps};
pub(super) use self::possible_tables::{protect_tables_of, protect_targets};
pub(super) use self::relocated::{TableBase, TableFinder, ties_through_tables};
use crate::binary::Elf;
use crate::ir::FunctionId;

/// x
const LENGTH_LIMIT: usize = 1 << 20;

/// A table of ways into the blocks of one unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct JumpTable {
    /// The leader of the unit that uses it.
    pub(crate) unit: FunctionId,
    pub(crate) address: u64,
    pub(crate) length: u32,
    pub(crate) width: u8,
    /// Whether entries are distances from the table's start, and not addresses.
    pub(crate) is_relative: bool,
}

impl JumpTable {
    /// Each entry's place, and the address that it leads to.
    pub(crate) fn entries(&self, file: &Elf) -> impl Iterator<Item = (u64, u64)> {
        let bytes = file.bytes_in(self.address..self.end());
        let base = if self.is_relative { self.address } else { 0 };
        let places = (self.address..self.end()).step_by(self.width.into());
        places.zip(
            bytes
                .chunks_exact(self.width.into())
                .map(move |entry| base.wrapping_add(signed_entry(entry))),
        )
    }

    /// The edge that makes the entry at `place`, or the same entry of a copy, lead to its target:
    /// the kind, and the addend.
    pub(crate) fn entry_field(&self, place: u64) -> (EdgeKind, i64) {
        let from_start = (place - self.address) as i64;
        match (self.is_relative, self.width) {
            (true, 4) => (EdgeKind::Delta32, from_start),
            (true, _) => (EdgeKind::Delta64, from_start),
            (false, _) => (EdgeKind::Pointer64, 0),
        }
    }

    /// Whether both hold addresses, and `other` starts at one of our entries.
    fn includes(&self, other: &Self) -> bool {
        !self.is_relative
            && !other.is_relative
            && (self.address..self.end()).contains(&other.address)
            && (other.address - self.address).is_multiple_of(8)
    }

    pub(crate) fn end(&self) -> u64 {
        (self.address).saturating_add(u64::from(self.length) * u64::from(self.width))
    }
}

pub(super) struct TableWithTargets {
    pub(super) table: JumpTable,
    pub(super) targets: Vec<u64>,
}

pub(super) fn signed_entry(entry: &[u8]) -> u64 {
    match *entry {
        [a, b] => i16::from_le_bytes([a, b]) as u64,
        [a, b, c, d] => i32::from_le_bytes([a, b, c, d]) as u64,
        _ => entry.first_chunk().copied().map_or(0, u64::from_le_bytes),
    }
}
