//! Reads the addresses, range lists and location lists of a unit of the input.
//!
//! It uses gimli's raw entries and resolves them itself, because it must recognise code that the
//! linker discarded, and must see every entry of a location list to keep GCC's location views in
//! step.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use gimli::{
    AttributeValue, Encoding, LocationLists, LocationListsOffset, RangeLists, RangeListsOffset,
    RawLocListEntry, RawRngListEntry,
};

use super::address_tables::AddressTable;
use super::bytes::{ADDRESS_SIZE, FieldSlot, reader};
use super::code_map::CodeMap;
use super::dies::AttributeField;

/// Linkers write this address, or the one above it, in place of the address of discarded code.
const TOMBSTONE: u64 = u64::MAX - 1;

/// A section of range lists or of location lists, as one unit sees it.
#[derive(Clone, Copy, Default)]
pub(super) struct ListSection<'a> {
    pub(super) bytes: &'a [u8],
    /// Where the unit's table of list offsets starts, if it has one.
    pub(super) table: Option<usize>,
}

/// All that is needed to resolve the addresses and lists of one unit.
#[derive(Clone, Copy)]
pub(super) struct ListReader<'a> {
    pub(super) encoding: Encoding,
    /// Whether the unit is in a `.dwo` file or a package.
    pub(super) is_split: bool,
    pub(super) ranges: ListSection<'a>,
    pub(super) locations: ListSection<'a>,
    /// All of `.debug_addr`.
    pub(super) debug_addr: &'a [u8],
    pub(super) address_table: AddressTable,
    /// The unit's base address, which offsets count from until a list sets another.
    pub(super) base: u64,
    /// Set only if the unit describes moved code. Otherwise its addresses need no translation.
    pub(super) code_map: Option<&'a CodeMap<'a>>,
}

/// One entry of a location list.
pub(super) struct LocationListEntry<'a> {
    /// `None` for the default location.
    pub(super) range: Option<Range<u64>>,
    /// Whether the linker discarded its code. Such an entry is still visited, as it has a pair of
    /// location views that must be skipped.
    pub(super) is_discarded: bool,
    pub(super) expression: &'a [u8],
}

impl ListSection<'_> {
    /// The offset of the list with this index.
    pub(super) fn indexed(&self, index: usize, encoding: Encoding) -> Result<usize> {
        let table = self.table.context("a list has an index but no table")?;
        let size = usize::from(encoding.format.word_size());
        let slot = FieldSlot::new(table.saturating_add(index.saturating_mul(size)), size);
        Ok(table.saturating_add(slot.get(self.bytes)? as usize))
    }
}

impl<'a> ListReader<'a> {
    /// Where the unit's entry with this index lies in `.debug_addr`.
    pub(super) fn address_slot(&self, index: usize) -> FieldSlot {
        FieldSlot::new(
            self.address_table
                .base
                .saturating_add(index.saturating_mul(ADDRESS_SIZE)),
            ADDRESS_SIZE,
        )
    }

    pub(super) fn indexed_address(&self, index: usize) -> Result<u64> {
        self.address_slot(index).get(self.debug_addr)
    }

    /// The address that an attribute holds, in any form.
    pub(super) fn address(&self, field: &AttributeField) -> Result<u64> {
        let base = match field.value() {
            AttributeValue::Addr(address) => address,
            AttributeValue::DebugAddrIndex(index) => self.indexed_address(index.0)?,
            _ => bail!("an address has an unknown form"),
        };
        // Discarded code has the address zero, and adding to that could give the address of other
        // code.
        let addend = field.sum.filter(|_| base != 0).map_or(0, |it| it.addend);
        Ok(base.saturating_add(addend))
    }

    /// The range between `DW_AT_low_pc` and `DW_AT_high_pc`.
    pub(super) fn pc_range(
        &self,
        low: &AttributeField,
        high: &AttributeField,
    ) -> Result<Range<u64>> {
        let low = self.address(low)?;
        Ok(match high.value().udata_value() {
            Some(size) => low..low.saturating_add(size),
            None => low..self.address(high)?,
        })
    }

