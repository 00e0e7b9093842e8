//! Decides which files are rewritten, and by which profiles.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use hashbrown::{HashMap, HashSet};

use super::options::{BatchOptions, BatchRule};
use super::profiles::Profiles;
use super::task::Task;
use super::tree::{Kind, Tree};
use crate::Options;

/// A task for each file, and the profiles that none has a use for.
pub(super) fn assign<'tree>(
    tree: &'tree Tree,
    batch: &BatchOptions,
    rule: BatchRule,
) -> Result<(Vec<Task<'tree>>, Vec<String>)> {
    let mut chosen = Vec::new();
    for entry in &tree.entries {
        let options = (entry.kind != Kind::Other).then(|| rule(&entry.names));
        let options = options.transpose().map_err(|error| anyhow!(error))?;
        chosen.push((entry, options.flatten()));
    }
    let mut known = Profiles::new(tree);
    let is_counting = |options: &Options| options.instrumentation.is_some();
    let is_training = (chosen.iter().flat_map(|it| &it.1)).any(is_counting);
    if let Some(folder) = (batch.profiles.as_ref()).filter(|it| !is_training || it.exists()) {
        known.add_folder(folder)?;
    }

    let (mut tasks, mut used) = (Vec::new(), HashSet::new());
    for (entry, mut options) in chosen {
        let mut profiles = known.of(entry);
        used.extend(profiles.clone());
        let is_binary = entry.kind == Kind::Binary;
        if let Some(given) = options.as_ref().and_then(|it| it.profile.clone()) {
            profiles = vec![given];
        }
        if let Some(counters) = options.as_mut().and_then(|it| it.instrumentation.as_mut()) {
            let folder = batch.profiles.as_ref();
            let folder = folder.context("instrumenting a tree needs a folder for its profiles")?;
            counters.file = std::path::absolute(folder.join(known.counter_file(entry)))?;
            if let Some(folder) = counters
                .file
                .parent()
                .filter(|_| is_binary && !batch.dry_run)
            {
                fs::create_dir_all(folder)
                    .with_context(|| format!("cannot make the folder {}", folder.display()))?;
            }
            profiles.clear();
        }
        let wants_all = |options: &Options| options.lite == Some(false) || is_counting(options);
        let options = options.filter(|it| !profiles.is_empty() || is_binary && wants_all(it));
        if options.is_none() {
            profiles.clear();
        }
        tasks.push(Task {
            options,
            profiles,
            ..Task::copying(entry)
        });
    }
    adopt_packages(&mut tasks);
    let unused = known.paths().filter(|path| !used.contains(*path));
    Ok((tasks, unused.map(|it| it.display().to_string()).collect()))
}

/// Hands each package of debug information to the rewrite that updates it, lest a copy undo that.
fn adopt_packages(tasks: &mut Vec<Task>) {
    let is_package = |name: &&PathBuf| name.extension().is_some_and(|it| it == "dwp");
    let packages = tasks.iter().filter(|task| task.entry.names.len() == 1);
    let packages = packages
        .filter_map(|task| Some((task.entry.names.first().filter(is_package)?, task.entry)));
    let mut unclaimed: HashMap<&PathBuf, _> = packages.collect();
    let mut claimed = HashSet::new();
    for task in tasks.iter_mut() {
        task.package = (task.package_name()).and_then(|name| unclaimed.remove(&name));
        claimed.extend(task.package.map(|entry| &entry.names[0]));
    }
    tasks.retain(|task| !claimed.contains(&task.entry.names[0]));
}
