//! Makes the profile, by running the user's command on an instrumented copy of the binary, or on
//! the original under `perf record`.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use relace_linker::InputFile;

use super::check::DifferentialCheck;
use super::workload::WorkloadRun;
use super::{OptimizeJob, TrialBinary, bisect};
use crate::binary::Elf;
use crate::commands::convert::{ConvertOptions, convert};
use crate::commands::merge::{Profile, merge};
use crate::rewrite::config::{Config, Instrumentation, Options};
use crate::rewrite::runtime::counter_file_size;

/// The time limit is multiplied by this for an instrumented copy, which is several times slower.
const COUNTING_SLOWDOWN: u32 = 4;

pub(super) struct TrainingResult {
    pub(super) profile: Profile,
    /// How long the command took.
    pub(super) time: Duration,
    /// The addresses of the functions that had to be pinned (left unchanged, and so uncounted)
    /// before the command would succeed.
    pub(super) culprits: Vec<u64>,
}

/// Samples the original with `perf`. `keep` is given the profile, even if the command fails.
pub(super) fn sample(job: &OptimizeJob, keep: &mut dyn FnMut(&Profile)) -> Result<TrainingResult> {
    let recording = job.scratch.private("perf.data");
    // Every machine has the `cpu-clock` event, even a virtual one. Without `--no-buildid-cache`,
    // perf would leave copies of the binaries in the home folder.
    let perf = "perf record --quiet --no-buildid-cache -e cpu-clock:u -F 20000 -o";
    let mut wrapper: Vec<&OsStr> = perf.split(' ').map(OsStr::new).collect();
    wrapper.extend([recording.as_os_str(), OsStr::new("--")]);
    let stand_in = job.workload.stand_in;
    let run = job
        .in_training_phase(|| stand_in.with(&stand_in.original, || job.workload.train(&wrapper)));
    let options = ConvertOptions {
        ignore_translation: true,
        ..ConvertOptions::default()
    };
    let profile = convert(job.binary, &recording, &options).map(|it| it.profile);
    profile.iter().for_each(keep);
    job.workload.ensure_not_stopped()?;
    let run = run?;
    if !run.succeeded() || profile.is_err() {
        // perf fails when its file cannot grow, so report a full disk as the cause if there is one.
        job.scratch.ensure_room(1 << 20)?;
    }
    ensure!(run.succeeded(), failure(&run, " or perf"));
    Ok(TrainingResult {
        profile: profile.context("the training command counted nothing")?,
        time: run.time,
        culprits: Vec::new(),
    })
}

/// Runs an instrumented copy. `keep` is given the profile, even if the command fails.
pub(super) fn count(job: &OptimizeJob, keep: &mut dyn FnMut(&Profile)) -> Result<TrainingResult> {
    let instrumented = InstrumentedCopy::new(job, &[])?;
    let run = job.in_training_phase(|| {
        job.workload.stand_in.with(&instrumented.copy.path, || {
            // A process that finds no room for its counter file runs on silently, so test that
            // first.
            job.scratch.ensure_room(instrumented.file_size)?;
            job.workload.train(&[])
        })
    });
    let profile = instrumented.profile(job);
    profile.iter().for_each(&mut *keep);
    job.workload.ensure_not_stopped()?;
    let run = run?;
    if run.succeeded() {
        return Ok(TrainingResult {
            profile: profile?,
            time: run.time,
            culprits: Vec::new(),
        });
    }
    job.scratch.ensure_room(instrumented.file_size)?;
    let retrained = match job.options.check {
        true => train_around_culprits(job, &instrumented, run.time)?,
        false => None,
    };
    let Some(trained) = retrained else {
        return Err(match job.workload.stand_in.is_user_namespace() {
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

/// The instrumented copy is itself a rewritten binary, and may be what made the command fail. If it
/// fails again while the original succeeds, this pins the functions at fault and trains again.
/// Returns `None` if the copy is not to blame.
fn train_around_culprits(
    job: &OptimizeJob,
    failed: &InstrumentedCopy,
    time: Duration,
) -> Result<Option<TrainingResult>> {
    let check = job.in_check_phase(|| DifferentialCheck::start(&job.workload, time))?;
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
        Ok(run(&InstrumentedCopy::new(job, pinned)?.copy.path)?.succeeded())
    })?;
    let Some(culprits) = culprits else {
        // Leave the files that the command writes as the original writes them.
        run(&job.workload.stand_in.original)?;
        bail!(
            "the training command succeeds with the original, and fails with the instrumented copy \
             whichever functions are pinned; --perf trains without a copy"
        );
    };
    let instrumented = InstrumentedCopy::new(job, &culprits)?;
    let last = run(&instrumented.copy.path)?;
    ensure!(last.succeeded(), failure(&last, ""));
    Ok(Some(TrainingResult {
        profile: instrumented.profile(job)?,
        time: last.time,
        culprits,
    }))
}

fn failure(run: &WorkloadRun, or_wrapper: &str) -> anyhow::Error {
    match run.status {
        Some(status) => anyhow!("the training command{or_wrapper} failed, with {status}"),
        None => anyhow!("the training command did not end in time"),
    }
}

/// An instrumented copy of the binary, and the folder into which it writes its counter files.
struct InstrumentedCopy {
    copy: TrialBinary,
    folder: tempfile::TempDir,
    /// The size of one counter file.
    file_size: u64,
}

impl InstrumentedCopy {
    fn new(job: &OptimizeJob, pinned: &[u64]) -> Result<Self> {
        let (folder, wanted) = (job.scratch.drop_box()?, &job.options.rewrite);
        let options = Options {
            instrumentation: Some(Instrumentation {
                file: folder.path().join("run"),
                file_per_process: true,
                ..Instrumentation::default()
            }),
            skip_functions: wanted.skip_functions.clone(),
            only_functions: wanted.only_functions.clone(),
            excluded_ranges: wanted.excluded_ranges.clone(),
            update_debug_sections: wanted.update_debug_sections,
            threads: wanted.threads,
            verify: wanted.verify,
            fail_on_mismatch: wanted.fail_on_mismatch,
            ..Options::default()
        };
        let copy = job.rewrite_trial(&Config::resolve(&options), pinned)?;
        let file_size = counter_file_size(&Elf::parse(&InputFile::open(&copy.path)?)?);
        Ok(Self {
            file_size: file_size.context("the copy does not describe its counters")?,
            copy,
            folder,
        })
    }

    /// Adds up the counter files that the runs have left.
    fn profile(&self, job: &OptimizeJob) -> Result<Profile> {
        // A process that was killed as it started may have left an empty file.
        let has_counts =
            |it: &fs::DirEntry| it.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
        let files = fs::read_dir(self.folder.path())?
            .flatten()
            .filter(has_counts);
        let mut files = Vec::from_iter(files.map(|it| it.path()));
        files.sort();
        // A process creates its counter file as it starts, even if it then runs no instrumented
        // code. So if there is no file, either the disk was full or the copy never ran.
        if !files.is_empty() {
            return Ok(merge(&files)?);
        }
        job.scratch.ensure_room(self.file_size)?;
        let hint = match job.workload.stand_in.is_library {
            true => "; if the program ignores LD_LIBRARY_PATH, start it with `env LD_PRELOAD={}`",
            false => "",
        };
        let name = job.binary.display();
        bail!("the training command counted nothing: it never ran the copy of {name}{hint}")
    }
}
