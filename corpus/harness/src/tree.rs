//! Compares trees of files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

/// One name in a tree.
#[derive(Debug)]
pub struct Node {
    /// With the kind of file.
    mode: u32,
    /// The first name of the same file.
    first_name: PathBuf,
    /// A hash of the bytes, or of where a link leads.
    content: u64,
}

/// Every name below a folder.
pub type Snapshot = BTreeMap<PathBuf, Node>;

/// Reads the tree at `top`.
pub fn snapshot(top: &Path) -> Result<Snapshot> {
    let (mut nodes, mut first_names) = (Snapshot::new(), BTreeMap::new());
    for entry in walkdir::WalkDir::new(top).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        let (name, metadata) = (entry.path().strip_prefix(top)?, entry.metadata()?);
        let mut hasher = DefaultHasher::new();
        if metadata.is_file() {
            hasher.write(&fs::read(entry.path())?);
        } else if metadata.is_symlink() {
            hasher.write(fs::read_link(entry.path())?.as_os_str().as_encoded_bytes());
        }
        let first_name = first_names.entry(metadata.ino()).or_insert(name.to_owned());
        let node = Node {
            mode: metadata.mode(),
            first_name: first_name.clone(),
            content: hasher.finish(),
        };
        nodes.insert(name.to_owned(), node);
    }
    Ok(nodes)
}

/// `NAME: WHAT` for each way in which `second` differs: `missing`, `extra`, `mode`, `links`, `content`.
pub fn difference(first: &Snapshot, second: &Snapshot) -> Vec<String> {
    let mut found = Vec::new();
    for name in BTreeSet::from_iter(first.keys().chain(second.keys())) {
        let ways = match (first.get(name), second.get(name)) {
            (Some(first), Some(second)) => vec![
                (first.mode != second.mode, "mode"),
                (first.first_name != second.first_name, "links"),
                (first.content != second.content, "content"),
            ],
            (first, _) => vec![(true, first.map_or("extra", |_| "missing"))],
        };
        let ways = ways.into_iter().filter(|way| way.0);
        found.extend(ways.map(|(_, way)| format!("{}: {way}", name.display())));
    }
    found
}
