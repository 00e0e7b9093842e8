//! From a binary to a faster binary: instrument, train, lay out, and check the result by running it.

mod bisect;
mod check;
mod command;
mod compare;
mod family;
mod mirror;
mod scratch;
mod stage;
mod streams;
mod system;
mod training;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use relace_linker::InputFile;
use tempfile::TempDir;

use self::check::Check;
use self::command::Workload;
use self::scratch::{Scratch, blame_full_folder};
use self::stage::Stage;
use self::streams::StandardInput;
use self::training::Trained;
use crate::binary::{Elf, Input};
use crate::commands::merge::Profile;
use crate::commands::rewrite::rewrite_as;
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
    /// The settings of the final rewrite, whose profile is filled in. By default, the best layout.
    pub rewrite: Options,
    /// Where to save the profile, as fdata. It is saved even if the command fails or is stopped.
    pub keep_profile: Option<PathBuf>,
    /// Sample the unchanged binary with `perf record`, in place of instrumenting it.
    pub perf: bool,
    /// Run the command again, with the original and with the result, and pin the functions that make
    /// them differ. It is on by default. Turn it off for a command that must run only once.
    pub check: bool,
    /// Give the copy the binary's own path, in a namespace, where the system allows that. It is on by
    /// default. A user without privileges turns it off for a command that needs a setuid program.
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
    // Training may take hours, so a path that cannot be written is found first.
    for path in options
        .rewrite
        .address_map
        .iter()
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
    let scratch = Scratch::new()?;
    let stage = Stage::new(binary, &file, command, options.namespace, &scratch)
        .map_err(blame_full_folder)?;
    let input = match options.check {
        true => StandardInput::repeatable(&scratch)
            .context("cannot save the standard input")
            .map_err(blame_full_folder)?,
        false => StandardInput::Inherited,
    };
    let job = Job {
        binary,
        bytes: &bytes,
        options,
        scratch: &scratch,
        workload: Workload::new(command, &stage, input, &options.stop)?,
        progress,
    };

    job.finish(output).map_err(|error| {
        // The user must hear of files that were set aside, even if there is no report.
        (stage.warnings().into_iter()).fold(error, |error, warning| anyhow!("{error:#}; {warning}"))
    })
}

/// One call of [`optimize`].
struct Job<'a> {
    binary: &'a Path,
    bytes: &'a InputFile,
    options: &'a OptimizeOptions,
    scratch: &'a Scratch,
    workload: Workload<'a>,
    progress: Observer<'a>,
}

/// A rewritten file that lasts as long as this value.
struct Rewritten {
    path: PathBuf,
    report: Report,
    _folder: TempDir,
}

impl Job<'_> {
    fn finish(&self, output: &Path) -> Result<Report> {
        let trained = self.train()?;
        let has_counts = !trained.profile.0.is_empty();
        let profile = ProfileSource::Value(&trained.profile.0);
        let mut layout = Config::with_profile(&self.options.rewrite, Some(profile));
        layout.functions.faulty = trained.culprits;
        let mut warnings =
            (self.settle_layout(&mut layout, trained.time)).map_err(blame_full_folder)?;
        self.workload.check_stop()?;
        // What is written must be what was checked.
        self.bytes.ensure_unchanged()?;
        let mut report = rewrite_as(self.binary, output, &layout, self.progress)?.into_report();
        warnings.extend(self.workload.stage.warnings());
        if !has_counts {
            warnings
                .push("there is nothing to gain: the command ran no function that can move".into());
        }
        report.warnings.append(&mut warnings);
        Ok(report)
    }

    /// Saves the profile as soon as there is one, as it may have taken hours.
    fn train(&self) -> Result<Trained> {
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
        kept.and(trained.map_err(blame_full_folder))
    }

    /// Pins functions in `layout` until its result passes the check. Returns what to say of that.
    fn settle_layout(&self, layout: &mut Config, training_time: Duration) -> Result<Vec<String>> {
        if !self.options.check {
            return Ok(Vec::new());
        }
        let result = self.copy(layout, &[])?;
        let mut check = self.in_check_phase(|| Check::start(&self.workload, training_time))?;
        // If the original never ends, the result has nothing to live up to.
        let difference = match check.first_original().status {
            Some(_) => self.in_check_phase(|| check.judge(&result.path))?,
            None => None,
        };
        if let Some(difference) = &difference {
            let Some(culprits) = self.find_culprits(layout, &result, &mut check)? else {
                check.tidy_up()?;
                bail!(
                    "the result differs from the original, whichever functions are pinned, so \
                     nothing was written: {difference}; if that is harmless, pass --no-check"
                );
            };
            layout.functions.faulty.extend(culprits);
        }
        let mut warnings = check.warnings();
        if !layout.functions.faulty.is_empty() {
            let names = self.names(&layout.functions.faulty)?;
            let why = difference
                .as_deref()
                .unwrap_or("the training command fails");
            warnings.push(format!("pinned {names} after a check; otherwise {why}"));
        }
        Ok(warnings)
    }

    /// The functions whose pinning makes `result` pass.
    fn find_culprits(
        &self,
        layout: &Config,
        result: &Rewritten,
        check: &mut Check,
    ) -> Result<Option<Vec<u64>>> {
        let suspects = bisect::suspects(&self.input()?, &result.report);
        let found = bisect::culprits(&suspects, |pinned| {
            let trial = self.copy(layout, pinned)?;
            self.in_check_phase(|| check.passes(&trial.path))
        })?;
        if check.was_mistaken() {
            check.tidy_up()?;
            return Ok(Some(Vec::new()));
        }
        let Some(culprits) = found else {
            return Ok(None);
        };
        // A fault that comes and goes may have misled the search.
        let cured = self.copy(layout, &culprits)?;
        let difference = self.in_check_phase(|| check.judge(&cured.path))?;
        Ok(difference.is_none().then_some(culprits))
    }

    /// Rewrites the binary into the temporary folder, with more functions pinned.
    fn copy(&self, config: &Config, pinned: &[u64]) -> Result<Rewritten> {
        self.workload.check_stop()?;
        let mut config = Config {
            list_functions: self.options.check,
            // None of these changes what is loaded.
            address_map: None,
            verify: false,
            heat_map: false,
            ..config.clone()
        };
        config.functions.faulty.extend(pinned);
        let folder = self.scratch.private_folder()?;
        let path = folder.path().join("copy");
        Ok(Rewritten {
            report: rewrite_as(self.binary, &path, &config, self.progress)
                .map_err(|it| it.0)?
                .report,
            path,
            _folder: folder,
        })
    }

    fn input(&self) -> Result<Input<'_>> {
        Input::read(self.bytes)
    }

    /// The functions at these addresses, as `-skip-funcs` takes them.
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
