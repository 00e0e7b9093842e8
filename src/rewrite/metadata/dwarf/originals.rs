//! Keeps the files that a rewrite replaces, when it could not carry over all their debug information.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use relace_linker::InputFile;

use crate::support::files::{OutputFile, with_extension};

/// Copies `original` to `ORIGINAL.orig`, or to a numbered name if another file has that one.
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
