//! Reads profiles of any format from files and folders.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use relace_linker::InputFile;

use super::{counters, fdata, recording, text, yaml};
use crate::profile::NamedProfile;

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

pub(crate) fn parse(bytes: &[u8]) -> Result<NamedProfile> {
    match text::content(bytes) {
        // llvm-bolt's counters leave an empty file for code that never ran.
        [] => Ok(NamedProfile::default()),
        _ if counters::is_counter_file(bytes) => counters::parse(bytes),
        _ if recording::is_recording(bytes) => {
            bail!(
                "it is a recording, which needs its binary; turn it into a profile with `relace convert`"
            )
        }
        content if content.starts_with(b"\x7fELF") => bail!("it is an ELF file"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("it is UTF-16 text; save it as UTF-8"),
        content if yaml::is_yaml(content) => yaml::parse(bytes),
        _ => fdata::parse(bytes),
    }
}

/// Merges profiles. A folder stands for every file below it.
pub(crate) fn read_all(paths: &[impl AsRef<Path>]) -> Result<NamedProfile> {
    read_all_with(paths, parse)
}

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
    // The file to blame in a conflict: the one that gave the build id, if any has.
    let mut witness = first;
    for path in others {
        let had_build_id = merged.build_id().is_some();
        merged.merge(&read(path, &mut parse)?).with_context(|| {
            format!("cannot merge {} and {}", witness.display(), path.display())
        })?;
        if !had_build_id && merged.build_id().is_some() {
            witness = path;
        }
    }
    Ok(merged)
}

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
