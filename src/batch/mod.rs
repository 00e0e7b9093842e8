//! Mirrors a tree, with its binaries rewritten.

mod journal;
mod mirror;
mod profiles;
mod report;
mod schedule;
mod task;
mod tree;

use std::fs::{self, File};
use std::num::NonZero;
use std::path::{Component, Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use hashbrown::{HashMap, HashSet};

use self::journal::Journal;
use self::profiles::Profiles;
pub use self::report::{BatchAction, BatchFile, BatchReport};
use self::task::{Site, Task};
use self::tree::{Kind, Tree};
use crate::progress::{Observer, Phases};
use crate::threads::in_thread_pool;
use crate::{Error, Options, Progress};

const REPORT_VERSION: u32 = 1;

/// The settings of a [`batch`] as a whole. Start from [`BatchOptions::default`] and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BatchOptions {
    /// The folder that profiles are read from, and that instrumented binaries count into.
    pub profiles: Option<PathBuf>,
    /// The file that remembers what was done. Unset, it is `OUTPUT.relace-state`.
    pub state: Option<PathBuf>,
    /// How many files are worked on at once. Unset, one for each core.
    pub threads: Option<usize>,
    /// The bytes of memory that they may need together. Unset, half of what is available.
    pub memory: Option<u64>,
    /// Only report what would be done.
    pub dry_run: bool,
}

/// Gives the settings for the binary that has these names in the tree, or `None` to have it copied.
pub type BatchRule<'a> =
    &'a dyn Fn(&[PathBuf]) -> Result<Option<Options>, Box<dyn std::error::Error + Send + Sync>>;

/// Makes the tree at `output` like the one at `input`, with its binaries rewritten.
///
/// A binary is rewritten if it has a profile, or if `rule` turns [`Options::lite`] off or asks for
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
        files.extend(closed.err().map(|error| failure(name, &error.into())));
    }
    files.extend(tree.errors.iter().map(|(name, error)| failure(name, error)));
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

/// Decides what to do with each file. Also returns the profiles that none has a use for.
fn assign<'tree>(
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

/// Removes what earlier runs made and the input has lost, starts the journal and makes the folders.
fn prepare(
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
                files.push(failure(name, &anyhow!(error).context("cannot remove it")));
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

fn failure(name: &Path, error: &anyhow::Error) -> BatchFile {
    let mut file = BatchFile {
        path: name.display().to_string(),
        ..BatchFile::default()
    };
    file.fail(error);
    file
}
