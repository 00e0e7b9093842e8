//! Keeps a copy of a file that a rewrite is about to replace, for when not all of its debug
//! information could be carried over.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use relace_linker::InputFile;

use crate::support::files::{OutputFile, with_extension};

/// Copies `original` to `ORIGINAL.orig`, or to a numbered name if a different file has that name,
/// and returns the copy's path. An identical copy that is there already is reused.
pub(super) fn keep(original: &Path) -> Result<PathBuf> {
    let bytes = InputFile::open(original)?;
    let mut path = with_extension(original, "orig");
    for number in 1.. {
        if path.symlink_metadata().is_err() {
            break;
        }
        if path.is_file() && InputFile::open(&path).is_ok_and(|it| *it == *bytes) {
            return Ok(path);
        }
        path = with_extension(original, &format!("orig{number}"));
    }
    let mut copy = OutputFile::succeeding(&path, original)?;
    copy.drop_privileges();
    let written = copy.write_at(0, &bytes);
    written.with_context(|| format!("cannot write {}", path.display()))?;
    copy.place()?;
    Ok(path)
}
