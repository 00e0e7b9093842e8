//! Writes the range lists or the location lists of one unit, and points its attributes at them.
//!
//! Units are written in parallel, so a unit's lists are first encoded as if they started their
//! section. [`UnitLists::append_to`] later adds their real position to the attributes that refer to
//! them.
//!
//! Before version 5, a list is pairs of addresses that count from a base address. From version 5
//! on, each entry starts with an opcode (`DW_RLE_*` or `DW_LLE_*`), and a unit's lists follow a
//! header and a table of offsets, through which attributes may refer to them by index.

use std::ops::Range;

use anyhow::{Context, Result};
use gimli::Encoding;

use super::bytes::{ADDRESS_SIZE, FieldSlot, push_address, set_length, start_record};
use super::sections::SectionSpool;
use crate::support::encoding::push_unsigned;

/// The offsets that fit into three bytes of ULEB128. An entry that is further from the base address
/// sets a new base.
const BASE_REACH: u64 = 1 << 21;
/// The bytes that are reserved for an index into `.debug_addr` whose value is not known yet.
const LATE_INDEX_SIZE: usize = 4;

/// The field by which an attribute refers to its list.
#[derive(Clone, Copy)]
pub(super) enum ListReference {
    /// It holds a section offset.
    Offset(FieldSlot),
    /// It holds a ULEB128 index into the table of offsets, and had this index in the input. The new
    /// table keeps the order of the old, so that each new index fits its field.
    Index(FieldSlot, usize),
}

/// Collects the lists of one unit. A *position* is an offset into `bytes`.
pub(super) struct ListWriter {
    pub(super) bytes: Vec<u8>,
    encoding: Encoding,
    /// The base address that the next entry's offsets count from, or `None` if one must be set
    /// first.
    base: Option<u64>,
    /// The value of `base` at the start of each list.
    unit_base: Option<u64>,
    /// The fields that refer to a list by offset, each with the list's position.
    offsets: Vec<(FieldSlot, usize)>,
    /// For each field that refers to a list by index: the old index, the list's position, and the
    /// field.
    indexes: Vec<(usize, usize, FieldSlot)>,
    /// As in [`UnitLists`].
    addresses: Vec<(FieldSlot, u64)>,
}

/// The finished range lists or location lists of one unit, with any header.
#[derive(Default)]
pub(super) struct UnitLists {
    pub(super) bytes: Vec<u8>,
    /// The fields of the unit that hold offsets in `bytes`.
    fields: Vec<FieldSlot>,
    /// Fields in `bytes` that need an index into `.debug_addr`, each with the address to add there.
    /// Only split units of version 4 have them.
    pub(super) addresses: Vec<(FieldSlot, u64)>,
}

impl UnitLists {
    /// Appends the lists to their section, and adds their offset there to the fields of `unit` that
    /// refer to them.
    pub(super) fn append_to(&self, spool: &mut SectionSpool, unit: &mut [u8]) -> Result<()> {
        let start = spool.append(&self.bytes)?;
        (self.fields.iter()).try_for_each(|field| field.add(unit, start))
    }
}

impl ListWriter {
    /// `has_zero_base` says that the unit's base address is zero in the output. Before version 5,
    /// its lists then need no entry that sets a base.
    pub(super) fn new(encoding: Encoding, has_zero_base: bool) -> Self {
        let unit_base = (has_zero_base && encoding.version < 5).then_some(0);
        Self {
            bytes: Vec::new(),
            encoding,
            base: unit_base,
            unit_base,
            offsets: Vec::new(),
            indexes: Vec::new(),
            addresses: Vec::new(),
        }
    }

    /// Records that an attribute refers to what starts at `position`.
    pub(super) fn refer(&mut self, reference: ListReference, position: usize) {
        match reference {
            ListReference::Offset(slot) => self.offsets.push((slot, position)),
            ListReference::Index(slot, index) => self.indexes.push((index, position, slot)),
        }
    }

    /// Writes the range of an entry, after setting a base address if that is needed. `opcodes` are
    /// the list's `base_address` and `offset_pair`, in that order.
    fn push_bounds(&mut self, range: &Range<u64>, opcodes: [u8; 2]) {
        if self.encoding.version < 5 {
            if self.base.replace(0).is_none() {
                push_address(&mut self.bytes, u64::MAX);
                push_address(&mut self.bytes, 0);
            }
            push_address(&mut self.bytes, range.start);
            return push_address(&mut self.bytes, range.end);
        }
        let is_near = |base: &u64| {
            range
                .start
                .checked_sub(*base)
                .is_some_and(|it| it < BASE_REACH)
        };
        let base = self.base.filter(is_near).unwrap_or_else(|| {
            self.bytes.push(opcodes[0]);
            push_address(&mut self.bytes, range.start);
            range.start
        });
        self.base = Some(base);
        self.bytes.push(opcodes[1]);
        push_unsigned(&mut self.bytes, range.start - base);
        push_unsigned(&mut self.bytes, range.end - base);
    }

