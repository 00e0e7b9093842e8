//! Removes from the output the files that earlier runs made and that no longer belong there.

use std::path::{Path, PathBuf};

use hashbrown::HashSet;

use super::output_tree::{Occupant, OutputTree};
use super::report::{BatchAction, BatchFile};
use super::tree::InputTree;

/// Removes what the journal lists, except the `wanted` names, the debug files that were made along
/// with those, and the folders that hold such debug files. Returns entries for the report.
pub(super) fn remove<'a>(
    wanted: impl Iterator<Item = &'a PathBuf>,
    tree: &InputTree,
    output_tree: &OutputTree,
    dry_run: bool,
) -> Vec<BatchFile> {
    let mut kept: HashSet<PathBuf> = HashSet::new();
    for name in wanted {
        let finished = output_tree.journal.finished_output(name);
        for (companion, _) in finished
            .into_iter()
            .flat_map(|finished| finished.companions)
        {
            kept.extend(companion.0.ancestors().map(Path::to_owned));
        }
        kept.insert(name.clone());
    }
    let mut files = Vec::new();
    // In reverse, so that a folder's files go before the folder does.
    for name in output_tree.journal.names().iter().rev() {
        // Where the input could not be listed, it may still have the file.
        if kept.contains(name) || tree.errors.iter().any(|error| name.starts_with(&error.0)) {
            continue;
        }
        let file = BatchFile::named(name);
        files.extend(match output_tree.remove(name, dry_run) {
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
