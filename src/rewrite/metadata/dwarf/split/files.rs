//! Writes the updated `.dwo` files, into a folder beside the output.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use relace_linker::InputFile;
use tempfile::{Builder, TempDir};

use super::{ABBREVIATIONS, RANGES, SplitUnit, locations_name};
use crate::binary::read_any_sections;
use crate::rewrite::config::Staged;
use crate::rewrite::metadata::dwarf::sections::DebugSections;
use crate::rewrite::output::{SectionBody, write_debug_elf};
use crate::support::files::{OutputFile, shortened};

/// The `.dwo` sections of a file, and a package's `.debug_cu_index` and `.debug_tu_index`. Under
/// `-gsplit-dwarf=single` the file is a whole object file, whose other sections are of no use.
/// `folder` takes any temporary files.
pub(super) fn read<'a>(bytes: &'a [u8], folder: &'a Path) -> Result<DebugSections<'a>> {
    let mut sections = read_any_sections(bytes)?;
    sections.retain(|it| it.name.ends_with(b".dwo") || it.name.ends_with(b"u_index"));
    Ok(DebugSections::new(&sections, folder))
}

/// The folder of new `.dwo` files. They wait in a temporary folder until [`Self::commit`].
pub(crate) struct DwoFolder {
    /// Where the folder is created.
    path: PathBuf,
    /// Where it will be once a staged output has been moved. Skeleton units refer to this path.
    final_path: PathBuf,
    /// The temporary folder, which is made for the first file.
    draft: Option<TempDir>,
    names: Vec<OsString>,
}

impl DwoFolder {
    /// `path` must be absolute, as skeleton units will hold it.
    pub(crate) fn new(path: PathBuf, staged: Option<&Staged>) -> Self {
        let beside = staged.map_or(&path, |it| &it.final_path);
        Self {
            final_path: beside.with_file_name(path.file_name().unwrap_or_default()),
            path,
            draft: None,
            names: Vec::new(),
        }
    }

    /// Writes a copy of the `.dwo` file `file` that holds the updated `unit`, and returns the path
    /// that the copy will have. `name` is the skeleton's name for the file, and `section` is the
    /// index of the unit's section among those that [`read`] returns.
    pub(super) fn add(
        &mut self,
        name: &Path,
        file: &InputFile,
        section: usize,
        unit: SplitUnit,
    ) -> Result<PathBuf> {
        let draft = match self.draft.take() {
            Some(draft) => draft,
            None => (Builder::new().prefix(".relace")).tempdir_in(self.path.with_file_name(""))?,
        };
        let draft = self.draft.insert(draft).path();
        let old_sections = read(file, draft)?;
        let mut info = old_sections.bytes_of(&old_sections.list[section])?.to_vec();
        info[unit.offset..][..unit.patched.bytes.len()].copy_from_slice(&unit.patched.bytes);
        let mut sections = vec![
            old_sections
                .replace_section(&old_sections.list[section], SectionBody::Bytes(info.into()))?,
        ];
        let replaced = [
            (ABBREVIATIONS, unit.abbreviations),
            (RANGES, unit.patched.ranges.bytes),
            (locations_name(unit.version), unit.patched.locations.bytes),
        ];
        let others = (old_sections.list.iter().enumerate()).filter(|(index, it)| {
            *index != section && !replaced.iter().any(|new| it.is_named(new.0))
        });
        sections.extend(others.map(|(_, it)| it.unchanged()));
        for (name, bytes) in replaced.into_iter().filter(|it| !it.1.is_empty()) {
            sections.push(old_sections.replace(name, SectionBody::Bytes(bytes.into()))?);
        }

        // Source files in different folders may share a name, so each copy gets a number.
        let mut new_name = OsString::from(format!("{}-", self.names.len()));
        new_name.push(name.with_extension("dwo").file_name().unwrap_or_default());
        let new_name = shortened(new_name.as_ref(), 0).into_os_string();
        let output = OutputFile::succeeding(&draft.join(&new_name), file.path())?;
        write_debug_elf(&output, file, &[], Vec::new(), sections)?;
        output.commit(0o666)?;
        let path = self.final_path.join(&new_name);
        self.names.push(new_name);
        Ok(path)
    }

    pub(crate) fn has_files(&self) -> bool {
        !self.names.is_empty()
    }

    /// Fails if the folder is needed and a file has its name, so that this is known before the
    /// output is put in place.
    pub(crate) fn check(&self) -> Result<()> {
        let is_taken = self.draft.is_some() && self.path.exists() && !self.path.is_dir();
        anyhow::ensure!(
            !is_taken,
            "cannot write into {}: it is not a folder",
            self.path.display()
        );
        Ok(())
    }

    /// Moves the files into the folder, with no permissions beyond `mode`.
    pub(crate) fn commit(self, mode: u32) -> Result<()> {
        let Some(draft) = self.draft else {
            return Ok(());
        };
        let place = || -> std::io::Result<()> {
            fs::create_dir_all(&self.path)?;
            for name in &self.names {
                let file = draft.path().join(name);
                let mode = mode & file.metadata()?.permissions().mode();
                fs::set_permissions(&file, PermissionsExt::from_mode(mode))?;
                fs::rename(file, self.path.join(name))?;
            }
            Ok(())
        };
        place().with_context(|| format!("cannot write into {}", self.path.display()))
    }
}
