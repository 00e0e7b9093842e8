//! `relace optimize`: makes a binary faster in one step, given a command that exercises it.
//!
//! ```text
//! binary --instrument--> copy --run the command--> profile
//! binary + profile --rewrite--> candidate --run the command--> same as with the original?
//!                       ^                                         | no             | yes
//!                       +------ pin the functions at fault -------+          write the output
//! ```
//!
//! A pinned function stays at its address with its code unchanged. Pinning thus cures a function
//! that depends on its own address or bytes in a way that the analysis could not see.
//!
//! Training and checking never modify the user's binary, even for a moment. The output is made from
//! the same input, profile and pins as the candidate that the check accepted, and rewriting is
//! deterministic, so it has the same code.
//!
//! - `training` makes the profile. `check` decides whether a candidate behaves as the original
//!   does, `compare` compares the outputs of runs for it, and `bisect` finds the functions at
//!   fault.
//! - `workload` runs the user's command, with `streams` for its input and output, and
//!   `process_tree` to stop it.
//! - `stand_in` makes the command run a copy in place of the binary, by a private mount from
//!   `system` or else in a `mirror` of the binary's folders.
//! - `scratch` owns the temporary files.
//!
//! This folder builds on the `rewrite`, `convert` and `merge` commands.

mod bisect;
mod check;
mod compare;
mod mirror;
mod process_tree;
mod scratch;
mod stand_in;
mod streams;
mod system;
mod training;
mod workload;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use relace_linker::InputFile;
use tempfile::TempDir;

use self::check::DifferentialCheck;
use self::scratch::{ScratchFolder, explain_full_disk};
use self::stand_in::BinaryStandIn;
use self::streams::StandardInput;
use self::training::TrainingResult;
use self::workload::Workload;
use crate::binary::{Elf, Input};
use crate::commands::merge::Profile;
use crate::commands::rewrite::rewrite_with_config;
use crate::profile::ProfileSource;
use crate::rewrite::config::{Config, Options};
use crate::rewrite::metadata::dwarf;
use crate::rewrite::report::Report;
use crate::support::error::Error;
use crate::support::files::OutputFile;
use crate::support::progress::{Observer, Phases, Progress};

/// How many of the functions at fault a warning names.
const NAMED_CULPRITS: usize = 20;

/// The settings of [`optimize`]. Start from [`OptimizeOptions::default`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OptimizeOptions {
    /// The settings of the final rewrite, apart from its profile, which training supplies. By
    /// default they are [`Options::recommended`].
    pub rewrite: Options,
    /// Where to save the profile, as fdata. It is saved even if the command fails or is stopped.
    pub keep_profile: Option<PathBuf>,
    /// Sample the unchanged binary with `perf record`, in place of instrumenting it.
    pub perf: bool,
    /// Run the command again, with the original and with the result, and pin the functions that make
    /// them differ. It is on by default. Turn it off for a command that must run only once.
    pub check: bool,
    /// Mount the copy over the binary's own path, in a mount namespace that only the command sees,
    /// where the system allows that. It is on by default. For a user without privileges this takes
    /// a user namespace, in which setuid programs have no effect; turn it off if the command needs
    /// one.
    pub namespace: bool,
    /// Setting this, as a signal handler may, ends the training and fails the run.
    pub stop: Arc<AtomicBool>,
}

impl OptimizeOptions {
    /// The [`Progress::phase`] in which the training command runs, and may use the terminal.
    pub const TRAINING_PHASE: &str = "train";
}

impl Default for OptimizeOptions {
    fn default() -> Self {
        Self {
            rewrite: Options {
                dynamic_statistics: true,
                ..Options::recommended()
            },
            keep_profile: None,
            perf: false,
            check: true,
            namespace: true,
            stop: Arc::default(),
        }
    }
}

