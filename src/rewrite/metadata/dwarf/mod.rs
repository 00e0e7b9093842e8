//! Updates DWARF to describe the new code, and the old code that can still run.
//!
//! A function that was one range of addresses may now be several, so its DIE (debugging information
//! entry) needs a range list in place of `DW_AT_low_pc` and `DW_AT_high_pc`. Its line rows and
//! location lists are cut up and reordered likewise. The obvious way is to parse all DIEs and write
//! them anew, but DIEs refer to each other by offset, from attributes, expressions, name indexes
//! and other files, and a large program has gigabytes of them.
//!
//! So the rule here is that **no DIE changes its size or its offset**. Attribute values are
//! overwritten in place, and where an attribute needs another meaning, its abbreviation is changed
//! to one that describes the same number of bytes. Every reference to a DIE stays right, and each
//! unit can be patched alone, in parallel. (In this folder a *unit* is DWARF's: a compilation unit
//! or a type unit.) Line programs and lists do change size. They are written anew into temporary
//! files, and the offsets that point to them are patched.
//!
//! This file runs the steps in order, and looks after the files that go beside the output:
//!
//! 1. `code_map` answers where a range of the input's code is now.
//! 2. `lines` rewrites the line programs.
//! 3. `units` updates the units and joins them into sections. For each one, `dies` finds the
//!    attributes of interest, and `patch` and `expressions` update them. `old_lists` reads the
//!    unit's range lists and location lists, and `new_lists` writes them. `abbreviations` and
//!    `address_tables` keep `.debug_abbrev` and `.debug_addr` in step, and `split` follows a
//!    skeleton unit to its `.dwo` file or package.
//! 4. `address_indexes` and `debug_frame` update the tables that do not depend on the DIEs.
//! 5. `separate` writes the debug file of a stripped input, and `labels` and `xz` name the copies
//!    of functions that we inlined.
//!
//! `bytes` and `sections` are shared tools. `subprograms` only reads DWARF, for the `patch`
//! command.
//!
//! Damaged debug information never fails a rewrite. What cannot be updated is dropped with a
//! warning (`problems`), and if that would lose the only copy, `originals` keeps the old file.
//! `docs/reference/debug-information.md` says what users see.

mod abbreviations;
mod address_indexes;
mod address_tables;
mod bytes;
mod code_map;
mod debug_frame;
mod dies;
mod expressions;
mod labels;
mod lines;
mod new_lists;
mod old_lists;
mod originals;
mod patch;
mod problems;
mod sections;
mod separate;
mod split;
mod subprograms;
mod units;
mod xz;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use relace_linker::InputFile;

pub(crate) use self::code_map::CodeMap;
pub(crate) use self::labels::{InlinedEntries, label};
use self::problems::DwarfProblems;
use self::sections::{DebugSections, SectionSpool};
use self::separate::SeparateDebugFile;
pub(crate) use self::separate::open as open_separate;
use self::split::{DwarfPackage, DwoFolder, PackageWriter, SplitUnitUpdater, SplitUnitWriter};
pub(crate) use self::subprograms::{ResultClass, Subprograms};
use self::units::{UnitUpdater, UnitWriter};
use crate::binary::{Elf, Input, read_any_sections};
use crate::rewrite::config::{Config, Staged};
use crate::rewrite::output::{FileLayout, SectionBody, UnloadedSection, unloaded};
use crate::rewrite::warning::Warning;
use crate::support::files::{OutputFile, with_extension};

/// Sections that are copied as they are, unless updating the units has changed some of their
/// fields.
const COPIED_SECTIONS: [&str; 9] = [
    ".debug_gdb_scripts",
    ".debug_str",
    ".debug_line_str",
    ".debug_str_offsets",
    ".debug_addr",
    ".debug_macinfo",
    ".debug_macro",
    ".debug_sup",
    ".gnu_debugaltlink",
];
/// Sections that refer to DIEs by offset. They stay valid unless a unit had to be emptied.
const NAME_INDEXES: [&str; 6] = [
    ".debug_names",
    ".debug_pubnames",
    ".debug_pubtypes",
    ".debug_gnu_pubnames",
    ".debug_gnu_pubtypes",
    ".gdb_index",
];
/// Sections that are updated without regard to the units, each with the function that does it.
const INDEPENDENT_TABLES: [(&str, TableUpdate); 3] = [
    (".debug_aranges", address_indexes::update_aranges),
    (".debug_frame", debug_frame::update),
    (".gdb_index", address_indexes::update_gdb_index),
];

