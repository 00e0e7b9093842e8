//! Makes the output tree ready for the files of this run.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use hashbrown::HashSet;

use super::journal::{Journal, Made};
use super::mirror;
use super::report::{BatchAction, BatchFile};
use super::tree::Tree;

/// Removes what earlier runs made and the input has lost, starts the journal and makes the folders.
pub(super) fn prepare(
    tree: &Tree,
    input: &Path,
    output: &Path,
    journal: &mut Journal,
    dry_run: bool,
) -> Result<Vec<BatchFile>> {
    for (name, _) in tree.folders.iter().skip(1) {
        let is_foreign = |name: &Path| {
            let found = fs::symlink_metadata(output.join(name));
            !journal.earlier.contains_key(name) && found.is_ok_and(|it| !it.is_dir())
        };
        ensure!(
            !is_foreign(name),
            "{} stands where a folder belongs, and no batch made it; remove it first",
            output.join(name).display()
        );
    }
    let present: HashSet<&PathBuf> = tree.paths().collect();
    let gone = (journal.earlier.keys()).filter(|name| !present.contains(name));
    let mut gone: Vec<PathBuf> = gone.cloned().collect();
    let made = gone
        .iter()
        .filter_map(|name| journal.earlier[name].as_ref());
    let companions = made.flat_map(Made::companions);
    gone.extend(Vec::from_iter(
        companions.filter(|name| !present.contains(name)),
    ));
    gone.sort();
    let (mut files, mut kept) = (Vec::new(), Vec::new());
    for name in gone.iter().rev() {
        if tree.errors.iter().any(|error| name.starts_with(&error.0)) {
            kept.push(name);
            continue;
        }
        match mirror::remove(output, name, dry_run) {
            Ok(false) => {}
            Ok(true) => files.push(BatchFile {
                path: name.display().to_string(),
                action: BatchAction::Removed,
                ..BatchFile::default()
            }),
            Err(error) => {
                files.push(BatchFile::failed(
                    name,
                    &anyhow!(error).context("cannot remove it"),
                ));
                kept.push(name);
            }
        }
    }
    if !dry_run {
        journal.begin(tree.paths().chain(kept))?;
        for (name, _) in &tree.folders {
            let folder = output.join(name);
            mirror::open_folder(&input.join(name), &folder)
                .with_context(|| format!("cannot make the folder {}", folder.display()))?;
        }
    }
    Ok(files)
}
