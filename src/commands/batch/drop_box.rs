//! The drop box: a folder in which an instrumented process leaves its counter files if it may not
//! write into the folder of profiles, like a daemon that runs as another user.
//!
//! That user is not known in advance, so anybody who knows the drop box's name may add a file to
//! it. The name is random and is written only in the instrumented binaries; other users can list
//! neither the drop box nor its parent. The sticky bit keeps users from replacing each other's
//! files.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

/// The subfolder of the folder of profiles that holds the drop box, and nothing else.
pub(super) const PARENT: &str = "other-users";
const RANDOM_LETTERS: usize = 24;
const PASSABLE: u32 = 0o711;
const OPEN_FOR_NEW_FILES: u32 = 0o1733;

/// Returns the path of the drop box below `profiles`. If there is none, it is created, unless this
/// is a dry run.
pub(super) fn find_or_make(profiles: &Path, dry_run: bool) -> io::Result<PathBuf> {
    let parent = profiles.join(PARENT);
    let found = fs::read_dir(&parent).into_iter().flatten().flatten();
    let found = found.filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
    match found.map(|it| it.path()).min() {
        Some(folder) => Ok(folder),
        None if dry_run => Ok(parent),
        None => {
            if !profiles.exists() {
                fs::create_dir_all(profiles)?;
                let mode = profiles.metadata()?.permissions().mode();
                fs::set_permissions(profiles, Permissions::from_mode(mode | PASSABLE))?;
            }
            fs::create_dir_all(&parent)?;
            fs::set_permissions(&parent, Permissions::from_mode(PASSABLE))?;
            let mut builder = tempfile::Builder::new();
            let folder = (builder.prefix("").rand_bytes(RANDOM_LETTERS)).tempdir_in(&parent)?;
            let folder = parent.join(folder.keep().file_name().unwrap_or_default());
            fs::set_permissions(&folder, Permissions::from_mode(OPEN_FOR_NEW_FILES))?;
            Ok(folder)
        }
    }
}

/// Creates the folders that lead to the counter file `name` in `drop_box`.
pub(super) fn create_parents(drop_box: &Path, name: &Path) -> io::Result<()> {
    let mut folder = drop_box.to_owned();
    for part in name.parent().into_iter().flatten() {
        folder.push(part);
        match fs::create_dir(&folder) {
            Ok(()) => fs::set_permissions(&folder, Permissions::from_mode(OPEN_FOR_NEW_FILES))?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                // Others can write here, so a symbolic link in a folder's place must not be
                // followed.
                if !folder.symlink_metadata()?.is_dir() {
                    return Err(error);
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// If `name`, which is relative to the folder of profiles, lies in a drop box, returns it relative
/// to that drop box.
pub(super) fn name_within(name: &Path) -> Option<&Path> {
    let mut parts = name.strip_prefix(PARENT).ok()?.components();
    matches!(parts.next()?, Component::Normal(_)).then_some(parts.as_path())
}
