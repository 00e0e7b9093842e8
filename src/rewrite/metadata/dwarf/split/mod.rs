//! Updates split DWARF (`-gsplit-dwarf`).
//!
//! There the main file holds only a *skeleton unit*, with the line program and `.debug_addr`. The
//! DIEs are in a *split unit*, in a `.dwo` file or in a `.dwp` package of many such files. The
//! skeleton gives the name of the `.dwo` file, and both units hold the same DWO id.
//!
//! A split unit is patched like any other. The input's files are left alone: `files` writes new
//! `.dwo` files, to which the skeletons are pointed, and `package` writes a new package. Both units
//! get a new id, so that no reader pairs the output with the input's split units.

mod files;
mod package;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use gimli::{AttributeValue, Reader as _, UnitType};
use relace_linker::InputFile;

pub(super) use self::files::DwoFolder;
pub(super) use self::package::{DwarfPackage, PackageWriter};
use super::abbreviations;
use super::address_tables::AddressTable;
use super::bytes::{ADDRESS_SIZE, FieldSlot, push_address, reader_at, records};
use super::code_map::CodeMap;
use super::dies::{AbbreviationCache, AttributeField, DwarfUnit};
use super::old_lists::{ListReader, ListSection};
use super::patch::{PatchedUnit, patch};
use super::problems::DwarfProblems;
use super::sections::{DebugSections, SectionSpool};
use super::units::SectionEdits;

const INFO: &str = ".debug_info.dwo";
const ABBREVIATIONS: &str = ".debug_abbrev.dwo";
const RANGES: &str = ".debug_rnglists.dwo";

fn locations_name(version: u16) -> &'static str {
    if version >= 5 {
        ".debug_loclists.dwo"
    } else {
        ".debug_loc.dwo"
    }
}

/// A split unit's contribution to each section that it is updated from. In a `.dwo` file, that is
/// the whole section.
struct UnitContributions<'a> {
    info: &'a [u8],
    abbreviations: &'a [u8],
    ranges: &'a [u8],
    locations: &'a [u8],
}

/// An updated split unit.
struct SplitUnit {
    patched: PatchedUnit,
    version: u16,
    /// Where the unit starts in its contribution to `.debug_info.dwo`.
    offset: usize,
    abbreviations: Vec<u8>,
}

/// Where a split unit was found.
enum SplitUnitOrigin {
    /// In the package, under this old DWO id.
    Package(u64),
    /// In this `.dwo` file, in the section with this index among those that [`files::read`]
    /// returns.
    File(Box<InputFile>, usize),
}

/// The field that holds the offset of a string in `.debug_str`.
#[derive(Clone, Copy)]
enum StringOffsetField {
    /// It is in the unit (`DW_FORM_strp`).
    Unit(FieldSlot),
    /// It is in `.debug_str_offsets` (`DW_FORM_strx`).
    AddressTable(FieldSlot),
}

/// What is left to do for a skeleton unit once the parallel work is done.
pub(super) struct SkeletonUpdate {
    /// The name of its `.dwo` file.
    name: PathBuf,
    /// The field that refers to that name. It is `None` if the name's form does not allow another.
    name_field: Option<StringOffsetField>,
    /// The new DWO id.
    id: u64,
    address_table: AddressTable,
    /// The updated split unit, or why there is none.
    unit: Result<(SplitUnit, SplitUnitOrigin)>,
}

/// Finds and updates split units. The threads that update units share it.
pub(super) struct SplitUnitUpdater<'a> {
    pub(super) old_sections: &'a DebugSections<'a>,
    pub(super) code_map: &'a CodeMap<'a>,
    pub(super) package: Option<&'a DwarfPackage<'a>>,
    /// The folder of the input, where `.dwo` files may have been moved along with it.
    pub(super) input_folder: &'a Path,
    /// The code map's fingerprint, from which new ids are made. It is computed only if a skeleton
    /// turns up.
    pub(super) fingerprint: OnceLock<u64>,
}

/// What a split unit takes from its skeleton.
#[derive(Clone, Copy)]
struct SkeletonContext<'a> {
    id: u64,
    lists: ListReader<'a>,
    /// Before version 5, the split unit's range lists are in the main file's `.debug_ranges`, and
    /// their offsets count from here (`DW_AT_GNU_ranges_base`).
    ranges_base: usize,
    has_zero_base: bool,
}

