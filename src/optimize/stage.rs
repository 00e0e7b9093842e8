//! A temporary folder in which a copy of a binary feels at home.
//!
//! Programs find libraries and data by paths such as `$ORIGIN/../lib`. So the copy lies at the
//! original's path below a new root, and every folder on the way links to the original's neighbours.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use object::elf::{DT_SONAME, DT_STRTAB};
use relace_linker::InputFile;
use tempfile::TempDir;

use crate::input::Elf;

/// Dropping it removes the links, and nothing that they lead to.
pub(super) struct Stage {
    temporary: TempDir,
    original: PathBuf,
    /// Where the copy belongs.
    pub(super) copy: PathBuf,
    /// The copy under the name that the binary was given by, which programs may act on.
    pub(super) named_copy: PathBuf,
    pub(super) is_library: bool,
}

impl Stage {
    pub(super) fn new(binary: &Path) -> Result<Self> {
        let bytes = InputFile::open(binary)?;
        let file =
            Elf::parse(&bytes).with_context(|| format!("cannot use {}", binary.display()))?;
        let folder = std::env::temp_dir();
        Self::build(binary, &file, &folder)
            .with_context(|| format!("cannot make a temporary folder in {}", folder.display()))
    }

    fn build(binary: &Path, file: &Elf, folder: &Path) -> io::Result<Self> {
        let original = binary.canonicalize()?;
        let temporary = tempfile::Builder::new()
            .prefix("relace-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(folder.canonicalize()?)?;
        let mirrored = |path: &Path| {
            let below_root = path.components().skip(1);
            temporary
                .path()
                .join("root")
                .join(PathBuf::from_iter(below_root))
        };
        let copy = mirrored(&original);
        fs::create_dir_all(copy.with_file_name(""))?;

        let soname = soname(file);
        let mut aliases: Vec<OsString> = binary
            .file_name()
            .into_iter()
            .chain(soname)
            .map(Into::into)
            .collect();
        aliases.retain(|name| Some(name.as_os_str()) != original.file_name());
        aliases.dedup();
        for alias in aliases {
            symlink(&copy, copy.with_file_name(alias))?;
        }
        for folder in original.ancestors().skip(1) {
            // A folder may be open to pass through, but not to list.
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let (path, link) = (entry.path(), mirrored(&entry.path()));
                if link == copy || link.symlink_metadata().is_ok() {
                    continue;
                }
                let is_alias =
                    path.is_symlink() && path.canonicalize().is_ok_and(|it| it == original);
                symlink(if is_alias { &copy } else { &path }, link)?;
            }
        }

        Ok(Self {
            named_copy: copy.with_file_name(binary.file_name().unwrap_or_default()),
            is_library: soname.is_some() || !file.is_program(),
            temporary,
            original,
            copy,
        })
    }

    /// A path for a file of our own.
    pub(super) fn scratch(&self, name: &str) -> PathBuf {
        self.temporary.path().join(name)
    }

    /// Lets the original stand in for the copy.
    pub(super) fn link_original(&self) -> Result<()> {
        symlink(&self.original, &self.copy)
            .with_context(|| format!("cannot make {}", self.copy.display()))
    }
}

/// The name by which programs ask for a library, if the loader would search for it.
fn soname<'a>(file: &Elf<'a>) -> Option<&'a OsStr> {
    let value = |wanted| Some(file.dynamic_entry(wanted)?.1);
    let bytes = file.bytes_from(value(DT_STRTAB)?.checked_add(value(DT_SONAME)?)?);
    let name = OsStr::from_bytes(&bytes[..memchr::memchr(0, bytes)?]);
    Path::new(name).file_name().filter(|&last| last == name)
}
