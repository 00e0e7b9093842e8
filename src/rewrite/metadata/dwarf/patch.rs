//! Updates the attributes of one unit in place, and writes its range lists and location lists.
//!
//! No DIE may change its size, so each attribute is handled within the bytes that it has:
//!
//! ```text
//! attribute                     what its bytes hold afterwards
//! an address                    the new address, or the same index with `.debug_addr` changed
//! low_pc with high_pc           the entry address, and a reference to a new range list
//! a range or location list      a reference to the new list
//! an expression                 the same expression, with pointers to functions updated
//! ```
//!
//! The second case changes what the bytes mean, and `abbreviations` changes the unit's
//! abbreviations to match. Many DIEs share an abbreviation, so if a unit describes any moved code,
//! every pair in it is converted, even that of a function which stayed. A unit without moved code
//! keeps its pairs, but its lists are still written anew, because their sections are rebuilt.
//!
//! This runs in parallel and changes nothing that units share. Changes to `.debug_addr` are
//! returned in the [`PatchedUnit`], for `units` to apply.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::{AttributeValue, Operation, Reader as _};
use hashbrown::HashMap;

use super::abbreviations::{Conversion, EXPRESSION_PADDING, Shape, is_unit};
use super::bytes::{Slot, WORD, reader, reader_at};
use super::code_map::{CodeMap, Extent};
use super::entries::{AddressSum, Entry, Field, Unit};
use super::new_lists::{ListWriter, Lists, Reference};
use super::old_lists::OldLists;
use crate::support::encoding::push_unsigned;

/// What an address is for, which decides how it is translated. Clang lets attributes of different
/// roles share an entry of `.debug_addr`. The entry then gets the value for the role that is listed
/// last here.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// The value of a pointer. It stays if pointers to the function keep the old address.
    Pointer,
    /// The place where an instruction runs.
    Instruction,
    /// The return address of a call, which follows the call and not the instruction after it.
    Return,
}

/// A unit whose attributes are updated, with what it needs in other sections.
pub(super) struct Patched {
    pub(super) bytes: Vec<u8>,
    /// How the unit's abbreviations must be converted, if it describes moved code.
    pub(super) conversion: Option<Conversion>,
    pub(super) ranges: Lists,
    pub(super) locations: Lists,
    /// New values for existing entries of `.debug_addr`, to be written in this order.
    pub(super) addresses: Vec<(Slot, u64)>,
    /// Addresses that need new entries in `.debug_addr`, each with the field in `bytes` for its
    /// index.
    pub(super) added_addresses: Vec<(Slot, u64)>,
}

/// Returns an updated copy of `unit`. `has_zero_base` says that the unit's base address is zero in
/// the output.
pub(super) fn patch(
    unit: &Unit,
    old: OldLists,
    code_map: &CodeMap,
    has_zero_base: bool,
) -> Result<Patched> {
    let conversion = Conversion {
        encoding: old.encoding,
        has_table: old.ranges.table.is_some(),
        is_split: old.is_split,
    };
    let mut patcher = Patcher {
        old,
        code_map,
        conversion,
        bytes: unit.bytes.to_vec(),
        ranges: ListWriter::new(old.encoding, has_zero_base),
        locations: ListWriter::new(old.encoding, has_zero_base),
        addresses: Vec::new(),
        added_addresses: Vec::new(),
        written_ranges: HashMap::new(),
        written_locations: HashMap::new(),
        inputs: Vec::new(),
        outputs: Vec::new(),
        expressions: Vec::new(),
        entries: Vec::new(),
    };
    patcher.entry(&unit.root)?;
    unit.visit(|entry| patcher.entry(entry))?;

    let Patcher {
        mut bytes,
        ranges,
        locations,
        mut addresses,
        added_addresses,
        ..
    } = patcher;
    let table_field = |name| unit.root.get(name).map(|it| it.slot);
    addresses.sort_by_key(|it| it.0);
    Ok(Patched {
        ranges: ranges.finish(&mut bytes, table_field(gimli::DW_AT_rnglists_base))?,
        locations: locations.finish(&mut bytes, table_field(gimli::DW_AT_loclists_base))?,
        bytes,
        conversion: old.code_map.map(|_| conversion),
        addresses: addresses.into_iter().map(|it| (it.1, it.2)).collect(),
        added_addresses,
    })
}

