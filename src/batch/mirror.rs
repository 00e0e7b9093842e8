//! Makes the folders, copies and links of the output tree. None of it follows a symbolic link.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use anyhow::Result;
use rustix::fs::{CWD, FileType, Mode, XattrFlags};

use crate::output::{DRAFT_PREFIX, OutputFile};

const CAPABILITIES: &str = "security.capability";

/// Makes `folder` one that can be filled, without the drafts that a killed run left in it.
pub(super) fn open_folder(source: &Path, folder: &Path) -> io::Result<()> {
    if fs::symlink_metadata(folder).is_ok_and(|it| !it.is_dir()) {
        fs::remove_file(folder)?;
    }
    // Others get in only when it has its final mode.
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    set_mode(folder, folder.metadata()?.mode() | 0o700)?;
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let rest = name.to_str().and_then(|it| it.strip_prefix(DRAFT_PREFIX));
        let is_draft = rest.is_some_and(|it| {
            it.len() == 6 && it.bytes().all(|letter| letter.is_ascii_alphanumeric())
        });
        if is_draft && fs::symlink_metadata(source.join(&name)).is_err() {
            let draft = folder.join(name);
            fs::remove_file(&draft).or_else(|_| fs::remove_dir_all(&draft))?;
        }
    }
    Ok(())
}

pub(super) fn close_folder(folder: &Path, like: &Metadata) -> io::Result<()> {
    // Only root may give a file away.
    lchown(folder, Some(like.uid()), Some(like.gid())).ok();
    set_mode(folder, like.mode())
}

/// Whether `folder` holds something that `source` does not, as `/tmp` or `/opt` would.
pub(super) fn is_shared(source: &Path, folder: &Path) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| fs::symlink_metadata(source.join(entry.file_name())).is_err())
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    match fs::metadata(path)?.mode() & 0o7777 == mode & 0o7777 {
        true => Ok(()),
        false => fs::set_permissions(path, Permissions::from_mode(mode & 0o7777)),
    }
}

/// Removes `name` from the tree at `top`, which has no links in its own path. A folder stays if it
/// holds other files. Returns whether a file went.
pub(super) fn remove(top: &Path, name: &Path, dry_run: bool) -> io::Result<bool> {
    let path = top.join(name);
    let folder = path.parent().unwrap_or(top);
    let is_direct = folder.canonicalize().is_ok_and(|real| real == folder);
    let Some(found) = fs::symlink_metadata(&path).ok().filter(|_| is_direct) else {
        return Ok(false);
    };
    if !dry_run {
        set_mode(folder, folder.metadata()?.mode() | 0o700)?;
        match found.is_dir() {
            true => fs::remove_dir(&path).unwrap_or_default(),
            false => fs::remove_file(&path)?,
        }
    }
    Ok(!found.is_dir())
}

/// Takes away whatever is at `path`, unless it is a regular file, which a rename replaces.
pub(super) fn make_way(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir(path),
        Ok(found) if !found.is_file() => fs::remove_file(path),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// Copies anything but a folder. The copy appears whole or not at all.
pub(super) fn copy(source: &Path, path: &Path, like: &Metadata) -> Result<()> {
    make_way(path)?;
    if like.is_file() {
        let draft = OutputFile::succeeding(path, source)?;
        io::copy(&mut File::open(source)?, &mut draft.file())?;
        // Caches such as Python's go by the times of their sources.
        draft.file().set_modified(like.modified()?)?;
        draft.commit(like.mode() & 0o777)
    } else if like.is_symlink() {
        let target = fs::read_link(source)?;
        Ok(replace(path, |draft| symlink(&target, draft))?)
    } else {
        let (kind, mode) = (
            FileType::from_raw_mode(like.mode()),
            Mode::from(like.mode()),
        );
        let make = |draft: &Path| Ok(rustix::fs::mknodat(CWD, draft, kind, mode, like.rdev())?);
        Ok(replace(path, make)?)
    }
}

/// Makes `path` another name of `first`, unless it is one.
pub(super) fn link(first: &Path, path: &Path) -> io::Result<()> {
    let inode = fs::symlink_metadata(first)?.ino();
    if fs::symlink_metadata(path).is_ok_and(|it| it.ino() == inode) {
        return Ok(());
    }
    make_way(path)?;
    replace(path, |draft| fs::hard_link(first, draft))
}

fn replace(path: &Path, make: impl FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let draft = (tempfile::Builder::new().prefix(DRAFT_PREFIX)).make_in(folder, make)?;
    Ok(draft.persist(path)?)
}

/// Gives `path` the owner, mode and capabilities of `source`. Returns what could not be kept.
pub(super) fn keep_rights(source: &Path, path: &Path, like: &Metadata) -> io::Result<Vec<String>> {
    let has_owner = lchown(path, Some(like.uid()), Some(like.gid())).is_ok();
    let mut warnings = Vec::new();
    if like.is_symlink() {
        return Ok(warnings);
    }
    let lost = if has_owner { 0 } else { like.mode() & 0o6000 };
    set_mode(path, like.mode() & !lost)?;
    if lost != 0 {
        warnings.push("dropped the setuid or setgid bit, as the owner cannot be kept".into());
    }
    let mut value = [0u8; 64];
    if let Ok(size) = rustix::fs::getxattr(source, CAPABILITIES, &mut value)
        && rustix::fs::setxattr(path, CAPABILITIES, &value[..size], XattrFlags::empty()).is_err()
    {
        warnings.push("dropped the capabilities, which only root may set".into());
    }
    Ok(warnings)
}
