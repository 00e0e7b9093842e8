//! Updates the units in `.debug_info` and `.debug_types`, and joins them into new sections.
//!
//! [`UnitUpdater`] does all that can be done for one unit alone, and runs in parallel.
//! [`UnitWriter`] then takes the results in order. It appends each unit's lists and abbreviations
//! to their sections, and fills in the offsets that become known that way.

use anyhow::{Context, Result, ensure};
use gimli::{AttributeValue, Format};
use hashbrown::HashMap;

use super::abbreviations::{self, PADDING, RangesConversion};
use super::address_tables::{AddressTable, AddressTableEdits};
use super::bytes::{DwarfRecord, FieldSlot, in_batches, records, set_length, start_record};
use super::code_map::CodeMap;
use super::dies::{AbbreviationCache, DwarfUnit};
use super::old_lists::{ListReader, ListSection};
use super::patch::{PatchedUnit, patch};
use super::problems::DwarfProblems;
use super::sections::{DebugSections, SectionSpool};
use super::split::{SkeletonUpdate, SplitUnitUpdater, SplitUnitWriter};
use crate::rewrite::output::SectionBody;
use crate::support::encoding::push_unsigned;

/// The sections that are written anew, unit by unit.
const REBUILT: [&str; 7] = [
    ".debug_info",
    ".debug_types",
    ".debug_abbrev",
    ".debug_ranges",
    ".debug_rnglists",
    ".debug_loc",
    ".debug_loclists",
];

/// What the threads that update units share.
#[derive(Clone, Copy)]
pub(super) struct UnitUpdater<'a> {
    pub(super) old_sections: &'a DebugSections<'a>,
    pub(super) code_map: &'a CodeMap<'a>,
    /// The new offset of each line program, by its old one.
    pub(super) lines: &'a HashMap<u64, u64>,
    pub(super) split: &'a SplitUnitUpdater<'a>,
}

/// An updated unit, whose offsets into the rebuilt sections are not final yet.
struct UpdatedUnit {
    patched: PatchedUnit,
    /// Whether its lists go into `.debug_rnglists` and `.debug_loclists`, as they do from version 5
    /// on.
    is_dwarf5: bool,
    /// The header's `debug_abbrev_offset` field, which still has its old value.
    abbreviations: FieldSlot,
    address_table: AddressTable,
    /// The field of `DW_AT_addr_base`.
    address_table_field: Option<FieldSlot>,
    /// The field in `.debug_macro` that points to the unit's line program, and its new value.
    macros: Option<(FieldSlot, u64)>,
    /// Set if this is a skeleton unit.
    skeleton: Option<SkeletonUpdate>,
}

