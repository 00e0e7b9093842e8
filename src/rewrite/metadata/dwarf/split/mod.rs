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

pub(super) use self::files::Folder;
pub(super) use self::package::{Package, PackageWriter};
use super::address_tables::Table;
use super::bytes::{Slot, WORD, push_word, reader_at, records};
use super::code_map::CodeMap;
use super::entries::{Field, LastTable, Unit};
use super::old_lists::{ListSection, OldLists};
use super::patch::{Patched, patch};
use super::sections::{Sources, Spool};
use super::units::Edits;
use super::{Problems, abbreviations};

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
struct Parts<'a> {
    info: &'a [u8],
    abbreviations: &'a [u8],
    ranges: &'a [u8],
    locations: &'a [u8],
}

/// An updated split unit.
struct SplitUnit {
    patched: Patched,
    version: u16,
    /// Where the unit starts in its contribution to `.debug_info.dwo`.
    offset: usize,
    abbreviations: Vec<u8>,
}

/// Where a split unit was found.
enum Origin {
    /// In the package, under this old DWO id.
    Package(u64),
    /// In this `.dwo` file, in the section with this index among those that [`files::read`]
    /// returns.
    File(Box<InputFile>, usize),
}

/// The field that holds the offset of a string in `.debug_str`.
#[derive(Clone, Copy)]
enum StringPlace {
    /// It is in the unit (`DW_FORM_strp`).
    Unit(Slot),
    /// It is in `.debug_str_offsets` (`DW_FORM_strx`).
    Table(Slot),
}

/// What is left to do for a skeleton unit once the parallel work is done.
pub(super) struct Skeleton {
    /// The name of its `.dwo` file.
    name: PathBuf,
    /// The field that refers to that name. It is `None` if the name's form does not allow another.
    name_place: Option<StringPlace>,
    /// The new DWO id.
    id: u64,
    address_table: Table,
    /// The updated split unit, or why there is none.
    unit: Result<(SplitUnit, Origin)>,
}

/// Finds and updates split units. The threads that update units share it.
pub(super) struct SplitReader<'a> {
    pub(super) sources: &'a Sources<'a>,
    pub(super) code_map: &'a CodeMap<'a>,
    pub(super) package: Option<&'a Package<'a>>,
    /// The folder of the input, where `.dwo` files may have been moved along with it.
    pub(super) home: &'a Path,
    /// The code map's fingerprint, from which new ids are made. It is computed only if a skeleton
    /// turns up.
    pub(super) fingerprint: OnceLock<u64>,
}

/// What a split unit takes from its skeleton.
#[derive(Clone, Copy)]
struct Inheritance<'a> {
    id: u64,
    lists: OldLists<'a>,
    /// Before version 5, the split unit's range lists are in the main file's `.debug_ranges`, and
    /// their offsets count from here (`DW_AT_GNU_ranges_base`).
    ranges_base: usize,
    has_zero_base: bool,
}

