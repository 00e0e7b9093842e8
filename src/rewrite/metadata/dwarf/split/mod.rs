//! Split DWARF: a skeleton in the main file names a unit in a `.dwo` file, or in a package.
//!
//! Both get a new id, so that no reader pairs the output with the input's split units.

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

/// A split unit's share of each section that it is updated from.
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
    /// Where it starts in its part of `.debug_info.dwo`.
    offset: usize,
    abbreviations: Vec<u8>,
}

enum Origin {
    /// With the old id.
    Package(u64),
    /// With the unit's place among the file's sections.
    File(Box<InputFile>, usize),
}

/// Where the offset of a string in `.debug_str` is stored.
#[derive(Clone, Copy)]
enum StringPlace {
    Unit(Slot),
    Table(Slot),
}

/// What a worker found out about a skeleton.
pub(super) struct Skeleton {
    name: PathBuf,
    name_place: Option<StringPlace>,
    id: u64,
    address_table: Table,
    unit: Result<(SplitUnit, Origin)>,
}

pub(super) struct SplitReader<'a> {
    pub(super) sources: &'a Sources<'a>,
    pub(super) code_map: &'a CodeMap<'a>,
    pub(super) package: Option<&'a Package<'a>>,
    /// The folder of the input, where `.dwo` files may have been moved along with it.
    pub(super) home: &'a Path,
    pub(super) fingerprint: OnceLock<u64>,
}

/// What a split unit takes from its skeleton.
#[derive(Clone, Copy)]
struct Inheritance<'a> {
    id: u64,
    lists: OldLists<'a>,
    /// Before version 5, its ranges are in the main file, from this offset on.
    ranges_base: usize,
    has_zero_base: bool,
}

impl SplitReader<'_> {
    /// If `unit` is a skeleton, updates its split unit, and what names that in `bytes`.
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
        // Without addresses it stands for a module of types, which stays as it is.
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

    /// `None` if `parts` lack the unit.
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

pub(super) struct SplitWriter<'a> {
    pub(super) folder: Folder,
    pub(super) package: Option<PackageWriter<'a>>,
}

impl SplitWriter<'_> {
    /// `bytes` are the skeleton's, and `ranges` is the main file's section for its version.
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
            // That version's table has no header, so a unit's indexes can reach to its end.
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
