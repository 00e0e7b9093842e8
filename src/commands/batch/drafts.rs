//! Makes drafts: the future files of the output tree, under temporary names but with their final
//! owner, mode and attributes. `output_tree` then renames them into place, so that no file is ever
//! seen half-written.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode};
use tempfile::{Builder, TempDir, TempPath};

use crate::support::files::{Access, DRAFT_PREFIX, Recipient};

const RANDOM_LENGTH: usize = 6;

/// A file under a temporary name. It is deleted when dropped, unless it has been renamed.
pub(super) struct DraftFile {
    pub(super) path: TempPath,
    /// The rights and attributes of the original that it could not be given.
    pub(super) warnings: Vec<String>,
}

fn builder() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(DRAFT_PREFIX).rand_bytes(RANDOM_LENGTH);
    builder
}

/// Copies a regular file, symbolic link or special file into `folder`. `like` is the metadata of
/// `source`, read without following a link.
pub(super) fn copy(source: &Path, like: &Metadata, folder: &Path) -> io::Result<DraftFile> {
    let access = Access::read(source, like)?;
    if like.is_file() {
        let draft = builder().tempfile_in(folder)?;
        io::copy(&mut File::open(source)?, &mut draft.as_file())?;
        // Caches such as Python's `.pyc` files are validated by the modification times of their
        // sources.
        draft.as_file().set_modified(like.modified()?)?;
        let warnings = access.give_to(Recipient::Open(draft.as_file()))?;
        let path = draft.into_temp_path();
        return Ok(DraftFile { path, warnings });
    }
    let make = |draft: &Path| match FileType::from_raw_mode(like.mode()) {
        FileType::Symlink => symlink(fs::read_link(source)?, draft),
        kind => Ok(rustix::fs::mknodat(
            CWD,
            draft,
            kind,
            Mode::RUSR | Mode::WUSR,
            like.rdev(),
        )?),
    };
    let path = builder().make_in(folder, make)?.into_temp_path();
    let warnings = access.give_to(Recipient::Named(&path))?;
    Ok(DraftFile { path, warnings })
}

/// Copies `content` into `folder` as the new version of the regular file `original`, whose rights
/// it gets.
pub(super) fn new_version(content: &Path, original: &Path, folder: &Path) -> io::Result<DraftFile> {
    let access = Access::read(original, &original.metadata()?)?.for_new_content();
    let draft = builder().tempfile_in(folder)?;
    io::copy(&mut File::open(content)?, &mut draft.as_file())?;
    let warnings = access.give_to(Recipient::Open(draft.as_file()))?;
    let path = draft.into_temp_path();
    Ok(DraftFile { path, warnings })
}

/// Makes a hard link to `first` in `folder`.
pub(super) fn link(first: &Path, folder: &Path) -> io::Result<DraftFile> {
    let draft = builder().make_in(folder, |draft| fs::hard_link(first, draft))?;
    let (path, warnings) = (draft.into_temp_path(), Vec::new());
    Ok(DraftFile { path, warnings })
}

/// Makes a private temporary folder in `folder`, for a rewrite to write into.
pub(super) fn work_folder(folder: &Path) -> io::Result<TempDir> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    builder().permissions(private).tempdir_in(folder)
}

/// Removes the drafts that a killed run left in `folder`. `source` is the same folder in the input
/// tree. If that has a file of the same name, the one here is its copy and no draft.
pub(super) fn remove_drafts(source: &Path, folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let is_absent = |error: io::Error| error.kind() == io::ErrorKind::NotFound;
        if is_draft(&name) && fs::symlink_metadata(source.join(&name)).is_err_and(is_absent) {
            let draft = folder.join(name);
            fs::remove_file(&draft).or_else(|_| fs::remove_dir_all(&draft))?;
        }
    }
    Ok(())
}

/// Whether `name` has the form of a draft's: the prefix, and then random letters or digits.
pub(super) fn is_draft(name: &std::ffi::OsStr) -> bool {
    let rest = name.to_str().and_then(|it| it.strip_prefix(DRAFT_PREFIX));
    rest.is_some_and(|it| {
        it.len() == RANDOM_LENGTH && it.bytes().all(|it| it.is_ascii_alphanumeric())
    })
}
