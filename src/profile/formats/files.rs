//! Reads profiles from files and folders, and merges them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use relace_linker::InputFile;

use super::text;
use crate::profile::NamedProfile;

/// Parses one file, and adds its path to any error.
fn read(
    path: &Path,
    parse: &mut impl FnMut(&[u8]) -> Result<NamedProfile>,
) -> Result<NamedProfile> {
    let file = InputFile::open(path)?;
    let explain = |error| match text::has_old_mac_line_ends(&file) {
        true => anyhow!("its lines end in CR alone; save it with LF or CRLF"),
        false => error,
    };
    parse(&file)
        .map_err(explain)
        .with_context(|| format!("cannot use the profile {}", path.display()))
}

/// Reads and merges profiles of the formats that need no binary. A folder stands for every file
/// below it.
pub(crate) fn read_all(paths: &[impl AsRef<Path>]) -> Result<NamedProfile> {
    read_all_with(paths, super::parse)
}

/// Like [`read_all`], but `parse` turns the bytes of each file into a profile.
pub(crate) fn read_all_with(
    paths: &[impl AsRef<Path>],
    mut parse: impl FnMut(&[u8]) -> Result<NamedProfile>,
) -> Result<NamedProfile> {
    let mut files = Vec::new();
    for path in paths {
        files.extend(files_at(path.as_ref())?);
    }
    let (first, others) = files.split_first().context("no profile was given")?;
    let mut merged = read(first, &mut parse)?;
    // The other file to name if a merge fails: the one that supplied the build id, or else the
    // first.
    let mut blamed = first;
    for path in others {
        let had_build_id = merged.build_id().is_some();
        merged
            .merge(&read(path, &mut parse)?)
            .with_context(|| format!("cannot merge {} and {}", blamed.display(), path.display()))?;
        if !had_build_id && merged.build_id().is_some() {
            blamed = path;
        }
    }
    Ok(merged)
}

/// Returns `path` itself or, if it is a folder, the files below it in the order of their names.
fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(path)
        .follow_links(true)
        .sort_by_file_name()
    {
        let entry = entry.with_context(|| format!("cannot list {}", path.display()))?;
        if entry.file_type().is_file() {
            files.push(entry.into_path());
        }
    }
    if files.is_empty() {
        bail!("the folder {} holds no profile", path.display());
    }
    Ok(files)
}
