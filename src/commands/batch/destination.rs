//! The output tree. Every file gets in and out through here, so that none is ever replaced or
//! removed unless a batch made it and it is still as that batch left it.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail};

use super::fingerprint::Fingerprint;
use super::journal::Journal;

pub(super) struct Destination {
    /// It has no symbolic links in it.
    pub(super) top: PathBuf,
    pub(super) journal: Journal,
    /// Equal binaries have one build id, so two tasks may bring a file for the same name.
    turn: Mutex<()>,
}

/// What is found at a path of the output tree.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occupant {
    Nothing,
    /// What a batch put there.
    Own,
    /// A batch put something there, but not this.
    Changed,
    Foreign,
}

impl Destination {
    pub(super) fn new(top: PathBuf, journal: Journal) -> Self {
        let turn = Mutex::new(());
        Self { top, journal, turn }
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

    /// Fails if something that must stay is at `name`.
    pub(super) fn ensure_replaceable(&self, name: &Path) -> Result<()> {
        let cause = match self.occupant(name) {
            Occupant::Nothing | Occupant::Own => return Ok(()),
            Occupant::Changed => "has changed since a batch made it",
            Occupant::Foreign => "is in the way, and no batch made it",
        };
        bail!(InTheWay(self.top.join(name), cause))
    }

    /// Renames each draft to its name. If something is in the way of one, none is renamed.
    pub(super) fn install(&self, drafts: &[(&Path, &Path)]) -> Result<()> {
        let hashed = drafts.iter().map(|&(draft, _)| Fingerprint::of(draft));
        let fingerprints = hashed.collect::<Result<Vec<_>, _>>()?;
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let mut cleared = Vec::new();
        for (&(draft, name), fingerprint) in drafts.iter().zip(fingerprints) {
            let path = self.top.join(name);
            match self.ensure_replaceable(name) {
                Ok(()) => cleared.push((draft, name, fingerprint, path)),
                // Somebody else's file that is just what is wanted stays theirs.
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

    /// Removes `name` if it is the batch's own, and forgets it either way. Returns what was there.
    /// A folder goes only if it is empty, and counts as nothing.
    pub(super) fn remove(&self, name: &Path, dry_run: bool) -> Result<Occupant> {
        let path = self.top.join(name);
        let (folder, folder_name) = (path.with_file_name(""), name.with_file_name(""));
        // Somebody may have put a symbolic link in the place of a folder on the way.
        let is_direct = folder.canonicalize().is_ok_and(|real| real == folder);
        let is_folder = path.symlink_metadata().is_ok_and(|it| it.is_dir());
        let occupant = match is_direct {
            true => self.occupant(name),
            false => Occupant::Nothing,
        };
        if occupant == Occupant::Own && !dry_run {
            let mode = folder.metadata()?.permissions().mode();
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
pub(super) struct InTheWay(PathBuf, &'static str);