impl UnitUpdater<'_> {
    fn update(
        &self,
        record: &DwarfRecord,
        is_in_types: bool,
        cache: &mut AbbreviationCache,
    ) -> Result<UpdatedUnit> {
        let unit = DwarfUnit::read(
            record,
            is_in_types,
            self.old_sections.get(".debug_abbrev")?,
            cache,
        )?;
        let mut old = self.old_lists(&unit)?;
        let has_moved = self.has_moved(&unit, &old)?;
        old.code_map = has_moved.then_some(self.code_map);
        // The base address is zero in the output if it is written in the DIE and either was zero or
        // is cleared by `patch`, unless its field may be taken for the offset of a range list.
        let has_zero_base = unit.root.get(gimli::DW_AT_low_pc).is_some_and(|low| {
            let high = unit.root.get(gimli::DW_AT_high_pc).map(|it| it.slot.size);
            let keeps_low = high.is_none_or(|size| size >= record.format.word_size().into());
            matches!(low.value(), AttributeValue::Addr(base) if base == 0 || has_moved) && keeps_low
        });
        let mut patched = patch(&unit, old, self.code_map, has_zero_base)?;
        if let Some(field) = unit.root.get(gimli::DW_AT_stmt_list) {
            field.slot.set(
                &mut patched.bytes,
                self.line_offset(field.offset()? as u64)?,
            )?;
        }
        let skeleton = self
            .split
            .update(&unit, &mut patched.bytes, old, has_zero_base)?;
        Ok(UpdatedUnit {
            patched,
            is_dwarf5: old.encoding.version >= 5,
            abbreviations: unit.abbreviations_slot(),
            address_table: old.address_table,
            address_table_field: unit.address_base().map(|it| it.slot),
            macros: self.macros(&unit)?,
            skeleton,
        })
    }

    /// Finds the sections and base addresses that `unit` refers to. The result has no `code_map`
    /// yet.
    fn old_lists(&self, unit: &DwarfUnit) -> Result<ListReader<'_>> {
        let encoding = unit.encoding();
        let section = |names: [&str; 2], table| -> Result<_> {
            Ok(ListSection {
                bytes: self
                    .old_sections
                    .get(names[usize::from(encoding.version >= 5)])?,
                table: unit.root.get(table).map(|it| it.offset()).transpose()?,
            })
        };

        let mut old = ListReader {
            encoding,
            is_split: false,
            ranges: section(
                [".debug_ranges", ".debug_rnglists"],
                gimli::DW_AT_rnglists_base,
            )?,
            locations: section(
                [".debug_loc", ".debug_loclists"],
                gimli::DW_AT_loclists_base,
            )?,
            debug_addr: self.old_sections.get(".debug_addr")?,
            address_table: AddressTable {
                base: unit.address_base().map_or(Ok(0), |it| it.offset())?,
                format: encoding.format,
            },
            base: 0,
            code_map: None,
        };
        if let Some(low) = unit.root.get(gimli::DW_AT_low_pc) {
            old.base = old.address(low)?;
        }
        Ok(old)
    }

    /// Whether the unit describes moved code. A unit that does not say where its code is counts as
    /// doing so.
    fn has_moved(&self, unit: &DwarfUnit, old: &ListReader) -> Result<bool> {
        let mut ranges = Vec::new();
        match (
            unit.root.get(gimli::DW_AT_low_pc),
            unit.root.get(gimli::DW_AT_high_pc),
            unit.root.get(gimli::DW_AT_ranges).map(|it| it.value()),
        ) {
            (.., Some(AttributeValue::RangeListsRef(offset))) => {
                old.ranges(offset.0, &mut ranges)?
            }
            (.., Some(AttributeValue::DebugRngListsIndex(index))) => {
                old.ranges(old.ranges.indexed(index.0, old.encoding)?, &mut ranges)?;
            }
            (Some(low), Some(high), _) => ranges.push(old.pc_range(low, high)?),
            _ => return Ok(true),
        }
        Ok(ranges.iter().any(|range| self.code_map.has_moved(range)))
    }

    fn line_offset(&self, old: u64) -> Result<u64> {
        self.lines
            .get(&old)
            .copied()
            .context("it has no line table")
    }

    /// Finds the `debug_line_offset` field in the header of the unit's macro table, if there is
    /// one, and works out its new value.
    fn macros(&self, unit: &DwarfUnit) -> Result<Option<(FieldSlot, u64)>> {
        const IS_64_BIT: u64 = 1;
        const HAS_LINE_OFFSET: u64 = 2;
        let Some(field) = unit
            .root
            .either(gimli::DW_AT_macros, gimli::DW_AT_GNU_macros)
        else {
            return Ok(None);
        };
        let section = self.old_sections.get(".debug_macro")?;
        let flags_offset = field.offset()?.saturating_add(2);
        let flags = FieldSlot::new(flags_offset, 1u8).get(section)?;
        if flags & HAS_LINE_OFFSET == 0 {
            return Ok(None);
        }
        let slot = FieldSlot::new(
            flags_offset + 1,
            if flags & IS_64_BIT == 0 { 4u8 } else { 8 },
        );
        Ok(Some((slot, self.line_offset(slot.get(section)?)?)))
    }
}

