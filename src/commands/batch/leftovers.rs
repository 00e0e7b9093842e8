//! Removes what earlier runs made, and this one has no use for.

use std::path::{Path, PathBuf};

use hashbrown::HashSet;

use super::destination::{Destination, Occupant};
use super::report::{BatchAction, BatchFile};
use super::tree::Tree;

/// Keeps the `wanted` paths, the companions of those, and the folders on the way to them all.
pub(super) fn remove<'a>(
    wanted: impl Iterator<Item = &'a PathBuf>,
    tree: &Tree,
    destination: &Destination,
    dry_run: bool,
) -> Vec<BatchFile> {
    let mut kept: HashSet<PathBuf> = HashSet::new();
    for name in wanted {
        let made = destination.journal.made(name);
        for (companion, _) in made.into_iter().flat_map(|made| made.companions) {
            kept.extend(companion.0.ancestors().map(Path::to_owned));
        }
        kept.insert(name.clone());
    }
    let mut files = Vec::new();
    for name in destination.journal.names().iter().rev() {
        // The input may still have what could not be listed.
        if kept.contains(name) || tree.errors.iter().any(|error| name.starts_with(&error.0)) {
            continue;
        }
        let file = BatchFile::named(name);
        files.extend(match destination.remove(name, dry_run) {
            Ok(Occupant::Nothing | Occupant::Foreign) => None,
            Ok(Occupant::Own) => Some(BatchFile {
                action: BatchAction::Removed,
                ..file
            }),
            Ok(Occupant::Changed) => Some(BatchFile {
                action: BatchAction::Kept,
                warnings: vec![
                    "it no longer belongs in the tree, but has changed since a batch made it, so \
                     it stays"
                        .into(),
                ],
                ..file
            }),
            Err(error) => Some(BatchFile::failed(name, &error)),
        });
    }
    files
}