impl SplitReader<'_> {
    /// If `unit` is a skeleton, finds and updates its split unit, and writes the new id to `bytes`,
    /// the skeleton's new copy.
    pub(super) fn update(
        &self,
        unit: &Unit,
        bytes: &mut [u8],
        lists: OldLists,
        has_zero_base: bool,
    ) -> Result<Option<Skeleton>> {
        let name = unit
            .root
            .either(gimli::DW_AT_dwo_name, gimli::DW_AT_GNU_dwo_name);
        // A skeleton without addresses stands for a module that holds only types, which stays as it
        // is.
        let addresses = unit
            .root
            .either(gimli::DW_AT_addr_base, gimli::DW_AT_GNU_addr_base);
        let (Some(name), Some(id_slot), Some(_)) = (name, unit.id_slot(), addresses) else {
            return Ok(None);
        };
        let mut inherited = Inheritance {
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
        let (name, name_place) = self.path(unit, name)?;
        let folder = unit
            .root
            .get(gimli::DW_AT_comp_dir)
            .map(|it| self.path(unit, it));
        let folder = folder.transpose()?.unwrap_or_default().0;
        Ok(Some(Skeleton {
            unit: self.find(&folder, &name, inherited),
            name,
            name_place,
            id: self.new_id(inherited.id),
            address_table: Table {
                base: lists.addresses.1,
                format: lists.encoding.format,
            },
        }))
    }

    fn new_id(&self, old: u64) -> u64 {
        old ^ self.fingerprint.get_or_init(|| self.code_map.fingerprint())
    }

    /// Reads a string attribute as a path. Also returns the field that could point it to another
    /// string in `.debug_str`, if there is one.
    fn path(&self, unit: &Unit, field: &Field) -> Result<(PathBuf, Option<StringPlace>)> {
        let (section, offset, place) = match field.value() {
            AttributeValue::String(name) => return Ok((OsStr::from_bytes(&name).into(), None)),
            AttributeValue::DebugLineStrRef(offset) => (".debug_line_str", offset.0, None),
            AttributeValue::DebugStrRef(offset) => {
                (".debug_str", offset.0, Some(StringPlace::Unit(field.slot)))
            }
            AttributeValue::DebugStrOffsetsIndex(index) => {
                let base = unit.root.get(gimli::DW_AT_str_offsets_base);
                let base = base.map_or(Ok(0), Field::offset)?;
                let size = usize::from(unit.encoding().format.word_size());
                let slot = Slot::new(base.saturating_add(index.0.saturating_mul(size)), size);
                let offset = slot.get(self.sources.get(".debug_str_offsets")?)?;
                (
                    ".debug_str",
                    offset as usize,
                    Some(StringPlace::Table(slot)),
                )
            }
            _ => bail!("{} has an unknown form", field.attribute.name()),
        };
        let name = reader_at(self.sources.get(section)?, offset)?.read_null_terminated_slice()?;
        Ok((OsStr::from_bytes(&name).into(), place))
    }

    /// Finds and updates the split unit: in the package, or else in the file `name`, which is
    /// looked for in the compiler's `folder` and then relative to the input.
    fn find(
        &self,
        folder: &Path,
        name: &Path,
        inherited: Inheritance,
    ) -> Result<(SplitUnit, Origin)> {
        if let Some(package) = self.package
            && let Some(parts) = package.parts(inherited.id)?
        {
            let unit = self
                .patch(&parts, inherited)?
                .context("the package's index is wrong")?;
            return Ok((unit, Origin::Package(inherited.id)));
        }
        let beside = self.home.join(name.file_name().unwrap_or_default());
        let paths = [
            folder.join(name),
            self.home.join(folder).join(name),
            self.home.join(name),
            beside,
        ];
        let mut cause = "it was not found";
        for path in paths.iter().filter(|path| path.is_file()) {
            let file = InputFile::open(path)?;
            let sources = files::read(&file, self.sources.folder)?;
            // GCC gives each type unit a section of its own, under the same name.
            for (index, source) in sources
                .list
                .iter()
                .enumerate()
                .filter(|it| it.1.is_named(INFO))
            {
                let parts = Parts {
                    info: sources.bytes_of(source)?,
                    abbreviations: sources.get(ABBREVIATIONS)?,
                    ranges: sources.get(RANGES)?,
                    locations: sources.get(locations_name(inherited.lists.encoding.version))?,
                };
                if let Some(unit) = self.patch(&parts, inherited)? {
                    return Ok((unit, Origin::File(file.into(), index)));
                }
            }
            cause = "it is of another build";
        }
        bail!(cause)
    }

    /// Updates the unit in `parts` that has the skeleton's id. Returns `None` if there is no such
    /// unit.
    fn patch(&self, parts: &Parts, inherited: Inheritance) -> Result<Option<SplitUnit>> {
        let mut last = LastTable::default();
        for record in records(parts.info)? {
            let unit = Unit::read(&record, false, parts.abbreviations, &mut last)?;
            let id_slot = unit
                .id_slot()
                .filter(|it| it.get(unit.bytes).ok() == Some(inherited.id));
            let Some(id_slot) = id_slot else { continue };
            let encoding = unit.encoding();
            let has_tables = matches!(unit.header.type_(), UnitType::SplitCompilation(_));
            ensure!(
                has_tables == (inherited.lists.encoding.version >= 5),
                "its version differs from its skeleton's"
            );
            // A split unit has no attribute for its tables of list offsets. They follow the header
            // at the start of its contribution.
            let section = |bytes| ListSection {
                bytes,
                table: has_tables.then_some(usize::from(encoding.format.initial_length_size()) + 8),
            };
            let in_main_file = inherited.lists.ranges.bytes.get(inherited.ranges_base..);
            let old = OldLists {
                encoding,
                is_split: true,
                ranges: section(if has_tables {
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
pub(super) struct SplitWriter<'a> {
    pub(super) folder: Folder,
    pub(super) package: Option<PackageWriter<'a>>,
}

impl SplitWriter<'_> {
    /// Stores the split unit of `skeleton`, and points the skeleton's `bytes` at any new `.dwo`
    /// file. `ranges` is the main file's section of range lists, which a split unit uses before
    /// version 5.
    pub(super) fn join(
        &mut self,
        skeleton: Skeleton,
        bytes: &mut [u8],
        ranges: &mut Spool,
        edits: &mut Edits,
        problems: &mut Problems,
    ) -> Result<()> {
        let name = skeleton.name.display();
        let (mut unit, origin) = match skeleton.unit {
            Ok((_, Origin::File(..))) if skeleton.name_place.is_none() => {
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
            std::mem::take(&mut patched.ranges).join(ranges, &mut patched.bytes)?;
            // The new location lists need entries in `.debug_addr`. Before version 5 a table has no
            // header and so no end, and the entries can go at the end of the whole section.
            edits.address_tables.must_stay |= !patched.locations.addresses.is_empty();
            let addresses = edits.section(".debug_addr")?;
            for &(slot, address) in &patched.locations.addresses {
                let distance = addresses.len().saturating_sub(skeleton.address_table.base);
                let index = distance.div_ceil(WORD);
                addresses.resize(
                    skeleton.address_table.base.min(addresses.len()) + index * WORD,
                    0,
                );
                push_word(addresses, address);
                slot.set_variable(&mut patched.locations.bytes, index as u64)?;
            }
        }
        match (origin, &mut self.package) {
            (Origin::Package(old_id), Some(package)) => package.add(old_id, skeleton.id, unit),
            (Origin::Package(_), None) => bail!("the package is gone"),
            (Origin::File(file, section), _) => {
                let path = self.folder.add(&skeleton.name, &file, section, unit)?;
                let strings = edits.section(".debug_str")?;
                let offset = strings.len() as u64;
                strings.extend(path.as_os_str().as_bytes().iter().chain(&[0]));
                match skeleton.name_place {
                    Some(StringPlace::Table(slot)) => {
                        edits.set(".debug_str_offsets", &[(slot, offset)])
                    }
                    Some(StringPlace::Unit(slot)) => slot.set(bytes, offset),
                    None => Ok(()),
                }
            }
        }
    }
}
