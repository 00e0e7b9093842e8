//! Reads and rewrites a `.dwp` package.
//!
//! A package joins the sections of many `.dwo` files. Its two indexes, one for compilation units
//! and one for type units, map a unit's id to its *contribution* to each section. An index is a
//! header, a hash table from ids to row numbers, the section id (`DW_SECT_*`) of each column, and
//! then a table of offsets and a table of sizes. Version 5 is in section 7.3.5 of DWARF 5, and
//! version 2 is the GNU extension before it.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gimli::Reader as _;

use super::{ABBREVIATIONS, INFO, RANGES, SplitUnit, UnitContributions, files, locations_name};
use crate::rewrite::metadata::dwarf::bytes::{FieldSlot, reader};
use crate::rewrite::metadata::dwarf::sections::{DebugSections, SectionSpool};
use crate::rewrite::output::{SectionBody, write_debug_elf};
use crate::support::files::OutputFile;

const UNIT_INDEX: &str = ".debug_cu_index";
const TYPE_INDEX: &str = ".debug_tu_index";
/// This and the following are the `DW_SECT_*` ids of the columns that we use.
const INFO_COLUMN: usize = 1;
const ABBREVIATIONS_COLUMN: usize = 3;
const LOCATIONS_COLUMN: usize = 5;
/// In GNU's version 2, this is the column of the macros.
const RANGES_COLUMN: usize = 8;

/// The `[offset, size]` of a unit's contribution to each section, indexed by the section's
/// `DW_SECT_*` id.
type PackageIndexRow = [[u32; 2]; 9];

/// `.debug_cu_index` or `.debug_tu_index`.
struct PackageIndex {
    version: u16,
    /// The `DW_SECT_*` id of each column.
    columns: Vec<usize>,
    /// By the unit's id.
    rows: BTreeMap<u64, PackageIndexRow>,
}

impl PackageIndex {
    fn read(bytes: &[u8]) -> Result<Self> {
        let mut rest = reader(bytes);
        let mut number = || rest.read_u32().map(|it| it as usize);
        let [version, width, count, slots] = [number()?, number()?, number()?, number()?];
        ensure!(
            matches!(version, 2 | 5),
            "its index has the unknown version {version}"
        );
        ensure!(
            width < PackageIndexRow::default().len(),
            "its index has too many columns"
        );
        let (mut ids, mut numbers) = (rest.split(8 * slots)?, rest.split(4 * slots)?);
        let columns = (0..width).map(|_| match rest.read_u32()? as usize {
            column @ 1..=RANGES_COLUMN => Ok(column),
            column => bail!("its index has the unknown column {column}"),
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let mut rows = BTreeMap::new();
        for _ in 0..slots {
            let id = ids.read_u64()?;
            let Some(number) = (numbers.read_u32()? as usize).checked_sub(1) else {
                continue;
            };
            let row: &mut PackageIndexRow = rows.entry(id).or_default();
            for (position, &column) in columns.iter().enumerate() {
                for (table, value) in row[column].iter_mut().enumerate() {
                    let cell = (table * count + number) * width + position;
                    *value = FieldSlot::new(4 * cell, 4u8).get(&rest)? as u32;
                }
            }
        }
        Ok(Self {
            version: version as u16,
            columns,
            rows,
        })
    }

    /// Clears a row's contributions to the sections of lists, which are written anew.
    fn without_lists(&self, mut row: PackageIndexRow) -> PackageIndexRow {
        row[LOCATIONS_COLUMN] = [0; 2];
        if self.version >= 5 {
            row[RANGES_COLUMN] = [0; 2];
        }
        row
    }

    /// Encodes the index. It has a column for a section of lists only if some unit contributes to
    /// that.
    fn encode(&self) -> Vec<u8> {
        let slots = (self.rows.len() * 3 / 2 + 1).next_power_of_two();
        let mut table = vec![(0u64, 0u32); slots];
        for (number, &id) in (1..).zip(self.rows.keys()) {
            let mut slot = id as usize % slots;
            while table[slot].1 != 0 {
                slot = (slot + ((id >> 32) as usize | 1)) % slots;
            }
            table[slot] = (id, number);
        }
        let is_used = |column: &usize| self.rows.values().any(|row| row[*column][1] > 0);
        let columns = (1..=RANGES_COLUMN).filter(|it| match *it {
            LOCATIONS_COLUMN | RANGES_COLUMN => is_used(it),
            _ => self.columns.contains(it),
        });
        let columns: Vec<usize> = columns.collect();
        let head = [self.version.into(), columns.len(), self.rows.len(), slots];
        let mut bytes: Vec<u8> = head
            .iter()
            .flat_map(|&it| (it as u32).to_le_bytes())
            .collect();
        bytes.extend(table.iter().flat_map(|it| it.0.to_le_bytes()));
        bytes.extend(table.iter().flat_map(|it| it.1.to_le_bytes()));
        bytes.extend(columns.iter().flat_map(|&it| (it as u32).to_le_bytes()));
        for table in 0..2 {
            for row in self.rows.values() {
                bytes.extend(columns.iter().flat_map(|&it| row[it][table].to_le_bytes()));
            }
        }
        bytes
    }
}

/// The input's package.
pub(crate) struct DwarfPackage<'a> {
    bytes: &'a [u8],
    old_sections: DebugSections<'a>,
    index: PackageIndex,
}

impl<'a> DwarfPackage<'a> {
    pub(crate) fn read(bytes: &'a [u8], folder: &'a Path) -> Result<Self> {
        let old_sections = files::read(bytes, folder)?;
        let index = PackageIndex::read(old_sections.get(UNIT_INDEX)?)?;
        Ok(Self {
            bytes,
            old_sections,
            index,
        })
    }

