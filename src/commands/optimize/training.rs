//! Makes the profile, by running the command with counters or under perf.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use relace_linker::InputFile;

use super::check::Check;
use super::command::Run;
use super::{Job, Rewritten, bisect};
use crate::binary::Elf;
use crate::commands::convert::{ConvertOptions, convert};
use crate::commands::merge::{Profile, merge};
use crate::rewrite::config::{Config, Instrumentation, Options};
use crate::rewrite::runtime::counter_file_size;

/// Counters make a program several times slower.
const COUNTING_SLOWDOWN: u32 = 4;

/// What training found.
pub(super) struct Trained {
    pub(super) profile: Profile,
    /// How long the command took.
    pub(super) time: Duration,
    /// The functions that had to be pinned before the command would succeed.
    pub(super) culprits: Vec<u64>,
}

/// Samples the original. `keep` is given the profile, even if the command fails.
pub(super) fn sample(job: &Job, keep: &mut dyn FnMut(&Profile)) -> Result<Trained> {
    let recording = job.scratch.private("perf.data");
    // Every machine has this event. perf's cache of binaries would be left in the home folder.
    let perf = "perf record --quiet --no-buildid-cache -e cpu-clock:u -F 20000 -o";
    let mut wrapper: Vec<&OsStr> = perf.split(' ').map(OsStr::new).collect();
    wrapper.extend([recording.as_os_str(), OsStr::new("--")]);
    let stage = job.workload.stage;
    let run =
        job.in_training_phase(|| stage.with(&stage.original, || job.workload.train(&wrapper)));
    let options = ConvertOptions {
        ignore_translation: true,
        ..ConvertOptions::default()
    };
    let profile = convert(job.binary, &recording, &options).map(|it| it.profile);
    profile.iter().for_each(keep);
    job.workload.check_stop()?;
    let run = run?;
    if !run.succeeded() || profile.is_err() {
        // perf fails when its file cannot grow.
        job.scratch.ensure_room(1 << 20)?;
    }
    ensure!(run.succeeded(), failure(&run, " or perf"));
    Ok(Trained {
        profile: profile.context("the training command counted nothing")?,
        time: run.time,
        culprits: Vec::new(),
    })
}

/// Runs an instrumented copy. `keep` is given the profile, even if the command fails.
pub(super) fn count(job: &Job, keep: &mut dyn FnMut(&Profile)) -> Result<Trained> {
    let counting = Counting::new(job, &[])?;
    let run = job.in_training_phase(|| {
        job.workload.stage.with(&counting.copy.path, || {
            // A process that finds no room for its counters runs on, and says nothing.
            job.scratch.ensure_room(counting.file_size)?;
            job.workload.train(&[])
        })
    });
    let profile = counting.profile(job);
    profile.iter().for_each(&mut *keep);
    job.workload.check_stop()?;
    let run = run?;
    if run.succeeded() {
        return Ok(Trained {
            profile: profile?,
            time: run.time,
            culprits: Vec::new(),
        });
    }
    job.scratch.ensure_room(counting.file_size)?;
    let retrained = match job.options.check {
        true => train_around_culprits(job, &counting, run.time)?,
        false => None,
    };
    let Some(trained) = retrained else {
        return Err(match job.workload.stage.is_user_namespace() {
            true => anyhow!(
                "{}; if it needs a setuid program, such as sudo, pass --no-namespace",
                failure(&run, "")
            ),
            false => failure(&run, ""),
        });
    };
    keep(&trained.profile);
    Ok(trained)
}

/// The instrumented copy is a rewritten file too. If it fails where the original succeeds, this pins
/// the functions at fault and trains again. `None` if the fault is the command's own.
fn train_around_culprits(job: &Job, failed: &Counting, time: Duration) -> Result<Option<Trained>> {
    let check = job.in_check_phase(|| Check::start(&job.workload, time))?;
    if !check.first_original().succeeded() {
        return Ok(None);
    }
    let limit = check.limit() * COUNTING_SLOWDOWN;
    let run = |file: &Path| job.in_check_phase(|| job.workload.repeat(file, limit));
    if run(&failed.copy.path)?.succeeded() {
        return Ok(None);
    }
    let suspects = bisect::suspects(&job.input()?, &failed.copy.report);
    let culprits = bisect::culprits(&suspects, |pinned| {
        Ok(run(&Counting::new(job, pinned)?.copy.path)?.succeeded())
    })?;
    let Some(culprits) = culprits else {
        run(&job.workload.stage.original)?;
        bail!(
            "the training command succeeds with the original, and fails with the instrumented copy \
             whichever functions are pinned; --perf trains without a copy"
        );
    };
    let counting = Counting::new(job, &culprits)?;
    let last = run(&counting.copy.path)?;
    ensure!(last.succeeded(), failure(&last, ""));
    Ok(Some(Trained {
        profile: counting.profile(job)?,
        time: last.time,
        culprits,
    }))
}

fn failure(run: &Run, or_wrapper: &str) -> anyhow::Error {
    match run.status {
        Some(status) => anyhow!("the training command{or_wrapper} failed, with {status}"),
        None => anyhow!("the training command did not end in time"),
    }
}

/// An instrumented copy, and the folder that it counts into.
struct Counting {
    copy: Rewritten,
    folder: tempfile::TempDir,
    file_size: u64,
}

impl Counting {
    fn new(job: &Job, pinned: &[u64]) -> Result<Self> {
        let (folder, layout) = (job.scratch.drop_box()?, &job.options.rewrite);
        let options = Options {
            instrumentation: Some(Instrumentation {
                file: folder.path().join("run"),
                file_per_process: true,
                ..Instrumentation::default()
            }),
            skip_functions: layout.skip_functions.clone(),
            only_functions: layout.only_functions.clone(),
            excluded_ranges: layout.excluded_ranges.clone(),
            update_debug_sections: layout.update_debug_sections,
            threads: layout.threads,
            ..Options::default()
        };
        let copy = job.copy(&Config::resolve(&options), pinned)?;
        let file_size = counter_file_size(&Elf::parse(&InputFile::open(&copy.path)?)?);
        Ok(Self {
            file_size: file_size.context("the copy does not describe its counters")?,
            copy,
            folder,
        })
    }

    fn profile(&self, job: &Job) -> Result<Profile> {
        // A process that was killed as it started may have left an empty file.
        let has_counts =
            |it: &fs::DirEntry| it.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
        let files = fs::read_dir(self.folder.path())?
            .flatten()
            .filter(has_counts);
        let mut files = Vec::from_iter(files.map(|it| it.path()));
        files.sort();
        // A process makes its file as it starts, even if it then runs only code that stays.
        if !files.is_empty() {
            return Ok(merge(&files)?);
        }
        job.scratch.ensure_room(self.file_size)?;
        let hint = match job.workload.stage.is_library {
            true => "; if the program ignores LD_LIBRARY_PATH, start it with `env LD_PRELOAD={}`",
            false => "",
        };
        let name = job.binary.display();
        bail!("the training command counted nothing: it never ran the copy of {name}{hint}")
    }
}
