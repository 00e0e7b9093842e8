//! Writes one unit's lists of ranges, or of locations, and points its attributes at them.

use std::ops::Range;

use anyhow::{Context, Result};
use gimli::Encoding;

use super::bytes::{Slot, WORD, push_word, set_length, start_record};
use super::sections::Spool;
use crate::support::encoding::push_unsigned;

/// Further than this from its base, an entry is shorter with a base of its own.
const BASE_REACH: u64 = 1 << 21;
/// The size of an index of `.debug_addr` whose value is not known yet.
const LATE_INDEX_SIZE: usize = 4;

/// How an attribute names its list.
#[derive(Clone, Copy)]
pub(super) enum Reference {
    Offset(Slot),
    /// With the index that it had. The order of indexes is kept, so each new one fits its slot.
    Index(Slot, usize),
}

pub(super) struct ListWriter {
    pub(super) bytes: Vec<u8>,
    encoding: Encoding,
    /// What the next entry's offsets count from, if that is known.
    base: Option<u64>,
    unit_base: Option<u64>,
    offsets: Vec<(Slot, usize)>,
    indexes: Vec<(usize, usize, Slot)>,
    addresses: Vec<(Slot, u64)>,
}

/// The lists of one unit.
#[derive(Default)]
pub(super) struct Lists {
    pub(super) bytes: Vec<u8>,
    /// The fields of the unit that hold offsets in `bytes`.
    fields: Vec<Slot>,
    /// Indexes in `bytes`, each of an address that `.debug_addr` is still to get.
    pub(super) addresses: Vec<(Slot, u64)>,
}

impl Lists {
    /// Appends the lists to their section, and has `unit` count from its start.
    pub(super) fn join(&self, spool: &mut Spool, unit: &mut [u8]) -> Result<()> {
        let start = spool.append(&self.bytes)?;
        (self.fields.iter()).try_for_each(|field| field.add(unit, start))
    }
}

impl ListWriter {
    /// Before version 5, `has_zero_base` spares each list an entry.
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

    /// Has an attribute name what starts at `position` in the bytes.
    pub(super) fn refer(&mut self, reference: Reference, position: usize) {
        match reference {
            Reference::Offset(slot) => self.offsets.push((slot, position)),
            Reference::Index(slot, index) => self.indexes.push((index, position, slot)),
        }
    }

    /// `opcodes` are those of a base address and of a pair of offsets.
    fn push_bounds(&mut self, range: &Range<u64>, opcodes: [u8; 2]) {
        if self.encoding.version < 5 {
            if self.base.replace(0).is_none() {
                push_word(&mut self.bytes, u64::MAX);
                push_word(&mut self.bytes, 0);
            }
            push_word(&mut self.bytes, range.start);
            return push_word(&mut self.bytes, range.end);
        }
        let is_near = |base: &u64| {
            range
                .start
                .checked_sub(*base)
                .is_some_and(|it| it < BASE_REACH)
        };
        let base = self.base.filter(is_near).unwrap_or_else(|| {
            self.bytes.push(opcodes[0]);
            push_word(&mut self.bytes, range.start);
            range.start
        });
        self.base = Some(base);
        self.bytes.push(opcodes[1]);
        push_unsigned(&mut self.bytes, range.start - base);
        push_unsigned(&mut self.bytes, range.end - base);
    }

    /// Writes a whole list, and returns its position.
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

    /// A location without a range is the default.
    pub(super) fn push_location(
        &mut self,
        range: Option<&Range<u64>>,
        expression: &[u8],
        is_split: bool,
    ) -> Result<()> {
        match range {
            None => self.bytes.push(gimli::DW_LLE_default_location.0),
            // GNU's extension of version 4 has no way to spell an address.
            Some(range) if is_split && self.encoding.version < 5 => {
                self.bytes.push(gimli::DW_LLE_startx_length.0);
                let slot = Slot::new(self.bytes.len(), LATE_INDEX_SIZE);
                self.addresses.push((slot, range.start));
                self.bytes.extend([0; LATE_INDEX_SIZE]);
                let size = u32::try_from(range.end - range.start).context("a range is too long")?;
                self.bytes.extend(size.to_le_bytes());
            }
            // In a split unit, gdb 13 adds no base to a pair of offsets.
            Some(range) if is_split => {
                self.bytes.push(gimli::DW_LLE_start_length.0);
                push_word(&mut self.bytes, range.start);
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

    pub(super) fn end_list(&mut self, has_opcodes: bool) {
        let size = if has_opcodes || self.encoding.version >= 5 {
            1
        } else {
            2 * WORD
        };
        self.bytes.resize(self.bytes.len() + size, 0);
        self.base = self.unit_base;
    }

    /// Fills in the attributes of `unit`. `table_field` is the one that names the table of offsets.
    pub(super) fn finish(mut self, unit: &mut [u8], table_field: Option<Slot>) -> Result<Lists> {
        let mut lists = Lists {
            addresses: self.addresses,
            ..Lists::default()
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
            bytes.extend([5, 0, WORD as u8, 0]);
            bytes.extend((count as u32).to_le_bytes());
            if let Some(field) = table_field {
                field.set(unit, bytes.len() as u64)?;
                lists.fields.push(field);
            }
            for (index, users) in (0..).zip(entries()) {
                bytes.extend(&(count * size + users[0].1).to_le_bytes()[..size]);
                (users.iter()).try_for_each(|(.., slot)| slot.set_variable(unit, index))?;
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