/// The sections in which only a few fields change. Each is copied into memory when it is first
/// changed.
pub(super) struct SectionEdits<'a> {
    old_sections: &'a DebugSections<'a>,
    copies: Vec<(&'static str, Vec<u8>)>,
    pub(super) address_tables: AddressTableEdits,
}

impl SectionEdits<'_> {
    /// Makes the changes that `unit` needs in its `table` in `.debug_addr`, and fills in the unit's
    /// indices of new entries.
    pub(super) fn store_addresses(
        &mut self,
        table: AddressTable,
        unit: &mut PatchedUnit,
    ) -> Result<()> {
        self.set(".debug_addr", &unit.addresses)?;
        let section = self.old_sections.get(".debug_addr")?;
        (self.address_tables).add(section, table, &unit.added_addresses, &mut unit.bytes)
    }

    /// The editable copy of the section `name`.
    pub(super) fn section(&mut self, name: &'static str) -> Result<&mut Vec<u8>> {
        let known = self.copies.iter().position(|it| it.0 == name);
        if known.is_none() {
            self.copies
                .push((name, self.old_sections.get(name)?.to_vec()));
        }
        let index = known.unwrap_or(self.copies.len() - 1);
        Ok(&mut self.copies[index].1)
    }

    pub(super) fn set(&mut self, name: &'static str, values: &[(FieldSlot, u64)]) -> Result<()> {
        if !values.is_empty() {
            let bytes = self.section(name)?;
            (values.iter()).try_for_each(|(slot, value)| slot.set(bytes, *value))?;
        }
        Ok(())
    }
}

/// Builds the new sections from the updated units.
pub(super) struct UnitWriter<'a> {
    /// In the order of [`REBUILT`].
    spools: [SectionSpool; REBUILT.len()],
    edits: SectionEdits<'a>,
    /// The offset of each new abbreviation table, by the old table's offset and how it was
    /// converted.
    tables: HashMap<(u64, Option<RangesConversion>), u64>,
    /// Whether a unit could not be updated and lost its DIEs, which makes the name indexes wrong.
    pub(super) has_emptied_units: bool,
}

impl<'a> UnitWriter<'a> {
    pub(super) fn new(old_sections: &'a DebugSections<'a>) -> Result<Self> {
        let spools = REBUILT
            .iter()
            .map(|_| SectionSpool::new(old_sections.folder));
        let spools = spools.collect::<Result<Vec<_>>>()?.try_into();
        Ok(Self {
            spools: spools.ok().context("a spool is missing")?,
            edits: SectionEdits {
                old_sections,
                copies: Vec::new(),
                address_tables: AddressTableEdits::default(),
            },
            tables: HashMap::new(),
            has_emptied_units: false,
        })
    }

    /// Updates and appends every unit. One that cannot be updated is emptied, and is added to
    /// `problems`.
    pub(super) fn write(
        &mut self,
        updater: UnitUpdater,
        split: &mut SplitUnitWriter,
        problems: &mut DwarfProblems,
    ) -> Result<()> {
        for (name, is_in_types) in [(REBUILT[0], false), (REBUILT[1], true)] {
            let units =
                records(updater.old_sections.get(name)?).with_context(|| format!("in {name}"))?;
            let work = |cache: &mut AbbreviationCache, record: &DwarfRecord| {
                updater.update(record, is_in_types, cache)
            };
            in_batches(&units, work, |record, updated| match updated {
                Ok(updated) => self.join(updated, is_in_types, split, problems),
                Err(cause) => {
                    let offset = record.offset;
                    problems.add(format!(
                        "emptied the unit at offset {offset:#x} of {name}: {cause:#}"
                    ));
                    self.has_emptied_units = true;
                    // Only an index refers to a unit of `.debug_types` by its offset, so such a
                    // unit can simply be left out.
                    if is_in_types {
                        Ok(())
                    } else {
                        self.write_empty_unit(record)
                    }
                }
            })?;
        }
        Ok(())
    }

