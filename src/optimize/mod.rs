//! From a binary to a faster binary: instrument, train, merge, lay out.

mod stage;
mod training;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use relace_linker::InputFile;

use self::stage::Stage;
use self::training::Training;
use crate::input::Elf;
use crate::metadata::dwarf;
use crate::output::OutputFile;
use crate::progress::{Observer, Phases};
use crate::{
    ConvertOptions, Error, Instrumentation, Options, Profile, Progress, Report, convert, merge,
    rewrite,
};

/// The settings of [`optimize`]. Start from [`OptimizeOptions::default`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OptimizeOptions {
    /// The settings of the final rewrite, whose profile is filled in. By default, the best layout.
    pub rewrite: Options,
    /// Where to save the profile, as fdata.
    pub keep_profile: Option<PathBuf>,
    /// Sample the unchanged binary with `perf record`, in place of instrumenting it.
    pub perf: bool,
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
            stop: Arc::default(),
        }
    }
}

/// Profiles `binary` while `command` runs, and writes it to `output` laid out for that work.
///
/// In each word of `command`, `{}` stands for the path of an instrumented copy. The copy of a
/// library also comes first on the command's `LD_LIBRARY_PATH`. The command inherits the standard
/// streams, and must succeed. The temporary files are gone when this returns.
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
        .as_deref()
        .into_iter()
        .chain([output])
    {
        OutputFile::create(path)?;
    }
    let kept = options
        .keep_profile
        .as_deref()
        .map(OutputFile::create)
        .transpose()?;
    let stage = Stage::new(binary)?;
    if let Some(path) = &options.rewrite.debug_file {
        dwarf::open_separate(path, &Elf::parse(&InputFile::open(binary)?)?)?;
    }
    let training = Training::new(command, &stage, &options.stop)?;
    let profile = if options.perf {
        sample(binary, &stage, &training, progress)?
    } else {
        count(binary, &stage, &training, &options.rewrite, progress)?
    };

    let mut text = Vec::new();
    profile.write_fdata(&mut text)?;
    if let Some(file) = kept {
        file.write_at(0, &text).context("cannot keep the profile")?;
        file.commit(0o644)?;
    }
    let path = stage.scratch("profile.fdata");
    fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    training.check_stop()?;
    let options = Options {
        profile: Some(path),
        ..options.rewrite.clone()
    };
    Ok(rewrite(binary, output, &options, progress)?)
}

fn count(
    binary: &Path,
    stage: &Stage,
    training: &Training,
    layout: &Options,
    progress: Observer,
) -> Result<Profile> {
    let folder = stage.scratch("counts");
    fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let options = Options {
        instrumentation: Some(Instrumentation {
            file: folder.join("run"),
            file_per_process: true,
            ..Instrumentation::default()
        }),
        skip_functions: layout.skip_functions.clone(),
        only_functions: layout.only_functions.clone(),
        excluded_ranges: layout.excluded_ranges.clone(),
        threads: layout.threads,
        ..Options::default()
    };
    rewrite(binary, &stage.copy, &options, progress)?;
    Phases::new(progress).run(OptimizeOptions::TRAINING_PHASE, |_| training.run(&[]))?;

    let nothing = || {
        let hint = if stage.is_library {
            "; if the program ignores LD_LIBRARY_PATH, start it with `env LD_PRELOAD={}`"
        } else {
            ""
        };
        let name = binary.display();
        format!("the training command counted nothing: it never ran the copy of {name}{hint}")
    };
    ensure!(fs::read_dir(&folder)?.next().is_some(), nothing());
    let profile = merge(&[folder])?;
    ensure!(!profile.0.is_empty(), nothing());
    Ok(profile)
}

fn sample(
    binary: &Path,
    stage: &Stage,
    training: &Training,
    progress: Observer,
) -> Result<Profile> {
    stage.link_original()?;
    let recording = stage.scratch("perf.data");
    // Every machine has this event. perf's cache of binaries would be left in the home folder.
    let perf = "perf record --quiet --no-buildid-cache -e cpu-clock:u -F 20000 -o";
    let mut wrapper: Vec<&OsStr> = perf.split(' ').map(OsStr::new).collect();
    wrapper.extend([recording.as_os_str(), OsStr::new("--")]);
    Phases::new(progress).run(OptimizeOptions::TRAINING_PHASE, |_| training.run(&wrapper))?;
    let options = ConvertOptions {
        ignore_translation: true,
        ..ConvertOptions::default()
    };
    let conversion = convert(binary, &recording, &options);
    Ok(conversion
        .context("the training command counted nothing")?
        .profile)
}
