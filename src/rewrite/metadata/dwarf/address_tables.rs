//! Describes changes to the units' tables in `.debug_addr`, and adds entries to them.
//!
//! Clang can describe an address as an entry of the table plus a constant. The two no longer move
//! together once blocks are reordered, so such an address gets an entry of its own, at the end of
//! its unit's table. That moves all later tables, and the `DW_AT_addr_base` of their units must
//! follow.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gimli::Format;

use super::bytes::{ADDRESS_SIZE, FieldSlot, push_address};
use super::sections::SectionSpool;

/// The size of a table's header after its length: the version, and the sizes of an address and of a
/// segment selector.
const AFTER_LENGTH: usize = 4;

/// A unit's table in the input's `.debug_addr`.
#[derive(Clone, Copy)]
pub(super) struct AddressTable {
    /// The offset of its first entry, which is the unit's `DW_AT_addr_base`.
    pub(super) base: usize,
    pub(super) format: Format,
}

/// What an address is for, which decides how it is translated. Clang lets attributes of different
/// roles share an entry of `.debug_addr`. The entry then gets the value for the role that is listed
/// last here.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum AddressRole {
    /// The value of a pointer. It stays if pointers to the function keep the old address.
    Pointer,
    /// The place where an instruction runs.
    Instruction,
    /// The return address of a call, which follows the call and not the instruction after it.
    Return,
}

/// A new value for an existing entry of `.debug_addr`.
pub(super) struct AddressChange {
    pub(super) role: AddressRole,
    pub(super) entry: FieldSlot,
    pub(super) address: u64,
}

/// The entries to append to one table.
struct AddressTableGrowth {
    /// The length field of the table's header.
    length: FieldSlot,
    old_count: usize,
    addresses: Vec<u64>,
}

/// Collects the new entries of all tables, until [`Self::finish`] inserts them.
#[derive(Default)]
pub(super) struct AddressTableEdits {
    /// By the table's base.
    grown: BTreeMap<usize, AddressTableGrowth>,
    /// Each `DW_AT_addr_base` field in the new `.debug_info`, with its old value.
    users: Vec<(FieldSlot, usize)>,
    /// Set once a split unit of version 4 indexes past the end of its own table, across the tables
    /// that follow. No table may grow then, as that would change what those indices mean.
    pub(super) must_stay: bool,
}

impl AddressTableEdits {
    /// Gives each of `addresses` a new entry in `table`, and writes the entry's index to the
    /// address's slot in `unit`. `section` is the input's `.debug_addr`.
    pub(super) fn add(
        &mut self,
        section: &[u8],
        table: AddressTable,
        addresses: &[(FieldSlot, u64)],
        unit: &mut [u8],
    ) -> Result<()> {
        if addresses.is_empty() {
            return Ok(());
        }
        let size = usize::from(table.format.word_size());
        let header = table.base.checked_sub(AFTER_LENGTH + size);
        let length = FieldSlot::new(header.context("a table of addresses has no header")?, size);
        let old_size = (length.get(section)? as usize).saturating_sub(AFTER_LENGTH);
        let growth = self.grown.entry(table.base).or_insert(AddressTableGrowth {
            length,
            old_count: old_size / ADDRESS_SIZE,
            addresses: Vec::new(),
        });
        for &(slot, address) in addresses {
            let index = growth.old_count + growth.addresses.len();
            slot.set_uleb128(unit, index as u64)?;
            growth.addresses.push(address);
        }
        Ok(())
    }

    /// Records a `DW_AT_addr_base` field, by its position in the new `.debug_info`.
    pub(super) fn note_base_field(&mut self, field: FieldSlot, base: usize) {
        self.users.push((field, base));
    }

    pub(super) fn have_grown(&self) -> bool {
        !self.grown.is_empty()
    }

    /// Returns `section` with the new entries, and updates each `DW_AT_addr_base` in `info`, the
    /// new `.debug_info`.
    pub(super) fn finish(self, section: &mut [u8], info: &mut SectionSpool) -> Result<Vec<u8>> {
        ensure!(
            !self.must_stay,
            "split units of version 4 are mixed with LLVM's sums of addresses"
        );
        let (mut bytes, mut copied) = (Vec::new(), 0);
        // For each table that grew, its base and how far the later ones move.
        let mut shifts = Vec::new();
        for (base, growth) in self.grown {
            growth
                .length
                .add(section, (growth.addresses.len() * ADDRESS_SIZE) as u64)?;
            let end = base.saturating_add(growth.old_count * ADDRESS_SIZE);
            bytes.extend(
                section
                    .get(copied..end)
                    .context("a table of addresses has a wrong length")?,
            );
            growth
                .addresses
                .iter()
                .for_each(|&it| push_address(&mut bytes, it));
            copied = end;
            shifts.push((base, bytes.len() - copied));
        }
        bytes.extend(&section[copied..]);
        for (field, base) in self.users {
            if let Some((_, shift)) = shifts[..shifts.partition_point(|it| it.0 < base)].last() {
                info.set(field, base.saturating_add(*shift) as u64)?;
            }
        }
        Ok(bytes)
    }
}