    /// The base address that an entry of a list sets, or [`TOMBSTONE`] if it is that of discarded
    /// code, from which offsets could land on other code. Before version 5, a base of zero is the
    /// usual way to make the offsets absolute, and is kept.
    fn explicit_base(&self, base: u64) -> u64 {
        let is_discarded = self.code_map.is_some_and(|it| !it.is_code(base));
        match is_discarded && (base != 0 || self.encoding.version >= 5) {
            true => TOMBSTONE,
            false => base,
        }
    }

    /// Replaces `ranges` with those of the range list at `offset`, except for empty ones and those
    /// at a tombstone.
    pub(super) fn ranges(&self, offset: usize, ranges: &mut Vec<Range<u64>>) -> Result<()> {
        use RawRngListEntry as Raw;
        let bytes = reader(self.ranges.bytes);
        let lists = RangeLists::new(bytes.into(), bytes.into());
        let mut entries = lists.raw_ranges(RangeListsOffset(offset), self.encoding)?;
        let mut base = self.base;
        ranges.clear();
        while let Some(entry) = entries.next()? {
            let (start, begin, end) = match entry {
                Raw::BaseAddress { addr } => {
                    base = self.explicit_base(addr);
                    continue;
                }
                Raw::BaseAddressx { addr } => {
                    base = self.explicit_base(self.indexed_address(addr.0)?);
                    continue;
                }
                Raw::AddressOrOffsetPair { begin, end } | Raw::OffsetPair { begin, end } => {
                    (base, begin, end)
                }
                Raw::StartEnd { begin, end } => (0, begin, end),
                Raw::StartLength { begin, length } => (begin, 0, length),
                Raw::StartxEndx { begin, end } => (
                    0,
                    self.indexed_address(begin.0)?,
                    self.indexed_address(end.0)?,
                ),
                Raw::StartxLength { begin, length } => (self.indexed_address(begin.0)?, 0, length),
            };
            let range = start.saturating_add(begin)..start.saturating_add(end);
            if range.start < TOMBSTONE && !range.is_empty() {
                ranges.push(range);
            }
        }
        Ok(())
    }

    /// Calls `found` for each entry of the location list at `offset`, other than those that set a
    /// base address.
    pub(super) fn locations(
        &self,
        offset: usize,
        mut found: impl FnMut(LocationListEntry<'a>) -> Result<()>,
    ) -> Result<()> {
        use RawLocListEntry as Raw;
        let bytes = reader(self.locations.bytes);
        let lists = LocationLists::new(bytes.into(), bytes.into());
        let mut entries = match self.is_split {
            true => lists.raw_locations_dwo(LocationListsOffset(offset), self.encoding)?,
            false => lists.raw_locations(LocationListsOffset(offset), self.encoding)?,
        };
        let mut base = self.base;
        while let Some(entry) = entries.next()? {
            let (start, begin, end, data) = match entry {
                Raw::BaseAddress { addr } => {
                    base = self.explicit_base(addr);
                    continue;
                }
                Raw::BaseAddressx { addr } => {
                    base = self.explicit_base(self.indexed_address(addr.0)?);
                    continue;
                }
                Raw::DefaultLocation { data } => {
                    found(LocationListEntry {
                        range: None,
                        is_discarded: false,
                        expression: data.0.slice(),
                    })?;
                    continue;
                }
                Raw::AddressOrOffsetPair { begin, end, data }
                | Raw::OffsetPair { begin, end, data } => (base, begin, end, data),
                Raw::StartEnd { begin, end, data } => (0, begin, end, data),
                Raw::StartLength {
                    begin,
                    length,
                    data,
                } => (begin, 0, length, data),
                Raw::StartxEndx { begin, end, data } => (
                    0,
                    self.indexed_address(begin.0)?,
                    self.indexed_address(end.0)?,
                    data,
                ),
                Raw::StartxLength {
                    begin,
                    length,
                    data,
                } => (self.indexed_address(begin.0)?, 0, length, data),
            };
            let (start, end) = (start.saturating_add(begin), start.saturating_add(end));
            found(LocationListEntry {
                range: Some(start..end),
                is_discarded: start >= TOMBSTONE || end < start || end == 0,
                expression: data.0.slice(),
            })?;
        }
        Ok(())
    }
}
