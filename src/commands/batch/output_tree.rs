//! The gate to the output tree. Every file is installed and removed through here, so that none is
//! ever replaced or removed unless a batch made it and it is still as that batch left it.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail};

use super::fingerprint::Fingerprint;
use super::journal::Journal;

pub(super) struct OutputTree {
    /// An absolute path without symbolic links.
    pub(super) top: PathBuf,
    pub(super) journal: Journal,
    /// Held while files are checked and renamed. Identical binaries have the same build id, so two
    /// tasks may each bring a debug file for the same name.
    install_lock: Mutex<()>,
}

/// What is found at a path of the output tree.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occupant {
    Nothing,
    /// A file that a batch put there, unchanged.
    Own,
    /// A batch put a file there, but it has since been changed or replaced.
    Changed,
    /// A file at a path where no batch has put anything.
    Foreign,
}

impl OutputTree {
    pub(super) fn new(top: PathBuf, journal: Journal) -> Self {
        let install_lock = Mutex::new(());
        Self {
            top,
            journal,
            install_lock,
        }
    }

    pub(super) fn occupant(&self, name: &Path) -> Occupant {
        let (path, claims) = (self.top.join(name), self.journal.claims(name));
        let is_absent = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::NotADirectory);
        if (path.symlink_metadata()).is_err_and(|error| is_absent(error.kind())) {
            Occupant::Nothing
        } else if claims.is_empty() {
            Occupant::Foreign
        } else if Fingerprint::of(&path).is_ok_and(|found| claims.contains(&found)) {
            Occupant::Own
        } else {
            Occupant::Changed
        }
    }

    /// Fails with [`FileInTheWay`] if `name` is taken by a file that must not be replaced.
    pub(super) fn ensure_replaceable(&self, name: &Path) -> Result<()> {
        let cause = match self.occupant(name) {
            Occupant::Nothing | Occupant::Own => return Ok(()),
            Occupant::Changed => "has changed since a batch made it",
            Occupant::Foreign => "is in the way, and no batch made it",
        };
        bail!(FileInTheWay(self.top.join(name), cause))
    }

    /// Renames each draft into place. The pairs hold a draft's path and its name in the tree. If a
    /// file is in the way of one of them, none is renamed.
    pub(super) fn install(&self, drafts: &[(&Path, &Path)]) -> Result<()> {
        let hashed = drafts.iter().map(|&(draft, _)| Fingerprint::of(draft));
        let fingerprints = hashed.collect::<Result<Vec<_>, _>>()?;
        let _guard = self
            .install_lock
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let mut cleared = Vec::new();
        for (&(draft, name), fingerprint) in drafts.iter().zip(fingerprints) {
            let path = self.top.join(name);
            match self.ensure_replaceable(name) {
                Ok(()) => cleared.push((draft, name, fingerprint, path)),
                // Somebody else's file that equals the draft is no obstacle. It stays, and is not
                // claimed.
                Err(_) if Fingerprint::of(&path).is_ok_and(|it| it == fingerprint) => {}
                Err(error) => return Err(error),
            }
        }
        for (draft, name, fingerprint, path) in cleared {
            let replace = || {
                if path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                    fs::remove_dir(&path)?;
                }
                fs::rename(draft, &path)
            };
            (self.journal.claim(name, fingerprint, replace))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// Removes `name` if a batch made it and it is unchanged, and drops it from the journal either
    /// way. Returns what was there. A folder is removed only if it is empty, and is reported as
    /// [`Occupant::Nothing`].
    pub(super) fn remove(&self, name: &Path, dry_run: bool) -> Result<Occupant> {
        let path = self.top.join(name);
        let (folder, folder_name) = (path.with_file_name(""), name.with_file_name(""));
        // If somebody has replaced a folder on the way with a symbolic link, the path now leads out
        // of the tree, and nothing there is ours.
        let is_direct = folder.canonicalize().is_ok_and(|real| real == folder);
        let is_folder = path.symlink_metadata().is_ok_and(|it| it.is_dir());
        let occupant = match is_direct {
            true => self.occupant(name),
            false => Occupant::Nothing,
        };
        if occupant == Occupant::Own && !dry_run {
            let mode = folder.metadata()?.permissions().mode();
            // A folder of ours may have been given a read-only mode. Open it for the removal.
            let is_closed = mode & 0o300 != 0o300 && self.occupant(&folder_name) == Occupant::Own;
            let set_mode = |mode| fs::set_permissions(&folder, Permissions::from_mode(mode));
            is_closed.then(|| set_mode(mode | 0o300)).transpose()?;
            let removed = match is_folder {
                true => fs::remove_dir(&path),
                false => fs::remove_file(&path),
            };
            is_closed.then(|| set_mode(mode)).transpose()?;
            match removed {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                removed => removed.context("cannot remove it")?,
            }
        }
        self.journal.forget(name);
        Ok(if is_folder {
            Occupant::Nothing
        } else {
            occupant
        })
    }
}

/// A file that the batch would have to overwrite, and why it may not.
#[derive(Debug, thiserror::Error)]
#[error("{0} {1}, so it stays; remove it to have it made anew")]
pub(super) struct FileInTheWay(PathBuf, &'static str);