type TableUpdate = fn(&[u8], &CodeMap) -> Result<Vec<u8>>;

/// The files besides the input that hold its debug information, and where their new versions go.
pub(crate) struct DebugInput {
    /// The debug file of a stripped input.
    separate: Option<InputFile>,
    /// The `.dwp` package of split units.
    package: Option<(PathBuf, InputFile)>,
    /// Where `.dwo` files are looked for if they are not where the compiler wrote them.
    input_folder: PathBuf,
    /// The output's absolute path.
    output: PathBuf,
    /// The output's folder, which also takes the temporary files.
    folder: PathBuf,
    /// The folder for the updated `.dwo` files.
    dwo_folder: PathBuf,
    /// Set if the output is written in one place and will be moved to another.
    staged: Option<Staged>,
    /// The input and the files beside it, if the output and its files will take their places.
    replaced: Vec<PathBuf>,
}

/// The new files that go beside the output. They appear under their names only on [`Self::commit`].
#[derive(Default)]
pub(crate) struct DebugOutput<'data> {
    pub(crate) warnings: Vec<Warning>,
    /// The new debug file, which cannot be written until the output is.
    separate: Option<SeparateDebugFile<'data>>,
    /// Files that are completely written.
    files: Vec<OutputFile>,
    dwo_files: Option<DwoFolder>,
    /// Files that are about to be replaced, and hold debug information that the new ones lack.
    only_copies: &'data [PathBuf],
}

/// The folder for the updated `.dwo` files: `OUTPUT.dwo`, or `OUTPUT.dwos` if a file has that name.
///
/// Compiling `app.c` leaves a file called `app.dwo`. It is in the way if it lies beside the output,
/// and also if it lies beside an input of the same name, whose folder may be mirrored to the
/// output's.
fn dwo_folder(input: &Path, output: &Path) -> PathBuf {
    let is_taken =
        input.file_name() == output.file_name() && input.with_added_extension("dwo").is_file();
    let is_taken = is_taken || with_extension(output, "dwo").is_file();
    with_extension(output, if is_taken { "dwos" } else { "dwo" })
}

impl DebugInput {
    /// Returns `None` unless the configuration asks for debug information to be updated. A debug
    /// file of another build is refused here, before any work is done, and so is an output whose
    /// files would replace those of an input that stays.
    pub(crate) fn open(
        input_path: &Path,
        input: &Elf,
        output: &OutputFile,
        config: &Config,
    ) -> Result<Option<Self>> {
        let Some(named) = config.debug else {
            return Ok(None);
        };
        let separate = named.separate.map(|path| separate::open(path, input));
        let beside = Some(input_path.with_added_extension("dwp")).filter(|path| path.is_file());
        let package = named.package.map(Path::to_owned).or(beside);
        let output = std::path::absolute(output.destination())?;
        let final_path = config.staged.as_ref().map_or(&output, |it| &it.final_path);
        let is_in_place = OutputFile::would_replace(final_path, input_path);
        let mut replaced = Vec::from_iter(is_in_place.then(|| input_path.to_owned()));
        // An input that stays still needs its files.
        for (old, extension) in [(named.separate, "debug"), (package.as_deref(), "dwp")] {
            let new = with_extension(final_path, extension);
            let lost = old.filter(|old| OutputFile::would_replace(&new, old));
            ensure!(
                lost.is_none() || is_in_place,
                "{} belongs to the input, and its updated copy would replace it; choose another output",
                new.display()
            );
            replaced.extend(lost.map(Path::to_owned));
        }
        let package = package.map(|path| InputFile::open(&path).map(|file| (path, file)));
        Ok(Some(Self {
            separate: separate.transpose()?,
            package: package.transpose()?,
            input_folder: input_path.with_file_name(""),
            folder: output.with_file_name(""),
            dwo_folder: dwo_folder(input_path, &output),
            staged: config.staged.clone(),
            replaced,
            output,
        }))
    }

