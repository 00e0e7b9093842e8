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
use gimli::{AttributeValue, Reader as _};
use hashbrown::HashMap;

use super::abbreviations::{EXPRESSION_PADDING, RangesConversion, RangesField, is_unit};
use super::address_tables::{AddressChange, AddressRole};
use super::bytes::{FieldSlot, reader_at};
use super::code_map::{CodeMap, DISCARDED, RangeListOwner};
use super::dies::{AttributeField, Die, DwarfUnit};
use super::expressions::update_pointers;
use super::new_lists::{ListReference, ListWriter, UnitLists};
use super::old_lists::ListReader;
use crate::support::encoding::push_unsigned;

/// A unit whose attributes are updated, with what it needs in other sections.
pub(super) struct PatchedUnit {
    pub(super) bytes: Vec<u8>,
    /// How the unit's abbreviations must be converted, if it describes moved code.
    pub(super) conversion: Option<RangesConversion>,
    pub(super) ranges: UnitLists,
    pub(super) locations: UnitLists,
    /// New values for existing entries of `.debug_addr`, to be written in this order.
    pub(super) addresses: Vec<(FieldSlot, u64)>,
    /// Addresses that need new entries in `.debug_addr`, each with the field in `bytes` for its
    /// index.
    pub(super) added_addresses: Vec<(FieldSlot, u64)>,
}

