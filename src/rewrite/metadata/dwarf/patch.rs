//! Updates the attributes of one unit in place, and writes its lists.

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

/// What an address is for. Clang lets several share an entry of `.debug_addr`; the last here wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Pointer,
    Instruction,
    Return,
}

pub(super) struct Patched {
    pub(super) bytes: Vec<u8>,
    /// What must be done to the unit's abbreviations.
    pub(super) conversion: Option<Conversion>,
    pub(super) ranges: Lists,
    pub(super) locations: Lists,
    /// New values for entries of `.debug_addr`.
    pub(super) addresses: Vec<(Slot, u64)>,
    /// Addresses that need new entries there, each with the place in `bytes` for its index.
    pub(super) added_addresses: Vec<(Slot, u64)>,
}

/// `has_zero_base` says that the unit's base address is zero in the output.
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

struct Patcher<'a> {
    old: OldLists<'a>,
    code_map: &'a CodeMap<'a>,
    conversion: Conversion,
    bytes: Vec<u8>,
    ranges: ListWriter,
    locations: ListWriter,
    addresses: Vec<(Role, Slot, u64)>,
    added_addresses: Vec<(Slot, u64)>,
    /// The position of each new list, by the offset of the old one.
    written_ranges: HashMap<usize, usize>,
    /// The same, with the position of its views.
    written_locations: HashMap<usize, (usize, usize)>,
    inputs: Vec<Range<u64>>,
    outputs: Vec<Range<u64>>,
    /// The expressions and entries of the location list in hand.
    expressions: Vec<u8>,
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
                // The entry that it counts from may be that of a function that moved.
                _ if field.sum.is_some() => {
                    self.set_address(field, Role::Instruction, self.old.address(field)?)?
                }
                _ => {}
            }
        }
        Ok(())
    }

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

    fn set_address(&mut self, field: &Field, role: Role, address: u64) -> Result<()> {
        match field.value() {
            // The whole field becomes an index, as the abbreviation will say.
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

    /// An indexed base is shared with a function, and stays. The new lists do not depend on it.
    fn clear_base(&mut self, low: &Field) -> Result<()> {
        match low.value() {
            AttributeValue::Addr(_) => low.slot.set(&mut self.bytes, 0),
            _ if low.sum.is_some() => self.set_address(low, Role::Instruction, 0),
            _ => Ok(()),
        }
    }

    /// Writes the list for `self.inputs`, and returns its position.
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

    fn range_list(&mut self, entry: &Entry, offset: usize, reference: Reference) -> Result<()> {
        let position = match self.written_ranges.get(&offset) {
            Some(&position) => position,
            None => {
                self.old.ranges(offset, &mut self.inputs)?;
                let position = self.write_ranges(entry);
                // A function may share its unit's list, and needs its entry first.
                if !is_unit(entry.tag) {
                    self.written_ranges.insert(offset, position);
                }
                position
            }
        };
        self.ranges.refer(reference, position);
        Ok(())
    }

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

    /// GCC's views number the rows that share an address. A list has a pair for each of its
    /// entries, just before it. Returns the positions of the list and of its views.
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
                // It holds between two views, or gives a parameter's value on entry.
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

/// Updates the addresses of functions that `expression` holds as values, in its `copy`. Returns
/// those that need new entries in `.debug_addr`, each with the place in `copy` for its index.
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
                // The first operation stays, and its operand grows over the other two.
                let slot = Slot::new(start + 1, expression.len() - rest.len() - start - 1);
                added.push((slot, code_map.pointer(base + sum.addend)));
            }
            continue;
        }
        // No reader gets past a vendor's operation that it does not know.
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
