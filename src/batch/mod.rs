//! Mirrors a tree, with its binaries rewritten.

mod assign;
mod journal;
mod mirror;
mod options;
mod prepare;
mod profiles;
mod report;
mod schedule;
mod task;
mod tree;

use std::fs::{self, File};
use std::num::NonZero;
use std::path::{Component, Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use self::assign::assign;
use self::journal::Journal;
pub use self::options::{BatchOptions, BatchRule};
use self::prepare::prepare;
pub use self::report::{BatchAction, BatchFile, BatchReport};
use self::task::{Site, Task};
use self::tree::Tree;
use crate::progress::{Observer, Phases};
use crate::threads::in_thread_pool;
use crate::{Error, Progress};

const REPORT_VERSION: u32 = 1;

/// Makes the tree at `output` like the one at `input`, with its binaries rewritten.
///
/// A binary is rewritten if it has a profile, or if `rule` turns [`lite`](crate::Options::lite) off or asks for
/// instrumentation. Only what changed since the last run is redone. A file that fails is copied,
/// and is no error of the batch: look for [`BatchAction::Failed`] in the report.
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
    let (real_input, output) = locate(input, output)?;
    let tree = phases.run("list files", |_| {
        in_thread_pool(options.threads, || Ok(Tree::list(&real_input)))
    })?;
    let (tasks, unused_profiles) = assign(&tree, options, rule)?;

    let _lock = (!options.dry_run).then(|| lock(&output)).transpose()?;
    let state = (options.state.clone()).unwrap_or(output.with_added_extension("relace-state"));
    let mut journal = Journal::read(state, &output)?;
    let mut files = prepare(&tree, input, &output, &mut journal, options.dry_run)?;

    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let site = Site {
        input,
        output: &output,
        journal: &journal,
        threads: options.threads.filter(|&it| it > 0).unwrap_or(cores),
        dry_run: options.dry_run,
    };
    let weight = |task: &Task| task.entry.metadata.len();
    let total = tasks.iter().map(weight).fold(0, u64::saturating_add);
    let tasks = tasks.into_iter().map(|task| (task.memory(), task));
    let budget = options.memory.unwrap_or_else(schedule::default_budget);
    files.extend(phases.run("rewrite and copy", |phase| {
        schedule::run(tasks.collect(), site.threads, budget, |task| {
            let report = task.run(site);
            phase.advance(weight(&task), total);
            report
        })
    }));
    let folders = tree
        .folders
        .iter()
        .skip(mirror::is_shared(input, &output).into());
    for (name, like) in folders.rev().filter(|_| !options.dry_run) {
        let closed = mirror::close_folder(&output.join(name), like);
        files.extend(
            closed
                .err()
                .map(|error| BatchFile::failed(name, &error.into())),
        );
    }
    files.extend(
        tree.errors
            .iter()
            .map(|(name, error)| BatchFile::failed(name, error)),
    );
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(BatchReport {
        version: REPORT_VERSION,
        dry_run: options.dry_run,
        files,
        unused_profiles,
        seconds: start.elapsed().as_secs_f64(),
    })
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
    let folder = fs::create_dir_all(output).and_then(|()| File::open(output));
    let folder = folder.with_context(|| format!("cannot make the folder {name}"))?;
    // Some network file systems have no locks.
    let is_taken = matches!(folder.try_lock(), Err(fs::TryLockError::WouldBlock));
    ensure!(!is_taken, "another batch is writing to {name}");
    Ok(folder)
}