/// Profiles `binary` while `command` runs, and writes it to `output` laid out for that work.
///
/// In each word of `command`, `{}` stands for the path of an instrumented copy. The copy of a
/// library also comes first on the command's `LD_LIBRARY_PATH`. The command must succeed. Its first
/// run prints to the standard streams, and those of the [check](OptimizeOptions::check) do not.
/// The temporary files are gone when this returns.
///
/// ```no_run
/// let options = relace::OptimizeOptions::default();
/// let command = ["{}", "typical-input.txt"];
/// relace::optimize("app".as_ref(), "app.fast".as_ref(), &command, &options, &|_| {})?;
/// # Ok::<(), relace::Error>(())
/// ```
pub fn optimize(
    binary: &Path,
    output: &Path,
    command: &[impl AsRef<OsStr>],
    options: &OptimizeOptions,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Report, Error> {
    let command: Vec<&OsStr> = command.iter().map(AsRef::as_ref).collect();
    run(binary, output, &command, options, progress).map_err(Error)
}

fn run(
    binary: &Path,
    output: &Path,
    command: &[&OsStr],
    options: &OptimizeOptions,
    progress: Observer,
) -> Result<Report> {
    // Training may take hours, so test now that every output can be written. Nothing is left
    // behind.
    for path in options
        .rewrite
        .address_map
        .iter()
        .chain(&options.rewrite.certificate)
        .chain(&options.keep_profile)
    {
        OutputFile::create(path)?;
    }
    OutputFile::create(output)?;
    let bytes = InputFile::open(binary)?;
    let file = Elf::parse(&bytes).with_context(|| format!("cannot use {}", binary.display()))?;
    if let Some(path) = &options.rewrite.debug_file {
        dwarf::open_separate(path, &file)?;
    }
    let scratch = ScratchFolder::new()?;
    let stand_in = BinaryStandIn::new(binary, &file, command, options.namespace, &scratch)
        .map_err(explain_full_disk)?;
    let input = match options.check {
        true => StandardInput::repeatable(&scratch)
            .context("cannot save the standard input")
            .map_err(explain_full_disk)?,
        false => StandardInput::Inherited,
    };
    let job = OptimizeJob {
        binary,
        bytes: &bytes,
        options,
        scratch: &scratch,
        workload: Workload::new(command, &stand_in, input, &options.stop)?,
        progress,
    };

    job.finish(output).map_err(|error| {
        // A failed run has no report, yet the user must still hear of files that were set aside.
        (stand_in.warnings().into_iter())
            .fold(error, |error, warning| anyhow!("{error:#}; {warning}"))
    })
}

/// What all the steps of one call of [`optimize`] share.
struct OptimizeJob<'a> {
    binary: &'a Path,
    bytes: &'a InputFile,
    options: &'a OptimizeOptions,
    scratch: &'a ScratchFolder,
    workload: Workload<'a>,
    progress: Observer<'a>,
}

/// A rewritten copy of the binary in the temporary folder. It is deleted when this is dropped.
struct TrialBinary {
    path: PathBuf,
    report: Report,
    _folder: TempDir,
}