    /// Appends one unit, with its lists and its abbreviation table, and passes on its split unit.
    fn join(
        &mut self,
        mut updated: UpdatedUnit,
        is_in_types: bool,
        split: &mut SplitUnitWriter,
        problems: &mut DwarfProblems,
    ) -> Result<()> {
        let [
            info,
            types,
            tables,
            ranges,
            range_lists,
            locations,
            location_lists,
        ] = &mut self.spools;
        let (ranges, locations) = match updated.is_dwarf5 {
            true => (range_lists, location_lists),
            false => (ranges, locations),
        };
        (self.edits).store_addresses(updated.address_table, &mut updated.patched)?;
        let PatchedUnit {
            mut bytes,
            conversion,
            ..
        } = updated.patched;
        updated.patched.ranges.append_to(ranges, &mut bytes)?;
        updated.patched.locations.append_to(locations, &mut bytes)?;
        self.edits.set(".debug_macro", updated.macros.as_slice())?;
        if let Some(skeleton) = updated.skeleton {
            split.join(skeleton, &mut bytes, ranges, &mut self.edits, problems)?;
        }
        let key = (updated.abbreviations.get(&bytes)?, conversion);
        if !self.tables.contains_key(&key) {
            let old = self.edits.old_sections.get(".debug_abbrev")?;
            let (table, _) = abbreviations::rewrite(old, key.0 as usize, conversion)?;
            self.tables.insert(key, tables.append(&table)?);
        }
        updated.abbreviations.set(&mut bytes, self.tables[&key])?;
        let start = (if is_in_types { types } else { info }).append(&bytes)?;
        if let Some(field) = updated.address_table_field.filter(|_| !is_in_types) {
            let field = FieldSlot::new(start as usize + field.offset, field.size);
            (self.edits.address_tables).note_base_field(field, updated.address_table.base);
        }
        Ok(())
    }

    /// Writes a unit of the same size as `record` that describes nothing, so that later units keep
    /// their offsets. Its one DIE has one attribute, a block of padding.
    fn write_empty_unit(&mut self, record: &DwarfRecord) -> Result<()> {
        let [info, _, tables, ..] = &mut self.spools;
        let mut table = vec![
            1,
            gimli::DW_TAG_compile_unit.0 as u8,
            gimli::DW_CHILDREN_no.0,
        ];
        push_unsigned(&mut table, PADDING[0].0.into());
        table.extend([gimli::DW_FORM_block4.0 as u8, 0, 0, 0]);
        let table = u32::try_from(tables.append(&table)?)?;
        let mut bytes = start_record(Format::Dwarf32);
        // Version 4, the abbreviation table, the size of an address, and the DIE's abbreviation
        // code.
        bytes.extend([4, 0].into_iter().chain(table.to_le_bytes()).chain([8, 1]));
        let block = FieldSlot::new(bytes.len(), 4u8);
        let head = block.offset + block.size;
        ensure!(
            record.bytes.len() >= head,
            "the unit at offset {:#x} is too short",
            record.offset
        );
        bytes.resize(record.bytes.len(), 0);
        block.set(&mut bytes, (record.bytes.len() - head) as u64)?;
        set_length(&mut bytes, Format::Dwarf32)?;
        info.append(&bytes).map(drop)
    }

    /// Returns the name and contents of each section that was rebuilt or edited.
    pub(super) fn finish(mut self) -> Result<Vec<(&'static str, SectionBody<'static>)>> {
        let tables = std::mem::take(&mut self.edits.address_tables);
        if tables.have_grown() {
            let section = self.edits.section(".debug_addr")?;
            *section = tables.finish(section, &mut self.spools[0])?;
        }
        let rebuilt =
            (REBUILT.into_iter().zip(self.spools)).map(|(name, it)| Ok((name, it.finish()?)));
        let edited = self.edits.copies.into_iter();
        rebuilt
            .chain(edited.map(|(name, it)| Ok((name, SectionBody::Bytes(it.into())))))
            .collect()
    }
}
