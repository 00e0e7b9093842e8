//! Mirrors a tree, with its binaries rewritten.

mod assign;
mod debug_files;
mod destination;
mod drop_box;
mod fingerprint;
mod folders;
mod journal;
mod leftovers;
mod mirror;
mod old_journal;
mod options;
mod profiles;
mod report;
mod rewriting;
mod schedule;
mod task;
mod tree;

use std::fs::{self, DirBuilder, File};
use std::num::NonZero;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hashbrown::HashMap;

use self::assign::{Assignment, assign};
use self::destination::Destination;
use self::folders::Folders;
use self::journal::Journal;
pub use self::options::{BatchOptions, BatchRule};
pub use self::report::{BatchAction, BatchFile, BatchReport};
use self::task::{Site, Task};
use self::tree::Tree;
use crate::support::error::Error;
use crate::support::files::{OutputFile, with_extension};
use crate::support::progress::{Observer, Phase, Phases, Progress};
use crate::support::threads::in_thread_pool;

const REPORT_VERSION: u32 = 1;

/// Makes the tree at `output` like the one at `input`, with its binaries rewritten.
///
/// A binary is rewritten if it has a profile, or if `rule` turns [`lite`](crate::Options::lite) off or asks for
/// instrumentation. Only what changed since the last run is redone. A file that fails is copied,
/// and is no error of the batch: look for [`BatchAction::Failed`] in the report, and at
/// [`BatchReport::profiles_in_vain`]. No file is replaced or removed unless a batch made it and it has
/// not changed since.
///
/// ```no_run
/// let mut options = relace::BatchOptions::default();
/// options.profiles = Some("profiles".into());
/// let rule = |_: &_| Ok(Some(relace::Options::recommended()));
/// let report = relace::batch("release".as_ref(), "fast".as_ref(), &options, &rule, &|_| {})?;
/// assert!(report.files.iter().all(|file| file.error.is_none()));
/// # Ok::<(), relace::Error>(())
/// ```
pub fn batch(
    input: &Path,
    output: &Path,
    options: &BatchOptions,
    rule: BatchRule,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<BatchReport, Error> {
    run(input, output, options, rule, progress).map_err(Error)
}

fn run(
    input: &Path,
    output: &Path,
    options: &BatchOptions,
    rule: BatchRule,
    progress: Observer,
) -> Result<BatchReport> {
    let start = Instant::now();
    let mut phases = Phases::new(progress);
    let trial = OutputFile::is_discarded(output).then(tempfile::tempdir);
    let trial = (trial.transpose()).context("cannot make a temporary folder")?;
    let trial_tree = trial.as_ref().map(|folder| folder.path().join("tree"));
    let (real_input, output) = locate(input, trial_tree.as_deref().unwrap_or(output))?;
    let tree = phases.run("list files", |_| {
        in_thread_pool(options.threads, || Ok(Tree::list(&real_input)))
    })?;
    let Assignment {
        tasks,
        unused_profiles,
        is_training,
    } = assign(&tree, &real_input, options, rule)?;

    let dry_run = options.dry_run;
    let _lock = (!dry_run).then(|| lock(&output)).transpose()?;
    let state = (options.state.clone()).filter(|_| trial.is_none());
    let state = state.unwrap_or_else(|| with_extension(&output, "relace-state"));
    let journal = Journal::read(state, &output)?;
    let output = &Destination::new(output, journal);
    let folders = Folders::plan(&tree, input, output)?;
    if !dry_run {
        output.journal.save()?;
    }
    let mut files = leftovers::remove(tree.paths(), &tree, output, dry_run);
    if !dry_run {
        folders.open()?;
    }

    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let site = Site {
        input,
        output,
        threads: options.threads.filter(|&it| it > 0).unwrap_or(cores),
        dry_run,
    };
    let budget = options.memory.unwrap_or_else(schedule::default_budget);
    let (done, names) = phases.run("rewrite and copy", |phase| {
        run_tasks(tasks, site, budget, phase)
    });
    files.extend(done);
    if !dry_run {
        let wanted = names.iter().chain(tree.folders.iter().map(|it| &it.0));
        files.extend(leftovers::remove(wanted, &tree, output, false));
    }
    // A trial's folders stay open, so that they can be removed.
    if !dry_run && trial.is_none() {
        files.extend(folders.close());
        output.journal.save()?;
    }
    files.extend((tree.errors.iter()).map(|(name, error)| BatchFile::failed(name, error)));
    files.sort_by(|a, b| a.path.cmp(&b.path));
    let has_profiles = options.profiles.is_some() || files.iter().any(|it| !it.profiles.is_empty());
    Ok(BatchReport {
        version: REPORT_VERSION,
        dry_run,
        profiles_in_vain: has_profiles && !is_training && !files.iter().any(|it| it.uses_profile),
        files,
        unused_profiles,
        seconds: start.elapsed().as_secs_f64(),
    })
}

/// Debug files wait for their binaries, and are copied only under the names that one of those
/// still needs. Returns the outcomes, and all the names that were worked on.
fn run_tasks(
    tasks: Vec<Task>,
    site: Site,
    budget: u64,
    phase: &Phase,
) -> (Vec<BatchFile>, Vec<PathBuf>) {
    let mut owners: HashMap<&Path, Vec<PathBuf>> = HashMap::new();
    for task in &tasks {
        for follower in &task.debug_files.followers {
            (owners.entry(follower.name).or_default()).push(task.name().to_owned());
        }
    }
    let weight = |task: &Task| task.entry.metadata.len();
    let total = tasks.iter().map(weight).fold(0, u64::saturating_add);
    let (mut files, mut names) = (Vec::new(), Vec::new());
    let mut run_all = |tasks: Vec<Task>| {
        names.extend(tasks.iter().flat_map(|task| task.names.clone()));
        let tasks = tasks.into_iter().map(|task| (task.memory(), task));
        files.extend(schedule::run(
            tasks.collect(),
            site.threads,
            budget,
            |task| {
                let report = task.run(site);
                phase.advance(weight(&task), total);
                report
            },
        ));
    };
    let waits = |task: &Task| task.names.iter().any(|it| owners.contains_key(&**it));
    let (mut waiting, first): (Vec<_>, _) = tasks.into_iter().partition(waits);
    run_all(first);
    let is_superseded = |name: &Path| {
        let supersedes = |owner: &PathBuf| {
            let made = site.output.journal.made(owner);
            made.is_some_and(|made| made.superseded.iter().any(|it| it.0 == name))
        };
        owners.get(name).is_some_and(|it| it.iter().all(supersedes))
    };
    waiting.retain_mut(|task| {
        task.names.retain(|name| !is_superseded(name));
        if task.names.is_empty() {
            phase.advance(weight(task), total);
        }
        !task.names.is_empty()
    });
    run_all(waiting);
    (files, names)
}

/// Both tops without symbolic links. The output need not exist yet.
fn locate(input: &Path, output: &Path) -> Result<(PathBuf, PathBuf)> {
    let real_input = input.read_dir().and_then(|_| input.canonicalize());
    let real_input = real_input.with_context(|| format!("cannot list {}", input.display()))?;
    let mut real_output = PathBuf::new();
    for part in std::path::absolute(output)?.components() {
        match part {
            Component::ParentDir => drop(real_output.pop()),
            _ => real_output.push(part),
        }
        real_output = real_output.canonicalize().unwrap_or(real_output);
    }
    ensure!(
        !real_output.starts_with(&real_input) && !real_input.starts_with(&real_output),
        "{} and {} overlap; the output must be a tree of its own",
        input.display(),
        output.display()
    );
    Ok((real_input, real_output))
}

/// Makes the top of the output, and keeps other batches out of it until the file is closed.
fn lock(output: &Path) -> Result<File> {
    let name = output.display();
    // Others get in only when it has its final rights.
    let private = || DirBuilder::new().recursive(true).mode(0o700).create(output);
    let folder = (fs::create_dir_all(output.with_file_name("")).and_then(|()| private()))
        .and_then(|()| File::open(output));
    let folder = folder.with_context(|| format!("cannot make the folder {name}"))?;
    // Some network file systems have no locks.
    let is_taken = matches!(folder.try_lock(), Err(fs::TryLockError::WouldBlock));
    ensure!(!is_taken, "another batch is writing to {name}");
    Ok(folder)
}