impl OptimizeJob<'_> {
    /// Trains, checks, and writes the output.
    fn finish(&self, output: &Path) -> Result<Report> {
        let trained = self.train()?;
        let has_counts = !trained.profile.0.is_empty();
        let profile = ProfileSource::Value(&trained.profile.0);
        let mut config = Config::with_profile(&self.options.rewrite, Some(profile));
        config.functions.faulty = trained.culprits;
        let mut warnings =
            (self.pin_until_check_passes(&mut config, trained.time)).map_err(explain_full_disk)?;
        self.workload.ensure_not_stopped()?;
        // The final rewrite opens the binary again, and must find the bytes that were checked.
        self.bytes.ensure_unchanged()?;
        let mut report =
            rewrite_with_config(self.binary, output, &config, self.progress)?.into_report();
        warnings.extend(self.workload.stand_in.warnings());
        if !has_counts {
            warnings
                .push("there is nothing to gain: the command ran no function that can move".into());
        }
        report.warnings.append(&mut warnings);
        Ok(report)
    }

    /// Makes the profile. If the user wants it kept, it is saved as soon as it exists, because it
    /// may have taken hours and a later step may fail.
    fn train(&self) -> Result<TrainingResult> {
        let mut kept = Ok(());
        let mut keep = |profile: &Profile| {
            if let Some(path) = &self.options.keep_profile {
                kept = save(profile, path);
            }
        };
        let trained = match self.options.perf {
            true => training::sample(self, &mut keep),
            false => training::count(self, &mut keep),
        };
        kept.and(trained.map_err(explain_full_disk))
    }

    /// Pins functions in `config` until the binary that it gives passes the check. Returns warnings
    /// that name those functions, and say what the check could not compare.
    fn pin_until_check_passes(
        &self,
        config: &mut Config,
        training_time: Duration,
    ) -> Result<Vec<String>> {
        if !self.options.check {
            return Ok(Vec::new());
        }
        let result = self.rewrite_trial(config, &[])?;
        let mut check =
            self.in_check_phase(|| DifferentialCheck::start(&self.workload, training_time))?;
        // If the original itself does not end in time, there is nothing to compare the result with.
        let difference = match check.first_original().status {
            Some(_) => self.in_check_phase(|| check.judge(&result.path))?,
            None => None,
        };
        if let Some(difference) = &difference {
            let Some(culprits) = self.find_culprits(config, &result, &mut check)? else {
                check.restore_files()?;
                bail!(
                    "the result differs from the original, whichever functions are pinned, so \
                     nothing was written: {difference}; if that is harmless, pass --no-check"
                );
            };
            config.functions.faulty.extend(culprits);
        }
        let mut warnings = check.warnings();
        if !config.functions.faulty.is_empty() {
            let names = self.names(&config.functions.faulty)?;
            let why = difference
                .as_deref()
                .unwrap_or("the training command fails");
            warnings.push(format!("pinned {names} after a check; otherwise {why}"));
        }
        Ok(warnings)
    }

    /// Returns the addresses of functions whose pinning makes `result` pass, or `None` if no
    /// pinning does. The list is empty if the difference turns out to have been chance.
    fn find_culprits(
        &self,
        config: &Config,
        result: &TrialBinary,
        check: &mut DifferentialCheck,
    ) -> Result<Option<Vec<u64>>> {
        let suspects = bisect::suspects(&self.input()?, &result.report);
        let found = bisect::culprits(&suspects, |pinned| {
            let trial = self.rewrite_trial(config, pinned)?;
            self.in_check_phase(|| check.passes(&trial.path))
        })?;
        if check.was_mistaken() {
            check.restore_files()?;
            return Ok(Some(Vec::new()));
        }
        let Some(culprits) = found else {
            return Ok(None);
        };
        // An intermittent fault may have misled the bisection, so its answer gets the full check.
        let cured = self.rewrite_trial(config, &culprits)?;
        let difference = self.in_check_phase(|| check.judge(&cured.path))?;
        Ok(difference.is_none().then_some(culprits))
    }

    /// Rewrites the binary into the temporary folder, as `config` says, and with the functions at
    /// the `pinned` addresses pinned as well.
    fn rewrite_trial(&self, config: &Config, pinned: &[u64]) -> Result<TrialBinary> {
        self.workload.ensure_not_stopped()?;
        let mut config = Config {
            list_functions: self.options.check,
            // None of these changes the code that runs, so a trial does without them.
            address_map: None,
            certificate: None,
            heat_map: false,
            ..config.clone()
        };
        config.functions.faulty.extend(pinned);
        let folder = self.scratch.private_folder()?;
        let path = folder.path().join("copy");
        Ok(TrialBinary {
            report: rewrite_with_config(self.binary, &path, &config, self.progress)
                .map_err(|it| it.0)?
                .report,
            path,
            _folder: folder,
        })
    }

    fn input(&self) -> Result<Input<'_>> {
        Input::read(self.bytes)
    }

    /// Lists the names of the functions at these addresses, for a warning.
    fn names(&self, addresses: &[u64]) -> Result<String> {
        let input = self.input()?;
        let ids = (addresses.iter()).filter_map(|&it| input.functions.containing(it));
        let names = ids.map(|id| String::from_utf8_lossy(&input.name(id)).into_owned());
        let names = Vec::from_iter(names.take(NAMED_CULPRITS)).join(", ");
        Ok(match addresses.len().saturating_sub(NAMED_CULPRITS) {
            0 => names,
            more => format!("{names} and {more} more"),
        })
    }

    fn in_training_phase<T>(&self, work: impl FnOnce() -> T) -> T {
        Phases::new(self.progress).run(OptimizeOptions::TRAINING_PHASE, |_| work())
    }

    fn in_check_phase<T>(&self, work: impl FnOnce() -> T) -> T {
        Phases::new(self.progress).run("check by running", |_| work())
    }
}

fn save(profile: &Profile, path: &Path) -> Result<()> {
    let file = OutputFile::create(path)?;
    (profile
        .write_fdata(file.file())
        .and_then(|()| file.persist()))
    .with_context(|| format!("cannot keep the profile in {}", path.display()))
}
