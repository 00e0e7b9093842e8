//! A temporary tree in which a copy of a binary feels at home.
//!
//! The copy lies at the original's path below a new root, and each folder on the way holds links to
//! the original's neighbours. Reading and writing go through those links. What a command makes,
//! renames or deletes among them is [done to the real folders](write_back) when it ends.

mod removals;
mod write_back;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Timestamps, utimensat};
use tempfile::TempDir;

use self::removals::Removals;
use super::scratch::{PASSAGE, Scratch, new_folder};
use crate::support::files::{Access, Recipient};

pub(super) struct Mirror {
    original: PathBuf,
    /// Other names of the copy, in its folder.
    aliases: Vec<OsString>,
    /// Holds `root` and `anchors` while a command runs.
    home: TempDir,
    root: PathBuf,
    anchors: PathBuf,
    warnings: Mutex<BTreeSet<String>>,
}

/// A link that stands for a neighbour, in a folder that the command can change.
struct Link {
    neighbour: PathBuf,
    /// The neighbour's, when the link was made.
    identity: Identity,
    /// A second name of the link itself. Its count of names tells a move from a deletion.
    anchor: PathBuf,
    /// Whether its time of access stays zero until somebody reads or follows it.
    shows_use: bool,
}

/// A device and an inode.
type Identity = (u64, u64);

fn identity(file: &Metadata) -> Identity {
    (file.dev(), file.ino())
}

fn is_writable(folder: &Path) -> bool {
    rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Sets a link's time of access to zero. Returns whether its file system records a use there.
fn watch_use(link: &Path) -> io::Result<bool> {
    let reset = || {
        let (last_access, last_modification) = Default::default();
        let times = Timestamps {
            last_access,
            last_modification,
        };
        utimensat(CWD, link, &times, AtFlags::SYMLINK_NOFOLLOW)
    };
    reset()?;
    fs::read_link(link)?;
    let has_moved = link.symlink_metadata()?.atime() != 0;
    reset()?;
    Ok(has_moved)
}

impl Mirror {
    pub(super) fn new(original: &Path, names: &[&OsStr], scratch: &Scratch) -> io::Result<Self> {
        // A program may rename a file into its folder, which works only within one file system.
        let folder = original.parent().unwrap_or(original);
        let is_apart = folder.metadata()?.dev() != scratch.passage().metadata()?.dev();
        let home = match is_apart && is_writable(folder) {
            true => new_folder(folder, ".relace-mirror-", PASSAGE)?,
            false => new_folder(scratch.passage(), "mirror-", PASSAGE)?,
        };
        let mut aliases: Vec<OsString> = names.iter().map(Into::into).collect();
        aliases.retain(|name| Some(name.as_os_str()) != original.file_name());
        aliases.dedup();
        Ok(Self {
            original: original.to_owned(),
            aliases,
            root: home.path().join("root"),
            anchors: home.path().join("anchors"),
            home,
            warnings: Mutex::default(),
        })
    }

    /// Where the copy belongs.
    pub(super) fn copy(&self) -> PathBuf {
        self.mirrored(&self.original)
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let warnings = self.warnings.lock();
        warnings.map_or(Vec::new(), |it| it.iter().cloned().collect())
    }

    /// Mirrors the folders as they are now, has `install` write the copy, and runs `work`. Whatever
    /// comes of that, its changes are written back.
    pub(super) fn with<T>(
        &self,
        install: impl FnOnce() -> Result<()>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let failed = || format!("cannot mirror the folders of {}", self.original.display());
        self.make_folders().with_context(failed)?;
        install()?;
        let links = self.link_neighbours().with_context(failed)?;
        let removals = Removals::watch(self.folders().map(|it| self.mirrored(it)));
        let outcome = self.copy_rights().with_context(failed);
        let outcome = outcome.and_then(|()| work());
        for folder in self.folders() {
            // If this fails, the command has removed the folder.
            fs::set_permissions(self.mirrored(folder), Permissions::from_mode(0o700)).ok();
        }
        if let Err(error) = self.write_back(&links, removals.and_then(Removals::list)) {
            return Err(error.context(match self.keep_files() {
                Ok(folder) => format!("the command's files stay in {}", folder.display()),
                Err(_) => "the command's files cannot be put in place".into(),
            }));
        }
        outcome
    }

    /// The original's folder, and each above it.
    fn folders(&self) -> impl Iterator<Item = &Path> {
        self.original.ancestors().skip(1)
    }

    fn mirrored(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    fn make_folders(&self) -> io::Result<()> {
        for folder in [&self.root, &self.anchors] {
            if folder.exists() {
                fs::remove_dir_all(folder)?;
            }
        }
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&self.anchors)?;
        builder.create(self.copy().with_file_name(""))
    }

    fn link_neighbours(&self) -> io::Result<Vec<Link>> {
        let (copy, mut links) = (self.copy(), Vec::new());
        for alias in &self.aliases {
            symlink(&copy, copy.with_file_name(alias))?;
        }
        for folder in self.folders() {
            let may_change = is_writable(folder);
            // A folder may be open to pass through, but not to list.
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let (neighbour, link) = (entry.path(), self.mirrored(&entry.path()));
                let Ok(metadata) = entry.metadata() else {
                    continue;
                };
                if neighbour == self.home.path() || link.symlink_metadata().is_ok() {
                    continue;
                }
                if metadata.is_symlink()
                    && neighbour.canonicalize().is_ok_and(|it| it == self.original)
                {
                    symlink(&copy, &link)?;
                    continue;
                }
                symlink(&neighbour, &link)?;
                if may_change {
                    let anchor = self.anchors.join(links.len().to_string());
                    fs::hard_link(&link, &anchor)?;
                    // In a sticky folder, the owner decides who may follow, rename or delete it.
                    lchown(&link, Some(metadata.uid()), None).ok();
                    links.push(Link {
                        neighbour,
                        identity: identity(&metadata),
                        shows_use: watch_use(&anchor)?,
                        anchor,
                    });
                }
            }
        }
        Ok(links)
    }

    /// Each user can then do in a folder of the mirror what they can do in the real one.
    fn copy_rights(&self) -> io::Result<()> {
        for folder in self.folders() {
            let mirrored = fs::File::open(self.mirrored(folder))?;
            Access::read(folder, &folder.metadata()?)?.give_to(Recipient::Open(&mirrored))?;
            let (mode, ours) = (mirrored.metadata()?.mode(), is_writable(folder));
            // Others must not leave there what we could not write back.
            let mode = if ours {
                mode | 0o700
            } else {
                mode & !0o222 | 0o500
            };
            mirrored.set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(())
    }

    /// Takes the tree out of reach of the clean-up.
    fn keep_files(&self) -> io::Result<PathBuf> {
        let is_in_scratch = self.home.path().parent() != self.original.parent();
        let outside = self.home.path().ancestors();
        let outside = outside.take(2 + usize::from(is_in_scratch)).last();
        let kept = new_folder(outside.unwrap_or(&self.root), "relace-kept-", 0o700)?.keep();
        fs::rename(&self.root, &kept)?;
        Ok(kept)
    }
}
