//! Reads version 1 of the state file, which knew its outputs by inode, size, mode and time.
//!
//! Only the knowledge of which files are the batch's own carries over. They are all made once more,
//! as that release left out their access control lists and attributes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hashbrown::{HashMap, HashSet};
use serde::Deserialize;

use super::fingerprint::{Fingerprint, Stamp};
use super::journal::Name;

/// There is one for every path that a run set out to make, folders and hard links included.
#[derive(Deserialize)]
struct Line {
    path: Name,
    made: Option<Made>,
}

#[derive(Deserialize)]
struct Made {
    /// Set if the file was rewritten.
    content: Option<u64>,
    output: Stamp,
    #[serde(default)]
    companions: Vec<Name>,
}

/// The files below `top` that are still as the `lines` after the header describe them.
pub(super) fn claims<'a>(
    lines: impl Iterator<Item = &'a [u8]>,
    top: &Path,
) -> Vec<(PathBuf, Fingerprint)> {
    let lines = lines.filter_map(|line| serde_json::from_slice::<Line>(line).ok());
    let lines: HashMap<PathBuf, Option<Made>> = lines.map(|it| (it.path.0, it.made)).collect();
    let stamps: HashSet<Stamp> = lines.values().flatten().map(|it| it.output).collect();
    // Updated debug files have no stamps, but were written before the binary that they belong to.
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
            || stamps.contains(&Stamp::of_output(&file))
            || deadlines.get(name).is_some_and(is_in_time);
        let fingerprint = is_unchanged.then(|| Fingerprint::of(&path).ok())??;
        Some((name.clone(), fingerprint))
    };
    let names = lines.keys().chain(deadlines.keys());
    names.filter_map(claim).collect()
}