    /// Writes a whole range list, and returns its position.
    pub(super) fn push_ranges(&mut self, ranges: &[Range<u64>]) -> usize {
        let position = self.bytes.len();
        for range in ranges {
            self.push_bounds(
                range,
                [gimli::DW_RLE_base_address.0, gimli::DW_RLE_offset_pair.0],
            );
        }
        self.end_list(false);
        position
    }

    /// Writes one entry of a location list. An entry without a `range` is the default location.
    pub(super) fn push_location(
        &mut self,
        range: Option<&Range<u64>>,
        expression: &[u8],
        is_split: bool,
    ) -> Result<()> {
        match range {
            None => self.bytes.push(gimli::DW_LLE_default_location.0),
            // The split DWARF of version 4, a GNU extension, can give an address only by its index
            // in `.debug_addr`.
            Some(range) if is_split && self.encoding.version < 5 => {
                self.bytes.push(gimli::DW_LLE_startx_length.0);
                let slot = FieldSlot::new(self.bytes.len(), LATE_INDEX_SIZE);
                self.addresses.push((slot, range.start));
                self.bytes.extend([0; LATE_INDEX_SIZE]);
                let size = u32::try_from(range.end - range.start).context("a range is too long")?;
                self.bytes.extend(size.to_le_bytes());
            }
            // In a split unit, gdb 13 adds no base to a pair of offsets.
            Some(range) if is_split => {
                self.bytes.push(gimli::DW_LLE_start_length.0);
                push_address(&mut self.bytes, range.start);
                push_unsigned(&mut self.bytes, range.end - range.start);
            }
            Some(range) => {
                self.push_bounds(
                    range,
                    [gimli::DW_LLE_base_address.0, gimli::DW_LLE_offset_pair.0],
                );
            }
        }
        match self.encoding.version {
            5.. => push_unsigned(&mut self.bytes, expression.len() as u64),
            _ => self.bytes.extend((expression.len() as u16).to_le_bytes()),
        }
        self.bytes.extend_from_slice(expression);
        Ok(())
    }

    /// Writes the end of a list. `has_opcodes` is for the location lists of split units, which have
    /// opcodes even before version 5.
    pub(super) fn end_list(&mut self, has_opcodes: bool) {
        let size = if has_opcodes || self.encoding.version >= 5 {
            1
        } else {
            2 * ADDRESS_SIZE
        };
        self.bytes.resize(self.bytes.len() + size, 0);
        self.base = self.unit_base;
    }

    /// Adds any header and table of offsets, and fills in the fields of `unit` that refer to the
    /// lists. `table_field` is the unit's `DW_AT_rnglists_base` or `DW_AT_loclists_base`.
    pub(super) fn finish(
        mut self,
        unit: &mut [u8],
        table_field: Option<FieldSlot>,
    ) -> Result<UnitLists> {
        let mut lists = UnitLists {
            addresses: self.addresses,
            ..UnitLists::default()
        };
        if self.bytes.is_empty() && table_field.is_none() {
            return Ok(lists);
        }
        let Encoding {
            format, version, ..
        } = self.encoding;
        let bytes = &mut lists.bytes;
        if version >= 5 {
            self.indexes.sort_unstable();
            let entries = || self.indexes.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1));
            let (count, size) = (entries().count(), usize::from(format.word_size()));
            *bytes = start_record(format);
            // The version, and the sizes of an address and of a segment selector.
            bytes.extend([5, 0, ADDRESS_SIZE as u8, 0]);
            bytes.extend((count as u32).to_le_bytes());
            if let Some(field) = table_field {
                field.set(unit, bytes.len() as u64)?;
                lists.fields.push(field);
            }
            for (index, users) in (0..).zip(entries()) {
                bytes.extend(&(count * size + users[0].1).to_le_bytes()[..size]);
                (users.iter()).try_for_each(|(.., slot)| slot.set_uleb128(unit, index))?;
            }
        }
        for (field, position) in self.offsets {
            field.set(unit, (bytes.len() + position) as u64)?;
            lists.fields.push(field);
        }
        if version >= 5 {
            bytes.extend(self.bytes);
            set_length(bytes, format)?;
        } else {
            *bytes = self.bytes;
        }
        Ok(lists)
    }
}