    /// The contributions of the compilation unit with this DWO id, if the package has it.
    pub(super) fn parts(&self, id: u64) -> Result<Option<UnitContributions<'_>>> {
        let Some(row) = self.index.rows.get(&id) else {
            return Ok(None);
        };
        let part = |name, column: usize| {
            let [offset, size] = row[column].map(|it| it as usize);
            let part = self.old_sections.get(name)?.get(offset..offset + size);
            part.with_context(|| format!("the package's index points outside {name}"))
        };
        Ok(Some(UnitContributions {
            info: part(INFO, INFO_COLUMN)?,
            abbreviations: part(ABBREVIATIONS, ABBREVIATIONS_COLUMN)?,
            ranges: if self.index.version >= 5 {
                part(RANGES, RANGES_COLUMN)?
            } else {
                &[]
            },
            locations: part(locations_name(self.index.version), LOCATIONS_COLUMN)?,
        }))
    }
}

/// Builds the new package, as the updated units arrive.
pub(crate) struct PackageWriter<'a> {
    old: &'a DwarfPackage<'a>,
    /// The new `.debug_cu_index`. A unit is under its old id until it is updated.
    rows: BTreeMap<u64, PackageIndexRow>,
    /// A copy of the old section, in which each unit is overwritten.
    info: SectionBody<'static>,
    /// The old abbreviation tables come first, as type units go on using them.
    abbreviations: SectionSpool,
    ranges: SectionSpool,
    locations: SectionSpool,
}

impl<'a> PackageWriter<'a> {
    pub(crate) fn new(old: &'a DwarfPackage<'a>) -> Result<Self> {
        let spool = || SectionSpool::new(old.old_sections.folder);
        let (mut info, mut abbreviations) = (spool()?, spool()?);
        info.append(old.old_sections.get(INFO)?)?;
        abbreviations.append(old.old_sections.get(ABBREVIATIONS)?)?;
        let rows = old.index.rows.iter();
        Ok(Self {
            old,
            rows: rows
                .map(|(&id, &row)| (id, old.index.without_lists(row)))
                .collect(),
            info: info.finish()?,
            abbreviations,
            ranges: spool()?,
            locations: spool()?,
        })
    }

    /// Overwrites the unit that had `old_id` with its updated version, and lists it under `id`.
    pub(super) fn add(&mut self, old_id: u64, id: u64, unit: SplitUnit) -> Result<()> {
        // A second skeleton with the same id shares the first one's unit.
        let Some(mut row) = self.rows.remove(&old_id) else {
            return Ok(());
        };
        if let SectionBody::File(file, _) = &self.info {
            let offset = u64::from(row[INFO_COLUMN][0]) + unit.offset as u64;
            file.write_all_at(&unit.patched.bytes, offset)?;
        }
        for (column, spool, bytes) in [
            (
                ABBREVIATIONS_COLUMN,
                &mut self.abbreviations,
                &unit.abbreviations,
            ),
            (RANGES_COLUMN, &mut self.ranges, &unit.patched.ranges.bytes),
            (
                LOCATIONS_COLUMN,
                &mut self.locations,
                &unit.patched.locations.bytes,
            ),
        ] {
            if !bytes.is_empty() {
                let end = u32::try_from(spool.append(bytes)? + bytes.len() as u64);
                let end = end
                    .ok()
                    .context("a section of the package outgrows 4 GiB")?;
                row[column] = [end - bytes.len() as u32, bytes.len() as u32];
            }
        }
        self.rows.insert(id, row);
        Ok(())
    }

    pub(crate) fn write(self, output: &OutputFile) -> Result<()> {
        let DwarfPackage {
            bytes,
            old_sections,
            index,
        } = self.old;
        let units = PackageIndex {
            columns: index.columns.clone(),
            rows: self.rows,
            ..*index
        };
        let mut replaced = vec![
            (INFO, self.info),
            (ABBREVIATIONS, self.abbreviations.finish()?),
            (RANGES, self.ranges.finish()?),
            (locations_name(index.version), self.locations.finish()?),
            (UNIT_INDEX, SectionBody::Bytes(units.encode().into())),
        ];
        if let bytes @ [_, ..] = old_sections.get(TYPE_INDEX)? {
            let mut types = PackageIndex::read(bytes)?;
            types
                .rows
                .values_mut()
                .for_each(|row| *row = index.without_lists(*row));
            replaced.push((TYPE_INDEX, SectionBody::Bytes(types.encode().into())));
        }
        let others =
            (old_sections.list.iter()).filter(|it| !replaced.iter().any(|new| it.is_named(new.0)));
        let mut sections: Vec<_> = others.map(|it| it.unchanged()).collect();
        for (name, body) in replaced.into_iter().filter(|it| it.1.size() > 0) {
            sections.push(old_sections.replace(name, body)?);
        }
        write_debug_elf(output, bytes, &[], Vec::new(), sections)
    }
}