/// Returns an updated copy of `unit`. `has_zero_base` says that the unit's base address is zero in
/// the output.
pub(super) fn patch(
    unit: &DwarfUnit,
    old: ListReader,
    code_map: &CodeMap,
    has_zero_base: bool,
) -> Result<PatchedUnit> {
    let conversion = RangesConversion {
        encoding: old.encoding,
        has_offset_table: old.ranges.table.is_some(),
        is_split: old.is_split,
    };
    let mut patcher = UnitPatcher {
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
    patcher.patch_die(&unit.root)?;
    unit.visit(|die| patcher.patch_die(die))?;

    let UnitPatcher {
        mut bytes,
        ranges,
        locations,
        mut addresses,
        added_addresses,
        ..
    } = patcher;
    let table_field = |name| unit.root.get(name).map(|it| it.slot);
    addresses.sort_by_key(|it| it.role);
    Ok(PatchedUnit {
        ranges: ranges.finish(&mut bytes, table_field(gimli::DW_AT_rnglists_base))?,
        locations: locations.finish(&mut bytes, table_field(gimli::DW_AT_loclists_base))?,
        bytes,
        conversion: old.code_map.map(|_| conversion),
        addresses: addresses
            .into_iter()
            .map(|it| (it.entry, it.address))
            .collect(),
        added_addresses,
    })
}

/// The state of [`patch`].
struct UnitPatcher<'a> {
    old: ListReader<'a>,
    /// Unlike `old.code_map` this is always there, as any unit may hold a pointer to a function
    /// that moved.
    code_map: &'a CodeMap<'a>,
    conversion: RangesConversion,
    bytes: Vec<u8>,
    ranges: ListWriter,
    locations: ListWriter,
    addresses: Vec<AddressChange>,
    added_addresses: Vec<(FieldSlot, u64)>,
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

impl UnitPatcher<'_> {
    fn patch_die(&mut self, die: &Die) -> Result<()> {
        let encoding = self.old.encoding;
        for field in &die.fields {
            let by_offset = ListReference::Offset(field.slot);
            match field.value() {
                AttributeValue::Exprloc(expression) => {
                    let end = field.slot.offset + field.slot.size;
                    let start = end - expression.0.len();

                    let added = update_pointers(
                        expression.0.slice(),
                        &mut self.bytes[start..end],
                        &self.old,
                        self.code_map,
                        &mut self.addresses,
                    )?;
                    let in_unit = |(slot, address): (FieldSlot, u64)| {
                        (FieldSlot::new(start + slot.offset, slot.size), address)
                    };
                    self.added_addresses.extend(added.into_iter().map(in_unit));
                }
                AttributeValue::RangeListsRef(offset) => {
                    self.patch_range_list(die, offset.0, by_offset)?
                }
                AttributeValue::DebugRngListsIndex(index) => {
                    let offset = self.old.ranges.indexed(index.0, encoding)?;
                    self.patch_range_list(die, offset, ListReference::Index(field.slot, index.0))?;
                }
                AttributeValue::LocationListsRef(offset) => {
                    self.patch_location_list(die, field, offset.0, by_offset)?;
                }
                AttributeValue::DebugLocListsIndex(index) => {
                    let offset = self.old.locations.indexed(index.0, encoding)?;
                    self.patch_location_list(
                        die,
                        field,
                        offset,
                        ListReference::Index(field.slot, index.0),
                    )?;
                }
                AttributeValue::Addr(_) | AttributeValue::DebugAddrIndex(_)
                    if self.old.code_map.is_some() =>
                {
                    self.patch_address(die, field)?;
                }
                // Even in a unit without moved code, a sum may count from the entry of a function
                // that moved.
                _ if field.sum.is_some() => {
                    self.set_address(field, AddressRole::Instruction, self.old.address(field)?)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Updates an attribute that holds an address, in a unit that describes moved code.
    fn patch_address(&mut self, die: &Die, field: &AttributeField) -> Result<()> {
        let old = self.old.address(field)?;
        let role = match field.attribute.name() {
            gimli::DW_AT_low_pc if let Some(high) = die.get(gimli::DW_AT_high_pc) => {
                return self.convert_pc_pair(die, field, high);
            }
            gimli::DW_AT_low_pc if is_unit(die.tag) => return self.clear_base(field),
            gimli::DW_AT_high_pc => return Ok(()),
            gimli::DW_AT_low_pc if die.tag == gimli::DW_TAG_GNU_call_site => AddressRole::Return,
            gimli::DW_AT_call_return_pc => AddressRole::Return,
            gimli::DW_AT_low_pc | gimli::DW_AT_entry_pc | gimli::DW_AT_call_pc => {
                AddressRole::Instruction
            }
            _ => AddressRole::Pointer,
        };
        let new = match role {
            AddressRole::Pointer => self.code_map.pointer(old),
            AddressRole::Instruction => self.code_map.instruction_address(old),
            AddressRole::Return => self.code_map.return_address(old),
        };
        self.set_address(field, role, new)
    }

    /// Makes `field` stand for `address`, whichever form it has.
    fn set_address(
        &mut self,
        field: &AttributeField,
        role: AddressRole,
        address: u64,
    ) -> Result<()> {
        match field.value() {
            // A sum becomes the index of a new entry of `.debug_addr`, as the new abbreviation
            // says.
            _ if field.sum.is_some() => {
                let is_expression = field.attribute.form() == gimli::DW_FORM_exprloc;
                let size = field.slot.size - if is_expression { EXPRESSION_PADDING } else { 0 };
                (self.added_addresses).push((FieldSlot::new(field.slot.offset, size), address));
                Ok(())
            }
            AttributeValue::DebugAddrIndex(index) => {
                let entry = self.old.address_slot(index.0);
                self.addresses.push(AddressChange {
                    role,
                    entry,
                    address,
                });
                Ok(())
            }
            _ => field.slot.set(&mut self.bytes, address),
        }
    }

    /// Sets the unit's base address, its `DW_AT_low_pc`, to zero. A base that is an index stays,
    /// because a function shares its entry of `.debug_addr`; the new lists then set bases of their
    /// own.
    fn clear_base(&mut self, low: &AttributeField) -> Result<()> {
        match low.value() {
            AttributeValue::Addr(_) => low.slot.set(&mut self.bytes, 0),
            _ if low.sum.is_some() => self.set_address(low, AddressRole::Instruction, 0),
            _ => Ok(()),
        }
    }

    /// Translates `self.inputs` into `self.outputs`, writes those as the range list of `die`, and
    /// returns the list's position.
    fn write_ranges(&mut self, die: &Die) -> usize {
        match self.old.code_map {
            None => self.outputs.clone_from(&self.inputs),
            Some(it) if is_unit(die.tag) => {
                it.ranges(&self.inputs, RangeListOwner::Unit, &mut self.outputs)
            }
            Some(it) => {
                it.ranges_from_entry(&self.inputs, RangeListOwner::Scope, &mut self.outputs)
            }
        }
        self.ranges.push_ranges(&self.outputs)
    }

    /// Turns a `DW_AT_low_pc` and `DW_AT_high_pc` pair into a reference to a range list. If the
    /// field of `low` is not needed for that, it gets the entry address, or zero in the unit's own
    /// DIE.
    fn convert_pc_pair(
        &mut self,
        die: &Die,
        low: &AttributeField,
        high: &AttributeField,
    ) -> Result<()> {
        let ranges_field = self
            .conversion
            .ranges_field(low.attribute.form(), high.attribute.form());
        let ranges_field =
            ranges_field.context("its address attributes have no room for a list of ranges")?;
        let range = self.old.pc_range(low, high)?;
        let start = range.start;
        self.inputs.clear();
        self.inputs.push(range);
        let position = self.write_ranges(die);
        let holder = if ranges_field == RangesField::OffsetInLow {
            low.slot
        } else {
            high.slot
        };
        holder.set(&mut self.bytes, 0)?;
        let reference = match ranges_field {
            // This list had no index, so it goes after all that had one.
            RangesField::IndexInHigh => ListReference::Index(holder, usize::MAX),
            _ => ListReference::Offset(FieldSlot::new(
                holder.offset,
                self.old.encoding.format.word_size(),
            )),
        };
        self.ranges.refer(reference, position);
        if is_unit(die.tag) {
            self.clear_base(low)
        } else if ranges_field == RangesField::OffsetInLow {
            Ok(())
        } else {
            let first = self.outputs.first().map(|range| range.start);
            let address = first.unwrap_or_else(|| self.code_map.instruction_address(start));
            self.set_address(low, AddressRole::Instruction, address)
        }
    }

    /// Translates the range list at the input's `offset`, and points `reference` at the result.
    fn patch_range_list(
        &mut self,
        die: &Die,
        offset: usize,
        reference: ListReference,
    ) -> Result<()> {
        let position = match self.written_ranges.get(&offset) {
            Some(&position) => position,
            None => {
                self.old.ranges(offset, &mut self.inputs)?;
                let position = self.write_ranges(die);
                // A function may share its unit's list in the input. It needs a list of its own
                // now, which starts with its entry and has no old bodies.
                if !is_unit(die.tag) {
                    self.written_ranges.insert(offset, position);
                }
                position
            }
        };
        self.ranges.refer(reference, position);
        Ok(())
    }

    /// Translates the location list at the input's `offset`, and points `reference` at the result.
    fn patch_location_list(
        &mut self,
        die: &Die,
        field: &AttributeField,
        offset: usize,
        reference: ListReference,
    ) -> Result<()> {
        let views = (die.get(gimli::DW_AT_GNU_locviews))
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
                .refer(ListReference::Offset(views.slot), views_position);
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
    fn write_locations(
        &mut self,
        offset: usize,
        views: Option<&AttributeField>,
    ) -> Result<(usize, usize)> {
        let old = self.old;
        let views = views.map(|it| reader_at(old.locations.bytes, it.offset()?));
        let mut views = views.transpose()?;
        let views_position = self.locations.bytes.len();
        self.expressions.clear();
        old.locations(offset, |location| {
            let place = self.expressions.len()..self.expressions.len() + location.expression.len();
            self.expressions.extend_from_slice(location.expression);
            let copy = &mut self.expressions[place.clone()];
            let added = update_pointers(
                location.expression,
                copy,
                &old,
                self.code_map,
                &mut self.addresses,
            )?;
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
                    let address =
                        Some(it.instruction_address(range.start)).filter(|&it| it != DISCARDED);
                    self.outputs.extend(address.map(|it| it..it));
                }
                Some(it) => it.ranges(
                    std::slice::from_ref(&range),
                    RangeListOwner::Scope,
                    &mut self.outputs,
                ),
            }
            for output in &self.outputs {
                self.entries.push((Some(output.clone()), place.clone()));
                // A view number stays only at a bound that is the image of the old one. A bound
                // that comes from cutting the range gets view zero.
                let bounds = [(range.start, output.start), (range.end, output.end)];
                for (view, (old, new)) in pair.into_iter().flatten().zip(bounds) {
                    let holds =
                        view != 0 && (old == new || self.code_map.instruction_address(old) == new);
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
