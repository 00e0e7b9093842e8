//! Reads version 1 of the state file, which identified its outputs by inode, size, mode and time.
//!
//! Only the knowledge of which files are the batch's own carries over. They are all made again,
//! because the release that wrote version 1 did not copy access control lists or attributes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hashbrown::{HashMap, HashSet};
use serde::Deserialize;

use super::fingerprint::{Fingerprint, StatStamp};
use super::journal::JournalPath;

/// There is a line for every path that a run set out to make, folders and hard links included.
#[derive(Deserialize)]
struct Version1Line {
    path: JournalPath,
    made: Option<Version1Output>,
}

#[derive(Deserialize)]
struct Version1Output {
    /// Set if the file was rewritten.
    content: Option<u64>,
    output: StatStamp,
    #[serde(default)]
    companions: Vec<JournalPath>,
}

/// Returns the name and fingerprint of each file below `top` that is still as the `lines` after the
/// header describe it.
pub(super) fn claims<'a>(
    lines: impl Iterator<Item = &'a [u8]>,
    top: &Path,
) -> Vec<(PathBuf, Fingerprint)> {
    let lines = lines.filter_map(|line| serde_json::from_slice::<Version1Line>(line).ok());
    let lines: HashMap<PathBuf, Option<Version1Output>> =
        lines.map(|it| (it.path.0, it.made)).collect();
    let stamps: HashSet<StatStamp> = lines.values().flatten().map(|it| it.output).collect();
    // Version 1 has no stamps for updated debug files. They were written before their binary, so
    // one counts as unchanged if it is no newer than that binary's stamp.
    let mut deadlines = HashMap::new();
    for (name, made) in &lines {
        if let Some(made) = made.as_ref().filter(|made| made.content.is_some()) {
            let package = Some(name.with_added_extension("dwp"));
            let package = package.filter(|name| lines.contains_key(name));
            let names = made.companions.iter().map(|it| it.0.clone()).chain(package);
            deadlines.extend(names.map(|name| (name, made.output.modified())));
        }
    }
    let claim = |name: &PathBuf| {
        let path = top.join(name);
        let file = path.symlink_metadata().ok()?;
        let is_in_time = |deadline: &(i64, i64)| (file.mtime(), file.mtime_nsec()) <= *deadline;
        let is_unchanged = file.is_dir()
            || stamps.contains(&StatStamp::of_output(&file))
            || deadlines.get(name).is_some_and(is_in_time);
        let fingerprint = is_unchanged.then(|| Fingerprint::of(&path).ok())??;
        Some((name.clone(), fingerprint))
    };
    let names = lines.keys().chain(deadlines.keys());
    names.filter_map(claim).collect()
}