    /// The separate debug file of a stripped input.
    pub(crate) fn separate_file(&self) -> Option<&[u8]> {
        self.separate.as_deref()
    }

    /// Gives `layout` the output's debug sections. Damaged DWARF gives a warning, not an error.
    ///
    /// `make_code_map` is called only if there is DWARF to update, as building the map takes time.
    pub(crate) fn update<'data, 'a>(
        &'data self,
        input: &Input<'data>,
        inlined: &InlinedEntries,
        make_code_map: impl FnOnce() -> CodeMap<'a>,
        layout: &mut FileLayout<'data>,
    ) -> Result<DebugOutput<'data>> {
        let mut output = match self.separate.is_some() || input.file.has_debug_sections() {
            true => self.update_dwarf(input, inlined, &make_code_map(), layout)?,
            false => DebugOutput::default(),
        };
        if !output.warnings.is_empty() || layout.drops_debug_information(&input.file) {
            output.only_copies = &self.replaced;
        }
        if let Some(symbols) = inlined.embedded(input, layout.output_sections(), &self.output)? {
            let name = labels::EMBEDDED_SYMBOLS.as_bytes();
            layout.supply(
                unloaded(name, object::elf::SHT_PROGBITS, 1),
                vec![symbols.into()],
            );
        }
        Ok(output)
    }

    /// Updates the DWARF of the separate debug file if there is one, and otherwise that of the
    /// input.
    fn update_dwarf<'data>(
        &'data self,
        input: &Input<'data>,
        inlined: &InlinedEntries,
        code_map: &CodeMap,
        layout: &mut FileLayout<'data>,
    ) -> Result<DebugOutput<'data>> {
        let headers = match &self.separate {
            Some(file) => read_any_sections(file)?,
            None => input.file.sections.clone(),
        };
        let old_sections = DebugSections::new(&headers, &self.folder);
        let (mut sections, mut output) = match self.update_sections(&old_sections, code_map) {
            Ok(updated) => updated,
            Err(error) if error.is::<std::io::Error>() => {
                let output = self.output.display();
                return Err(
                    error.context(format!("cannot write the debug information of {output}"))
                );
            }
            Err(error) => {
                return Ok(DebugOutput {
                    warnings: vec![Warning::DebugInformation(format!(
                        "cannot update the debug information: {error:#}"
                    ))],
                    ..DebugOutput::default()
                });
            }
        };
        if let Some(folder) = &output.dwo_files {
            folder.check()?;
        }
        if let Some(old) = &self.separate {
            let path = with_extension(&self.output, "debug");
            let file = OutputFile::succeeding(&path, old.path())?;
            let name = self.staged.as_ref().and_then(|it| it.debug_link.as_deref());
            let name = name.or(path.file_name()).unwrap_or_default();
            let symbols = separate::symbol_tables(
                &headers,
                input,
                code_map,
                inlined,
                layout.output_sections(),
            );
            sections.splice(..0, symbols.into_iter().flatten());
            let file = SeparateDebugFile::new(file, name, sections, layout);
            output.warnings.extend(file.dropped(&headers));
            output.separate = Some(file);
        } else {
            sections
                .into_iter()
                .for_each(|section| layout.supply_body(section));
        }
        Ok(output)
    }

    /// Returns the new debug sections, and the new package or `.dwo` files if there are split
    /// units.
    fn update_sections<'data>(
        &'data self,
        old_sections: &DebugSections<'data>,
        code_map: &CodeMap,
    ) -> Result<(Vec<UnloadedSection<'data>>, DebugOutput<'data>)> {
        // Decompress the large sections in parallel. Any error comes up again when they are used.
        let large = [
            ".debug_info",
            ".debug_line",
            ".debug_loc",
            ".debug_loclists",
        ];
        large
            .par_iter()
            .for_each(|name| drop(old_sections.get(name)));
        let package = self.package.as_ref().map(|(path, file)| {
            DwarfPackage::read(file, &self.folder)
                .with_context(|| format!("cannot use {}", path.display()))
        });
        let mut problems = DwarfProblems::default();
        let package =
            package.and_then(|it| it.map_err(|cause| problems.add(format!("{cause:#}"))).ok());
        let mut split = SplitUnitWriter {
            folder: DwoFolder::new(self.dwo_folder.clone(), self.staged.as_ref()),
            package: package.as_ref().map(PackageWriter::new).transpose()?,
        };
        let mut programs = SectionSpool::new(&self.folder)?;
        let lines = lines::update(
            old_sections.get(".debug_line")?,
            code_map,
            &mut programs,
            &mut problems,
        );
        let updater = UnitUpdater {
            old_sections,
            code_map,
            lines: &lines.context("in .debug_line")?,
            split: &SplitUnitUpdater {
                old_sections,
                code_map,
                package: package.as_ref(),
                input_folder: &self.input_folder,
                fingerprint: Default::default(),
            },
        };
        let mut units = UnitWriter::new(old_sections)?;
        units.write(updater, &mut split, &mut problems)?;

        let is_stale = |name: &str| units.has_emptied_units && NAME_INDEXES.contains(&name);
        let mut carried: Vec<&str> = COPIED_SECTIONS.into_iter().chain(NAME_INDEXES).collect();
        carried
            .retain(|name| !is_stale(name) && !INDEPENDENT_TABLES.iter().any(|it| it.0 == *name));
        let mut bodies = vec![(".debug_line", programs.finish()?)];
        for (name, update) in INDEPENDENT_TABLES {
            if old_sections.find(name).is_some() && !is_stale(name) {
                match update(old_sections.get(name)?, code_map) {
                    Ok(bytes) => bodies.push((name, SectionBody::Bytes(bytes.into()))),
                    Err(cause) => problems.add(format!("cannot update {name}: {cause:#}")),
                }
            }
        }
        bodies.extend(units.finish()?);
        bodies.retain(|(name, body)| body.size() > 0 || old_sections.find(name).is_some());
        carried.retain(|name| !bodies.iter().any(|it| it.0 == *name));
        let replaced = bodies
            .into_par_iter()
            .with_max_len(1)
            .map(|(name, body)| old_sections.replace(name, body));
        let mut sections = replaced.collect::<Result<Vec<_>>>()?;
        sections.extend(
            carried
                .iter()
                .filter_map(|name| Some(old_sections.find(name)?.unchanged())),
        );

        // What readelf makes of a unit depends on which sections it has met before.
        sections.sort_by_key(|new| {
            let mut old = old_sections.list.iter();
            old.position(|it| it.header.name == new.header.name)
                .unwrap_or(usize::MAX)
        });

        let mut files = Vec::new();
        let package_path = with_extension(&self.output, "dwp");
        if let Some((package, (old, _))) = split.package.zip(self.package.as_ref()) {
            let file = OutputFile::succeeding(&package_path, old)?;
            package.write(&file)?;
            files.push(file);
        } else if split.folder.has_files() && package_path.exists() {
            let path = package_path.display();
            problems.add(format!(
                "delete the old {path}, or debuggers will ignore the new split files"
            ));
        }
        let output = DebugOutput {
            warnings: problems.into_warnings(),
            separate: None,
            files,
            dwo_files: Some(split.folder),
            only_copies: &[],
        };
        Ok((sections, output))
    }
}

impl DebugOutput<'_> {
    /// Does what must wait until `output` is written, but must be done before it is put in place.
    /// The separate debug file needs the output's build id, and the output needs that file's
    /// checksum. Also copies any originals that must be kept, and returns a warning for each.
    pub(crate) fn complete(&mut self, output: &OutputFile) -> Result<Vec<Warning>> {
        if let Some(separate) = self.separate.take() {
            self.files.push(separate.write(output)?);
        }
        let keep = |original: &PathBuf| {
            let copy = originals::keep(original)?;
            Ok(Warning::OriginalKept {
                original: original.clone(),
                copy,
            })
        };
        self.only_copies.iter().map(keep).collect()
    }

    /// Puts the files in place. They get no permission that their originals lack, or that is
    /// missing from `mode`, the output's.
    pub(crate) fn commit(self, mode: u32) -> Result<()> {
        (self.files.into_iter()).try_for_each(|file| file.commit(mode & 0o666))?;
        (self.dwo_files).map_or(Ok(()), |folder| folder.commit(mode & 0o666))
    }
}