impl SplitUnitUpdater<'_> {
    /// If `unit` is a skeleton, finds and updates its split unit, and writes the new id to `bytes`,
    /// the skeleton's new copy.
    pub(super) fn update(
        &self,
        unit: &DwarfUnit,
        bytes: &mut [u8],
        lists: ListReader,
        has_zero_base: bool,
    ) -> Result<Option<SkeletonUpdate>> {
        let name = unit
            .root
            .either(gimli::DW_AT_dwo_name, gimli::DW_AT_GNU_dwo_name);
        // A skeleton without addresses stands for a module that holds only types, which stays as it
        // is.

        let (Some(name), Some(id_slot), Some(_)) = (name, unit.id_slot(), unit.address_base())
        else {
            return Ok(None);
        };
        let mut inherited = SkeletonContext {
            id: id_slot.get(unit.bytes)?,
            lists,
            ranges_base: 0,
            has_zero_base,
        };
        id_slot.set(bytes, self.new_id(inherited.id))?;
        if let Some(field) = unit.root.get(gimli::DW_AT_GNU_ranges_base) {
            inherited.ranges_base = field.offset()?;
            field.slot.set(bytes, 0)?;
        }
        let (name, name_field) = self.path(unit, name)?;
        let folder = unit
            .root
            .get(gimli::DW_AT_comp_dir)
            .map(|it| self.path(unit, it));
        let folder = folder.transpose()?.unwrap_or_default().0;
        Ok(Some(SkeletonUpdate {
            unit: self.find(&folder, &name, inherited),
            name,
            name_field,
            id: self.new_id(inherited.id),
            address_table: lists.address_table,
        }))
    }

    fn new_id(&self, old: u64) -> u64 {
        old ^ self.fingerprint.get_or_init(|| self.code_map.fingerprint())
    }

    /// Reads a string attribute as a path. Also returns the field that could point it to another
    /// string in `.debug_str`, if there is one.
    fn path(
        &self,
        unit: &DwarfUnit,
        field: &AttributeField,
    ) -> Result<(PathBuf, Option<StringOffsetField>)> {
        let (section, offset, place) = match field.value() {
            AttributeValue::String(name) => return Ok((OsStr::from_bytes(&name).into(), None)),
            AttributeValue::DebugLineStrRef(offset) => (".debug_line_str", offset.0, None),
            AttributeValue::DebugStrRef(offset) => (
                ".debug_str",
                offset.0,
                Some(StringOffsetField::Unit(field.slot)),
            ),
            AttributeValue::DebugStrOffsetsIndex(index) => {
                let base = unit.root.get(gimli::DW_AT_str_offsets_base);
                let base = base.map_or(Ok(0), AttributeField::offset)?;
                let size = usize::from(unit.encoding().format.word_size());
                let slot = FieldSlot::new(base.saturating_add(index.0.saturating_mul(size)), size);
                let offset = slot.get(self.old_sections.get(".debug_str_offsets")?)?;
                (
                    ".debug_str",
                    offset as usize,
                    Some(StringOffsetField::AddressTable(slot)),
                )
            }
            _ => bail!("{} has an unknown form", field.attribute.name()),
        };
        let name =
            reader_at(self.old_sections.get(section)?, offset)?.read_null_terminated_slice()?;
        Ok((OsStr::from_bytes(&name).into(), place))
    }

    /// Finds and updates the split unit: in the package, or else in the file `name`, which is
    /// looked for in the compiler's `folder` and then relative to the input.
    fn find(
        &self,
        folder: &Path,
        name: &Path,
        inherited: SkeletonContext,
    ) -> Result<(SplitUnit, SplitUnitOrigin)> {
        if let Some(package) = self.package
            && let Some(parts) = package.parts(inherited.id)?
        {
            let unit = self
                .patch(&parts, inherited)?
                .context("the package's index is wrong")?;
            return Ok((unit, SplitUnitOrigin::Package(inherited.id)));
        }
        let beside = self.input_folder.join(name.file_name().unwrap_or_default());
        let paths = [
            folder.join(name),
            self.input_folder.join(folder).join(name),
            self.input_folder.join(name),
            beside,
        ];
        let mut cause = "it was not found";
        for path in paths.iter().filter(|path| path.is_file()) {
            let file = InputFile::open(path)?;
            let old_sections = files::read(&file, self.old_sections.folder)?;
            // GCC gives each type unit a section of its own, under the same name.
            for (index, section) in old_sections
                .list
                .iter()
                .enumerate()
                .filter(|it| it.1.is_named(INFO))
            {
                let parts = UnitContributions {
                    info: old_sections.bytes_of(section)?,
                    abbreviations: old_sections.get(ABBREVIATIONS)?,
                    ranges: old_sections.get(RANGES)?,
                    locations: old_sections
                        .get(locations_name(inherited.lists.encoding.version))?,
                };
                if let Some(unit) = self.patch(&parts, inherited)? {
                    return Ok((unit, SplitUnitOrigin::File(file.into(), index)));
                }
            }
            cause = "it is of another build";
        }
        bail!(cause)
    }

    /// Updates the unit in `parts` that has the skeleton's id. Returns `None` if there is no such
    /// unit.
    fn patch(
        &self,
        parts: &UnitContributions,
        inherited: SkeletonContext,
    ) -> Result<Option<SplitUnit>> {
        let mut cache = AbbreviationCache::default();
        for record in records(parts.info)? {
            let unit = DwarfUnit::read(&record, false, parts.abbreviations, &mut cache)?;
            let id_slot = unit
                .id_slot()
                .filter(|it| it.get(unit.bytes).ok() == Some(inherited.id));
            let Some(id_slot) = id_slot else { continue };
            let encoding = unit.encoding();
            let is_dwarf5 = matches!(unit.header.type_(), UnitType::SplitCompilation(_));
            ensure!(
                is_dwarf5 == (inherited.lists.encoding.version >= 5),
                "its version differs from its skeleton's"
            );
            // A split unit has no attribute for its tables of list offsets. They follow the header
            // at the start of its contribution.
            let section = |bytes| ListSection {
                bytes,
                table: is_dwarf5.then_some(usize::from(encoding.format.initial_length_size()) + 8),
            };
            let in_main_file = inherited.lists.ranges.bytes.get(inherited.ranges_base..);
            let old = ListReader {
                encoding,
                is_split: true,
                ranges: section(if is_dwarf5 {
                    parts.ranges
                } else {
                    in_main_file.unwrap_or_default()
                }),
                locations: section(parts.locations),
                ..inherited.lists
            };
            let mut patched = patch(&unit, old, self.code_map, inherited.has_zero_base)?;
            id_slot.set(&mut patched.bytes, self.new_id(inherited.id))?;
            let (abbreviations, size) =
                abbreviations::rewrite(parts.abbreviations, 0, patched.conversion)?;
            ensure!(
                parts.abbreviations[size..].iter().all(|&it| it == 0),
                "it has several tables of abbreviations"
            );
            return Ok(Some(SplitUnit {
                patched,
                version: encoding.version,
                offset: record.offset,
                abbreviations,
            }));
        }
        Ok(None)
    }
}