/// The state of [`patch`].
struct Patcher<'a> {
    old: OldLists<'a>,
    /// Unlike `old.code_map` this is always there, as any unit may hold a pointer to a function
    /// that moved.
    code_map: &'a CodeMap<'a>,
    conversion: Conversion,
    bytes: Vec<u8>,
    ranges: ListWriter,
    locations: ListWriter,
    addresses: Vec<(Role, Slot, u64)>,
    added_addresses: Vec<(Slot, u64)>,
    /// The position of each new range list, by the offset of the old one, as DIEs may share a list.
    written_ranges: HashMap<usize, usize>,
    /// The same for location lists: the position of the list, and that of its location views.
    written_locations: HashMap<usize, (usize, usize)>,
    /// Scratch for the ranges that are being translated, and for the result.
    inputs: Vec<Range<u64>>,
    outputs: Vec<Range<u64>>,
    /// Scratch for the location list that is being written: its expressions, one after another.
    expressions: Vec<u8>,
    /// Its entries, each an output range and the part of `expressions` that holds there.
    entries: Vec<(Option<Range<u64>>, Range<usize>)>,
}

impl Patcher<'_> {
    fn entry(&mut self, entry: &Entry) -> Result<()> {
        let encoding = self.old.encoding;
        for field in &entry.fields {
            let by_offset = Reference::Offset(field.slot);
            match field.value() {
                AttributeValue::Exprloc(expression) => {
                    let end = field.slot.offset + field.slot.size;
                    let start = end - expression.0.len();
                    let (place, pointers) =
                        (&mut self.bytes[start..end], (&self.old, self.code_map));
                    let added = update_pointers(
                        expression.0.slice(),
                        place,
                        pointers,
                        &mut self.addresses,
                    )?;
                    let in_unit = |(slot, address): (Slot, u64)| {
                        (Slot::new(start + slot.offset, slot.size), address)
                    };
                    self.added_addresses.extend(added.into_iter().map(in_unit));
                }
                AttributeValue::RangeListsRef(offset) => {
                    self.range_list(entry, offset.0, by_offset)?
                }
                AttributeValue::DebugRngListsIndex(index) => {
                    let offset = self.old.ranges.indexed(index.0, encoding)?;
                    self.range_list(entry, offset, Reference::Index(field.slot, index.0))?;
                }
                AttributeValue::LocationListsRef(offset) => {
                    self.location_list(entry, field, offset.0, by_offset)?;
                }
                AttributeValue::DebugLocListsIndex(index) => {
                    let offset = self.old.locations.indexed(index.0, encoding)?;
                    self.location_list(
                        entry,
                        field,
                        offset,
                        Reference::Index(field.slot, index.0),
                    )?;
                }
                AttributeValue::Addr(_) | AttributeValue::DebugAddrIndex(_)
                    if self.old.code_map.is_some() =>
                {
                    self.address(entry, field)?;
                }
                // Even in a unit without moved code, a sum may count from the entry of a function
                // that moved.
                _ if field.sum.is_some() => {
                    self.set_address(field, Role::Instruction, self.old.address(field)?)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Updates an attribute that holds an address, in a unit that describes moved code.
    fn address(&mut self, entry: &Entry, field: &Field) -> Result<()> {
        let old = self.old.address(field)?;
        let role = match field.attribute.name() {
            gimli::DW_AT_low_pc if let Some(high) = entry.get(gimli::DW_AT_high_pc) => {
                return self.span(entry, field, high);
            }
            gimli::DW_AT_low_pc if is_unit(entry.tag) => return self.clear_base(field),
            gimli::DW_AT_high_pc => return Ok(()),
            gimli::DW_AT_low_pc if entry.tag == gimli::DW_TAG_GNU_call_site => Role::Return,
            gimli::DW_AT_call_return_pc => Role::Return,
            gimli::DW_AT_low_pc | gimli::DW_AT_entry_pc | gimli::DW_AT_call_pc => Role::Instruction,
            _ => Role::Pointer,
        };
        let new = match role {
            Role::Pointer => self.code_map.pointer(old),
            Role::Instruction => self.code_map.address(old),
            Role::Return => self.code_map.return_address(old),
        };
        self.set_address(field, role, new)
    }

    /// Makes `field` stand for `address`, whichever form it has.
    fn set_address(&mut self, field: &Field, role: Role, address: u64) -> Result<()> {
        match field.value() {
            // A sum becomes the index of a new entry of `.debug_addr`, as the new abbreviation
            // says.
            _ if field.sum.is_some() => {
                let is_expression = field.attribute.form() == gimli::DW_FORM_exprloc;
                let size = field.slot.size - if is_expression { EXPRESSION_PADDING } else { 0 };
                (self.added_addresses).push((Slot::new(field.slot.offset, size), address));
                Ok(())
            }
            AttributeValue::DebugAddrIndex(index) => {
                (self.addresses).push((role, self.old.address_slot(index.0), address));
                Ok(())
            }
            _ => field.slot.set(&mut self.bytes, address),
        }
    }

    /// Sets the unit's base address, its `DW_AT_low_pc`, to zero. A base that is an index stays,
    /// because a function shares its entry of `.debug_addr`; the new lists then set bases of their
    /// own.
    fn clear_base(&mut self, low: &Field) -> Result<()> {
        match low.value() {
            AttributeValue::Addr(_) => low.slot.set(&mut self.bytes, 0),
            _ if low.sum.is_some() => self.set_address(low, Role::Instruction, 0),
            _ => Ok(()),
        }
    }

    /// Translates `self.inputs` into `self.outputs`, writes those as the range list of `die`, and
    /// returns the list's position.
    fn write_ranges(&mut self, entry: &Entry) -> usize {
        match self.old.code_map {
            None => self.outputs.clone_from(&self.inputs),
            Some(it) if is_unit(entry.tag) => {
                it.ranges(&self.inputs, Extent::Unit, &mut self.outputs)
            }
            Some(it) => it.ranges_from_entry(&self.inputs, Extent::Scope, &mut self.outputs),
        }
        self.ranges.push_ranges(&self.outputs)
    }

    /// Turns a `DW_AT_low_pc` and `DW_AT_high_pc` pair into a reference to a range list. If the
    /// field of `low` is not needed for that, it gets the entry address, or zero in the unit's own
    /// DIE.
    fn span(&mut self, entry: &Entry, low: &Field, high: &Field) -> Result<()> {
        let shape = self
            .conversion
            .shape(low.attribute.form(), high.attribute.form());
        let shape = shape.context("its address attributes have no room for a list of ranges")?;
        let range = self.old.span(low, high)?;
        let start = range.start;
        self.inputs.clear();
        self.inputs.push(range);
        let position = self.write_ranges(entry);
        let holder = if shape == Shape::OffsetInLow {
            low.slot
        } else {
            high.slot
        };
        holder.set(&mut self.bytes, 0)?;
        let reference = match shape {
            // This list had no index, so it goes after all that had one.
            Shape::IndexInHigh => Reference::Index(holder, usize::MAX),
            _ => Reference::Offset(Slot::new(
                holder.offset,
                self.old.encoding.format.word_size(),
            )),
        };
        self.ranges.refer(reference, position);
        if is_unit(entry.tag) {
            self.clear_base(low)
        } else if shape == Shape::OffsetInLow {
            Ok(())
        } else {
            let first = self.outputs.first().map(|range| range.start);
            let address = first.unwrap_or_else(|| self.code_map.address(start));
            self.set_address(low, Role::Instruction, address)
        }
    }

    /// Translates the range list at the input's `offset`, and points `reference` at the result.
    fn range_list(&mut self, entry: &Entry, offset: usize, reference: Reference) -> Result<()> {
        let position = match self.written_ranges.get(&offset) {
            Some(&position) => position,
            None => {
                self.old.ranges(offset, &mut self.inputs)?;
                let position = self.write_ranges(entry);
                // A function may share its unit's list in the input. It needs a list of its own
                // now, which starts with its entry and has no old bodies.
                if !is_unit(entry.tag) {
                    self.written_ranges.insert(offset, position);
                }
                position
            }
        };
        self.ranges.refer(reference, position);
        Ok(())
    }

    /// Translates the location list at the input's `offset`, and points `reference` at the result.
    fn location_list(
        &mut self,
        entry: &Entry,
        field: &Field,
        offset: usize,
        reference: Reference,
    ) -> Result<()> {
        let views = (entry.get(gimli::DW_AT_GNU_locviews))
            .filter(|_| field.attribute.name() == gimli::DW_AT_location);
        let (position, views_position) = match self.written_locations.get(&offset) {
            Some(&positions) => positions,
            None => {
                let positions = self.write_locations(offset, views)?;
                self.written_locations.insert(offset, positions);
                positions
            }
        };
        self.locations.refer(reference, position);
        if let Some(views) = views {
            self.locations
                .refer(Reference::Offset(views.slot), views_position);
        }
        Ok(())
    }

    /// Writes the new version of the location list at `offset`, and returns the positions of the
    /// list and of its location views.
    ///
    /// Location views are a GNU extension that numbers the line rows which share an address.
    /// `views` is the DIE's `DW_AT_GNU_locviews`. It points to a pair of view numbers for each
    /// entry of the list, and the pairs lie just before the list. So the entries are collected
    /// while the pairs are written.
    fn write_locations(&mut self, offset: usize, views: Option<&Field>) -> Result<(usize, usize)> {
        let old = self.old;
        let views = views.map(|it| reader_at(old.locations.bytes, it.offset()?));
        let mut views = views.transpose()?;
        let views_position = self.locations.bytes.len();
        self.expressions.clear();
        old.locations(offset, |location| {
            let place = self.expressions.len()..self.expressions.len() + location.expression.len();
            self.expressions.extend_from_slice(location.expression);
            let (copy, pointers) = (&mut self.expressions[place.clone()], (&old, self.code_map));
            let added = update_pointers(location.expression, copy, pointers, &mut self.addresses)?;
            ensure!(added.is_empty(), "a location list computes a code address");
            let Some(range) = location.range else {
                if old.encoding.version < 5 {
                    bail!("a location list has a default before version 5");
                }
                self.entries.push((None, place));
                return Ok(());
            };
            let pair = match &mut views {
                Some(views) => Some([views.read_uleb128()?, views.read_uleb128()?]),
                None => None,
            };
            self.outputs.clear();
            match old.code_map {
                _ if location.is_discarded => {}
                None => self.outputs.push(range.clone()),
                // An empty range still has a meaning: it holds between two views of one address, or
                // gives a parameter's value on entry.
                Some(it) if range.is_empty() => {
                    let address = Some(it.address(range.start)).filter(|&it| it != 0);
                    self.outputs.extend(address.map(|it| it..it));
                }
                Some(it) => it.ranges(
                    std::slice::from_ref(&range),
                    Extent::Scope,
                    &mut self.outputs,
                ),
            }
            for output in &self.outputs {
                self.entries.push((Some(output.clone()), place.clone()));
                // A view number stays only at a bound that is the image of the old one. A bound
                // that comes from cutting the range gets view zero.
                let bounds = [(range.start, output.start), (range.end, output.end)];
                for (view, (old, new)) in pair.into_iter().flatten().zip(bounds) {
                    let holds = view != 0 && (old == new || self.code_map.address(old) == new);
                    push_unsigned(&mut self.locations.bytes, if holds { view } else { 0 });
                }
            }
            Ok(())
        })?;
        let position = self.locations.bytes.len();
        for (range, place) in self.entries.drain(..) {
            let expression = &self.expressions[place];
            self.locations
                .push_location(range.as_ref(), expression, old.is_split)?;
        }
        self.locations.end_list(old.is_split);
        Ok((position, views_position))
    }
}

/// Updates the addresses that `expression` holds, in `copy`, which starts out with the same bytes.
///
/// Changes to existing entries of `.debug_addr` are pushed to `addresses`. Returns the addresses
/// that need new entries there, each with the field in `copy` for its index.
fn update_pointers(
    expression: &[u8],
    copy: &mut [u8],
    (old, code_map): (&OldLists, &CodeMap),
    addresses: &mut Vec<(Role, Slot, u64)>,
) -> Result<Vec<(Slot, u64)>> {
    let mut added = Vec::new();
    let opcodes = [
        gimli::DW_OP_addr,
        gimli::DW_OP_addrx,
        gimli::DW_OP_GNU_addr_index,
    ];
    // Most expressions have no byte that could be one of those operations, and need not be parsed.
    if !expression
        .iter()
        .any(|&it| opcodes.contains(&gimli::DwOp(it)))
    {
        return Ok(added);
    }
    let mut rest = reader(expression);
    loop {
        let start = expression.len() - rest.len();
        if let Some(sum) = AddressSum::take_from(&mut rest) {
            let base = old.indexed_address(sum.index)?;
            if code_map.is_code(base) {
                // `DW_OP_addrx` stays, and its index is padded to cover the two operations after
                // it.
                let slot = Slot::new(start + 1, expression.len() - rest.len() - start - 1);
                added.push((slot, code_map.pointer(base + sum.addend)));
            }
            continue;
        }
        // This is the end, or a vendor's operation whose length is unknown, which no reader gets
        // past.
        let Ok(operation) = Operation::parse(&mut rest, old.encoding) else {
            return Ok(added);
        };
        match operation {
            Operation::Address { address } => {
                let slot = Slot::new(expression.len() - rest.len() - WORD, WORD);
                slot.set(copy, code_map.pointer(address))?;
            }
            Operation::AddressIndex { index } => {
                let address = old.indexed_address(index.0)?;
                let new = code_map.pointer(address);
                if new != address {
                    addresses.push((Role::Pointer, old.address_slot(index.0), new));
                }
            }
            _ => {}
        }
    }
}
