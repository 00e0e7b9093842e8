//! The folders of the output tree. They are private while they are filled, and get the rights of
//! the input's at the end.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};

use super::destination::{Destination, Occupant};
use super::fingerprint::Fingerprint;
use super::mirror;
use super::report::BatchFile;
use super::tree::Tree;
use crate::support::files::{Access, Recipient};

pub(super) struct Folders<'a> {
    input: &'a Path,
    destination: &'a Destination,
    all: Vec<Folder<'a>>,
}

struct Folder<'a> {
    name: &'a Path,
    original: &'a Metadata,
    /// It holds files that no batch made, as `/opt` would, and has rights that no batch gave it.
    /// It keeps those.
    is_shared: bool,
}

impl<'a> Folders<'a> {
    /// Changes nothing yet, and fails if the folders cannot be made without harm.
    pub(super) fn plan(tree: &'a Tree, input: &'a Path, output: &'a Destination) -> Result<Self> {
        let mut all = Vec::new();
        for (name, original) in &tree.folders {
            let (source, path) = (input.join(name), output.top.join(name));
            let found = path.symlink_metadata().ok();
            let is_foreign = matches!(output.occupant(name), Occupant::Foreign | Occupant::Changed);
            ensure!(
                !is_foreign || found.as_ref().is_none_or(Metadata::is_dir),
                "{} stands where a folder belongs, and no batch made it; remove it first",
                path.display()
            );
            let is_others = |file: fs::DirEntry| {
                let file = file.file_name();
                source.join(&file).symlink_metadata().is_err()
                    && !mirror::is_draft(&file)
                    && output.journal.claims(&name.join(file)).is_empty()
            };
            let mut files = fs::read_dir(&path).into_iter().flatten().flatten();
            let is_shared = is_foreign && files.any(is_others);
            if let Some(found) = found.filter(|_| is_shared) {
                let private = Access::read(&source, original)?;
                ensure!(
                    !Access::read(&path, &found)?.may_admit_more_than(&private),
                    "{} holds other files and is open to more users than {}; give both the same \
                     permissions, or choose another output",
                    path.display(),
                    source.display()
                );
            }
            all.push(Folder {
                name,
                original,
                is_shared,
            });
        }
        Ok(Self {
            input,
            destination: output,
            all,
        })
    }

    /// Makes them all ready to be filled.
    pub(super) fn open(&self) -> Result<()> {
        self.all.iter().try_for_each(|folder| {
            let path = self.destination.top.join(folder.name);
            (self.open_one(folder, &path))
                .with_context(|| format!("cannot make the folder {}", path.display()))
        })
    }

    fn open_one(&self, folder: &Folder, path: &Path) -> Result<()> {
        if path.symlink_metadata().is_ok_and(|it| !it.is_dir()) {
            self.destination.remove(folder.name, false)?;
        }
        let source = self.input.join(folder.name);
        make_private(path)?;
        if !folder.is_shared {
            // The new files may be meant for fewer users than those that are there.
            let wanted = Access::read(&source, folder.original)?;
            let found = path.metadata()?;
            let mode = match Access::read(path, &found)?.may_admit_more_than(&wanted) {
                true => 0o700,
                false => found.mode() & 0o7777 | 0o700,
            };
            if mode != found.mode() & 0o7777 {
                fs::set_permissions(path, Permissions::from_mode(mode))?;
            }
            claim(self.destination, folder.name)?;
        }
        Ok(mirror::remove_drafts(&source, path)?)
    }

    /// Gives them their rights. Returns an entry for each that failed, or lost some.
    pub(super) fn close(&self) -> Vec<BatchFile> {
        let own = self.all.iter().rev().filter(|folder| !folder.is_shared);
        let outcomes = own.filter_map(|folder| {
            let source = self.input.join(folder.name);
            let close = || {
                let access = Access::read(&source, folder.original)?;
                let warnings = give(&access, &self.destination.top.join(folder.name))?;
                claim(self.destination, folder.name).map(|()| warnings)
            };
            let name = Some(folder.name).filter(|it| !is_top(it));
            let name = name.unwrap_or(Path::new("."));
            match close() {
                Ok(warnings) if warnings.is_empty() => None,
                Ok(warnings) => Some(BatchFile {
                    warnings,
                    ..BatchFile::named(name)
                }),
                Err(error) => Some(BatchFile::failed(name, &error)),
            }
        });
        outcomes.collect()
    }
}

/// Makes sure of a folder that the input need not have. A new one gets the rights of `model`.
/// Returns its path.
pub(super) fn add(destination: &Destination, name: &Path, model: &Path) -> Result<PathBuf> {
    let path = destination.top.join(name);
    if make_private(&path)? {
        give(&Access::read(model, &model.metadata()?)?, &path)?;
        let mode = path.metadata()?.mode() & 0o7777 | 0o700;
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
        claim(destination, name)?;
    }
    Ok(path)
}

fn is_top(name: &Path) -> bool {
    name.as_os_str().is_empty()
}

/// Returns whether it is new.
fn make_private(path: &Path) -> Result<bool> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            ensure!(
                path.symlink_metadata()?.is_dir(),
                "{} is in the way, and is no folder",
                path.display()
            );
            Ok(false)
        }
        made => Ok(made.map(|()| true)?),
    }
}

fn give(access: &Access, path: &Path) -> Result<Vec<String>> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    Ok(access.give_to(Recipient::Open(&folder))?)
}

/// The top is never claimed: it is not the batch's to remove, and others may come to share it.
fn claim(destination: &Destination, name: &Path) -> Result<()> {
    if is_top(name) {
        return Ok(());
    }
    let fingerprint = Fingerprint::of(&destination.top.join(name))?;
    destination.journal.claim(name, fingerprint, || Ok(()))
}