/// Stores each updated split unit in a new file of the kind that it came from.
pub(super) struct SplitUnitWriter<'a> {
    pub(super) folder: DwoFolder,
    pub(super) package: Option<PackageWriter<'a>>,
}

impl SplitUnitWriter<'_> {
    /// Stores the split unit of `skeleton`, and points the skeleton's `bytes` at any new `.dwo`
    /// file. `ranges` is the main file's section of range lists, which a split unit uses before
    /// version 5.
    pub(super) fn join(
        &mut self,
        skeleton: SkeletonUpdate,
        bytes: &mut [u8],
        ranges: &mut SectionSpool,
        edits: &mut SectionEdits,
        problems: &mut DwarfProblems,
    ) -> Result<()> {
        let name = skeleton.name.display();
        let (mut unit, origin) = match skeleton.unit {
            Ok((_, SplitUnitOrigin::File(..))) if skeleton.name_field.is_none() => {
                problems.add(format!(
                    "cannot update {name}: its skeleton has no room for a new name"
                ));
                return Ok(());
            }
            Ok(found) => found,
            Err(cause) => {
                problems.add(format!("cannot update {name}: {cause:#}"));
                return Ok(());
            }
        };
        let patched = &mut unit.patched;
        edits.store_addresses(skeleton.address_table, patched)?;
        if unit.version < 5 {
            std::mem::take(&mut patched.ranges).append_to(ranges, &mut patched.bytes)?;
            // The new location lists need entries in `.debug_addr`. Before version 5 a table has no
            // header and so no end, and the entries can go at the end of the whole section.
            edits.address_tables.must_stay |= !patched.locations.addresses.is_empty();
            let addresses = edits.section(".debug_addr")?;
            for &(slot, address) in &patched.locations.addresses {
                let distance = addresses.len().saturating_sub(skeleton.address_table.base);
                let index = distance.div_ceil(ADDRESS_SIZE);
                addresses.resize(
                    skeleton.address_table.base.min(addresses.len()) + index * ADDRESS_SIZE,
                    0,
                );
                push_address(addresses, address);
                slot.set_uleb128(&mut patched.locations.bytes, index as u64)?;
            }
        }
        match (origin, &mut self.package) {
            (SplitUnitOrigin::Package(old_id), Some(package)) => {
                package.add(old_id, skeleton.id, unit)
            }
            (SplitUnitOrigin::Package(_), None) => bail!("the package is gone"),
            (SplitUnitOrigin::File(file, section), _) => {
                let path = self.folder.add(&skeleton.name, &file, section, unit)?;
                let strings = edits.section(".debug_str")?;
                let offset = strings.len() as u64;
                strings.extend(path.as_os_str().as_bytes().iter().chain(&[0]));
                match skeleton.name_field {
                    Some(StringOffsetField::AddressTable(slot)) => {
                        edits.set(".debug_str_offsets", &[(slot, offset)])
                    }
                    Some(StringOffsetField::Unit(slot)) => slot.set(bytes, offset),
                    None => Ok(()),
                }
            }
        }
    }
}
