//! Lets a copy of the binary stand in for the original while a command runs.
//!
//! Programs find, write and rename files by paths such as `$ORIGIN/../lib`, and act on their own
//! name. With the right to mount, the copy takes the original's very path, for the command alone.
//! Without it, the copy lies in a [`Mirror`] of the folders round the original.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use object::elf::{DT_SONAME, DT_STRTAB};

use super::mirror::Mirror;
use super::scratch::Scratch;
use super::system;
use crate::OutputFile;
use crate::input::Elf;

pub(super) struct Stage {
    /// Past all symbolic links.
    pub(super) original: PathBuf,
    mirror: Option<Mirror>,
    /// The file that stands in.
    copy: PathBuf,
    /// The path by which the command reaches it. It ends in the name that the binary was given by.
    pub(super) path: PathBuf,
    pub(super) is_library: bool,
}

impl Stage {
    pub(super) fn new(binary: &Path, file: &Elf, scratch: &Scratch) -> Result<Self> {
        let original = binary.canonicalize();
        let original = original.with_context(|| format!("cannot find {}", binary.display()))?;
        let name = binary.file_name().unwrap_or_default();
        let soname = soname(file);
        let names: Vec<&OsStr> = [name].into_iter().chain(soname).collect();
        let leads_to_original = |name: &&OsStr| {
            (original.with_file_name(name).canonicalize()).is_ok_and(|it| it == original)
        };
        // Only a mirror can add a name that the original's folder lacks.
        let can_mount = names.iter().all(leads_to_original)
            && system::with_file_at(&original, &original, || ()).is_ok();
        let mirror = (!can_mount)
            .then(|| Mirror::new(&original, &names, scratch))
            .transpose()
            .context("cannot make a temporary folder")?;
        let (copy, path) = match &mirror {
            Some(mirror) => (mirror.copy(), mirror.copy().with_file_name(name)),
            None => (scratch.private("stand-in"), original.with_file_name(name)),
        };
        Ok(Self {
            is_library: soname.is_some() || !file.is_program(),
            original,
            mirror,
            copy,
            path,
        })
    }

    /// Runs `work`, whose child processes find a copy of `file` at [`Self::path`].
    pub(super) fn with<T: Send>(
        &self,
        file: &Path,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        match &self.mirror {
            Some(mirror) => mirror.with(|| self.install(file), work),
            None => {
                self.install(file)?;
                system::with_file_at(&self.copy, &self.original, work)
                    .context("cannot put the copy in the place of the binary")?
            }
        }
    }

    /// What the command changed beside the copy, and could not be done beside the original.
    pub(super) fn warnings(&self) -> Vec<String> {
        self.mirror.as_ref().map_or(Vec::new(), Mirror::warnings)
    }

    /// Every stand-in has the same rights, and the original's time, lest `make` build it anew.
    fn install(&self, file: &Path) -> Result<()> {
        let mut copy = OutputFile::succeeding(&self.copy, &self.original)?;
        copy.drop_privileges();
        let fill = || {
            io::copy(&mut File::open(file)?, &mut copy.file())?;
            (copy.file()).set_modified(self.original.metadata()?.modified()?)
        };
        (fill().and_then(|()| copy.persist()))
            .with_context(|| format!("cannot write {}", self.copy.display()))
    }
}

/// The name by which programs ask for a library, if the loader would search for it.
fn soname<'a>(file: &Elf<'a>) -> Option<&'a OsStr> {
    let value = |wanted| Some(file.dynamic_entry(wanted)?.1);
    let bytes = file.bytes_from(value(DT_STRTAB)?.checked_add(value(DT_SONAME)?)?);
    let name = OsStr::from_bytes(&bytes[..memchr::memchr(0, bytes)?]);
    Path::new(name).file_name().filter(|&last| last == name)
}
