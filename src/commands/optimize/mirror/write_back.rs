//! Does to the real folders what a command did to their mirror.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use walkdir::{DirEntryExt, WalkDir};

use super::{Identity, Link, Mirror, identity, new_folder};

fn identity_at(path: &Path) -> Option<Identity> {
    path.symlink_metadata().ok().as_ref().map(identity)
}

impl Mirror {
    /// `removed` are the paths that the command deleted or moved away, if that is known.
    pub(super) fn write_back(
        &self,
        links: &[Link],
        removed: Option<BTreeSet<PathBuf>>,
    ) -> Result<()> {
        // A command that empties TMPDIR does not mean to delete all that the links stood for.
        let is_whole = self.copy().exists() && links.iter().all(|it| it.anchor.is_symlink());
        for link in links.iter().filter(|_| is_whole) {
            let place = self.mirrored(&link.neighbour);
            self.follow(link, removed.as_ref().is_none_or(|it| it.contains(&place)))
                .with_context(|| format!("cannot move or delete {}", link.neighbour.display()))?;
        }
        for folder in self.folders() {
            for entry in fs::read_dir(self.mirrored(folder)).into_iter().flatten() {
                let entry = entry?;
                let (made, place) = (entry.path(), folder.join(entry.file_name()));
                let is_ours = self.original.starts_with(&place)
                    || fs::read_link(&made).is_ok_and(|to| {
                        let is_alias = self.aliases.contains(&entry.file_name())
                            || place.canonicalize().is_ok_and(|it| it == self.original);
                        to == place || (to == self.copy() && is_alias)
                    });
                if !is_ours {
                    (self.lead_links_out(&made))
                        .and_then(|()| merge(&made, &place))
                        .with_context(|| format!("cannot write {}", place.display()))?;
                }
            }
        }
        Ok(())
    }

    /// Gives a neighbour the names that its link has now. Those within the mirror count as new files.
    fn follow(&self, link: &Link, was_removed: bool) -> io::Result<()> {
        let (anchor, neighbour) = (link.anchor.symlink_metadata()?, &link.neighbour);
        let place = self.mirrored(neighbour);
        let stays = identity_at(&place) == Some(identity(&anchor));
        let new_names = anchor.nlink().saturating_sub(1 + u64::from(stays));
        // The command may have reached the neighbour by its real path, too.
        if (stays && new_names == 0) || identity_at(neighbour) != Some(link.identity) {
            return Ok(());
        }
        for left in (0..new_names).rev() {
            let Some(name) = self.find(identity(&anchor), &place) else {
                return if stays { Ok(()) } else { self.spare(neighbour) };
            };
            fs::remove_file(&name)?;
            match stays || left > 0 {
                true => fs::hard_link(neighbour, name)?,
                false => return rename(neighbour, &name),
            }
        }
        if stays {
            return Ok(());
        }
        // `rm -f *` removes the link to a folder, and would have spared the folder. `tar`, and `mv` to
        // another file system, take a link in place of the content before they remove it.
        let (old, is_unread) = (
            neighbour.symlink_metadata()?,
            link.shows_use && anchor.atime() == 0,
        );
        if old.is_dir() {
            return fs::remove_dir(neighbour).or_else(|_| self.spare(neighbour));
        } else if old.is_file() && old.len() > 0 && was_removed && !is_unread {
            return self.spare(neighbour);
        }
        // What replaces it does so in one step, later.
        match place.symlink_metadata().is_ok_and(|it| !it.is_dir()) {
            true => Ok(()),
            false => fs::remove_file(neighbour),
        }
    }

    /// Keeps a neighbour whose link has vanished, as the command may have meant to move it. It is set
    /// aside, unless it is a folder whose name is not needed.
    fn spare(&self, neighbour: &Path) -> io::Result<()> {
        let mut kept = neighbour.to_owned();
        if !neighbour.is_dir() || self.mirrored(neighbour).symlink_metadata().is_ok() {
            let folder = new_folder(&neighbour.with_file_name(""), "relace-kept-", 0o700)?.keep();
            kept = folder.join(neighbour.file_name().unwrap_or_default());
            fs::rename(neighbour, &kept)?;
        }
        if let Ok(mut warnings) = self.warnings.lock() {
            let kept = kept.display();
            warnings.insert(format!(
                "kept {kept}, as the command removed only a link to it"
            ));
        }
        Ok(())
    }

    /// A name of `wanted` other than `known`: in the mirror, or else ever further from the original.
    fn find(&self, wanted: Identity, known: &Path) -> Option<PathBuf> {
        let mut tops = [&*self.root].into_iter().chain(self.folders());
        let mut searched = self.home.path();
        tops.find_map(|top| {
            let walk = WalkDir::new(top).same_file_system(true).into_iter();
            let found = walk
                .filter_entry(|it| it.path() != searched && it.path() != self.home.path())
                .flatten()
                .find(|it| {
                    it.ino() == wanted.1
                        && it.path() != known
                        && identity_at(it.path()) == Some(wanted)
                });
            searched = top;
            found.map(walkdir::DirEntry::into_path)
        })
    }

    /// A link that the command made to a path in the mirror is meant for the real one.
    fn lead_links_out(&self, made: &Path) -> io::Result<()> {
        let entries = WalkDir::new(made).follow_root_links(false).into_iter();
        for link in entries.flatten().filter(|it| it.path_is_symlink()) {
            if let Ok(below_root) = fs::read_link(link.path())?.strip_prefix(&self.root) {
                fs::remove_file(link.path())?;
                symlink(Path::new("/").join(below_root), link.path())?;
            }
        }
        Ok(())
    }
}

/// Moves `made` to `place`. Where both are folders, it moves what is in it.
fn merge(made: &Path, place: &Path) -> io::Result<()> {
    let new = made.symlink_metadata()?;
    let Ok(old) = place.symlink_metadata() else {
        return rename(made, place);
    };
    // We may be root, and must not replace for others what a sticky folder keeps from them.
    let folder = place.with_file_name(".").metadata()?;
    if folder.mode() & libc::S_ISVTX != 0 && ![0, old.uid(), folder.uid()].contains(&new.uid()) {
        return Err(ErrorKind::PermissionDenied.into());
    }
    if !(new.is_dir() && old.is_dir()) {
        return rename(made, place);
    }
    fs::read_dir(made)?.try_for_each(|entry| {
        let name = entry?.file_name();
        merge(&made.join(&name), &place.join(&name))
    })
}

/// A folder above the program may lie on another file system. `mv` gets a tree there whole.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            let mut command = Command::new("mv");
            let moved = command.arg("-fT").args([from, to]).stdin(Stdio::null());
            let moved = moved.output()?;
            let complaint = || io::Error::other(String::from_utf8_lossy(&moved.stderr).trim());
            moved.status.success().then_some(()).ok_or_else(complaint)
        }
        renamed => renamed,
    }
}
