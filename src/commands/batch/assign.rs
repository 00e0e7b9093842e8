//! Decides which files are rewritten, and by which profiles.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, anyhow};
use hashbrown::HashSet;
use relace_linker::InputFile;

use super::options::{BatchOptions, BatchRule};
use super::profiles::Profiles;
use super::task::Task;
use super::tree::{Entry, Kind, Tree};
use super::{debug_files, drop_box};
use crate::binary::{Elf, check_rewritable};
use crate::rewrite::config::{Instrumentation, Options};

pub(super) struct Assignment<'tree> {
    /// One for each file.
    pub(super) tasks: Vec<Task<'tree>>,
    pub(super) unused_profiles: Vec<String>,
    /// Whether any binary is instrumented.
    pub(super) is_training: bool,
}

pub(super) fn assign<'tree>(
    tree: &'tree Tree,
    top: &'tree Path,
    batch: &BatchOptions,
    rule: BatchRule,
) -> Result<Assignment<'tree>> {
    let debug_files = debug_files::find(tree, top);
    // An unstripped copy of a binary may serve as its debug file.
    let followers = debug_files.iter().flat_map(|it| &it.followers);
    let followers =
        (followers.map(|it| it.entry)).chain(debug_files.iter().flat_map(|it| it.shared));
    let followers: HashSet<_> = followers.map(|entry| &entry.names[0]).collect();
    let mut chosen = Vec::new();
    for entry in &tree.entries {
        let options = (entry.kind != Kind::Other && !followers.contains(&entry.names[0]))
            .then(|| rule(&entry.names));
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
    for ((entry, mut options), debug_files) in chosen.into_iter().zip(debug_files) {
        let mut profiles = known.of(entry);
        used.extend(profiles.clone());
        let is_binary = entry.kind == Kind::Binary;
        if let Some(given) = options.as_ref().and_then(|it| it.profile.clone()) {
            profiles = vec![given];
        }
        if let Some(counters) = options.as_mut().and_then(|it| it.instrumentation.as_mut()) {
            let folder = batch.profiles.as_ref();
            let folder = folder.context("instrumenting a tree needs a folder for its profiles")?;
            if is_binary {
                let name = known.counter_file(entry);
                direct(counters, folder, &name, batch.dry_run).with_context(|| {
                    format!("cannot prepare {} for the counters", folder.display())
                })?;
            }
            profiles.clear();
        }
        let wants_all = |options: &Options| options.lite == Some(false) || is_counting(options);
        let options = options.filter(|it| !profiles.is_empty() || is_binary && wants_all(it));
        if options.is_none() {
            profiles.clear();
        }
        let refusal = options.as_ref().and_then(|_| refusal(entry, top));
        tasks.push(Task {
            entry,
            names: entry.names.clone(),
            options: options.filter(|_| refusal.is_none()),
            profiles,
            debug_files,
            refusal,
        });
    }
    let unused = known.paths().filter(|path| !used.contains(*path));
    Ok(Assignment {
        tasks,
        unused_profiles: unused.map(|it| it.display().to_string()).collect(),
        is_training,
    })
}

/// Has a binary count into the file `name` of the folder of `profiles`, or else of its drop box.
fn direct(
    counters: &mut Instrumentation,
    profiles: &Path,
    name: &Path,
    dry_run: bool,
) -> io::Result<()> {
    let drop_box = drop_box::find_or_make(profiles, dry_run)?;
    counters.file = std::path::absolute(profiles.join(name))?;
    counters.fallback_file = Some(std::path::absolute(drop_box.join(name))?);
    if !dry_run {
        fs::create_dir_all(counters.file.with_file_name(""))?;
        drop_box::make_way(&drop_box, name)?;
    }
    Ok(())
}

/// Why a sound binary must stay as it is. A damaged one is left for its rewrite to fail.
fn refusal(entry: &Entry, top: &Path) -> Option<String> {
    let bytes = InputFile::open(top.join(&entry.names[0])).ok()?;
    let file = Elf::parse(&bytes).ok()?;
    // A checksum file may lie beside any of its names.
    let mut names = entry.names.iter().chain(&entry.aliases);
    let cause = names.find_map(|name| check_rewritable(&file, &top.join(name)).err())?;
    Some(format!("{cause:#}"))
}
