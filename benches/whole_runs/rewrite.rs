//! The jobs of both rewriters. Each is done once, when a part first needs its result.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use relace_harness::cost;
use relace_harness::process::succeed;
use relace_harness::relace::{
    ALL_PASSES, BEST_LAYOUT, FULL_JOB, OLD_TEXT, Relace, Report, WORST_LAYOUT, instrumenting,
};

use crate::subject::{Name, Subject, Workload};

pub struct Bench {
    pub relace: Relace,
    pub scratch: PathBuf,
    pub rounds: u32,
    /// Whether to leave out BOLT's tools.
    pub alone: bool,
    /// A profile from elsewhere, to compare ours with.
    pub other_profile: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug)]
pub enum Job {
    /// The best layout, from the counts of the training workload.
    Hot,
    /// The same, with `-use-old-text`.
    InPlace,
    /// The same, with every pass, `-use-old-text` and `--verify`.
    Passes,
    /// The same, with `-hugify`.
    HugePages,
    /// The same, with `-enable-bat`.
    Translatable,
    /// The same, from plain samples.
    Sampled,
    /// The same, from plain samples of the translatable output.
    Resampled,
    /// The same, from the profile that the command line names.
    OtherProfile,
    Full,
    /// The hot job without the proof.
    HotUnchecked,
    /// The full job without the proof.
    FullUnchecked,
    Worst,
    Instrument,
    /// Turns a recording of the training workload into a profile.
    Convert,
}

#[derive(Clone, Copy, Debug)]
pub enum Tool {
    Relace,
    Bolt,
}

impl Bench {
    pub fn has_peer(&self, subject: &Subject) -> bool {
        // On a million functions the peer needs more memory than most machines have.
        !self.alone && !subject.is_stock && subject.name != Name::Million
    }

    /// The result of `job`, which is done now unless an earlier part did it.
    pub fn output(&self, tool: Tool, subject: &Subject, job: Job) -> Result<PathBuf> {
        let path = self.output_path(tool, subject, job);
        if !path.exists() {
            succeed(&mut self.command(tool, subject, job)?)?;
        }
        Ok(path)
    }

    /// Does `job` for its report.
    pub fn report(&self, subject: &Subject, job: Job) -> Result<Report> {
        let path = self.scratch.join("report.json");
        succeed(
            self.command(Tool::Relace, subject, job)?
                .arg("--report")
                .arg(&path),
        )?;
        Report::read(&path)
    }

    pub fn output_path(&self, tool: Tool, subject: &Subject, job: Job) -> PathBuf {
        self.scratch
            .join(format!("{}-{job:?}-{tool:?}", subject.title))
    }

    pub fn command(&self, tool: Tool, subject: &Subject, job: Job) -> Result<Command> {
        let mut command = Command::new(match (tool, job) {
            (Tool::Relace, Job::Convert) => self.alias("perf2bolt")?,
            (Tool::Relace, _) => self.relace.path.clone(),
            (Tool::Bolt, Job::Convert) => "perf2bolt-22".into(),
            (Tool::Bolt, _) => "llvm-bolt-22".into(),
        });
        command
            .arg(&subject.input)
            .arg("-o")
            .arg(self.output_path(tool, subject, job));
        self.add_flags(&mut command, tool, subject, job)?;
        if matches!(tool, Tool::Relace) && !matches!(job, Job::Convert) {
            command.arg("--time");
        }
        Ok(command)
    }

    pub fn add_flags(
        &self,
        command: &mut Command,
        tool: Tool,
        subject: &Subject,
        job: Job,
    ) -> Result<()> {
        match job {
            Job::Hot | Job::InPlace | Job::HugePages | Job::Translatable => command
                .args(BEST_LAYOUT)
                .args(matches!(job, Job::InPlace).then_some(OLD_TEXT))
                .args(matches!(job, Job::HugePages).then_some("-hugify"))
                .args(matches!(job, Job::Translatable).then_some("-enable-bat"))
                .arg("-data")
                .arg(self.profile(tool, subject)?),
            Job::HotUnchecked => {
                self.add_flags(command, tool, subject, Job::Hot)?;
                command.arg("--no-verify")
            }
            Job::Passes => {
                self.add_flags(command, tool, subject, Job::InPlace)?;
                command
                    .args(ALL_PASSES)
                    .args(["-split-strategy=cdsplit", "--verify"])
            }
            Job::Sampled => {
                let profile = self.output(tool, subject, Job::Convert)?;
                command.args(BEST_LAYOUT).arg("-data").arg(profile)
            }
            Job::Resampled => command
                .args(BEST_LAYOUT)
                .arg("-data")
                .arg(self.translated_samples(subject)?),
            Job::OtherProfile => command
                .args(BEST_LAYOUT)
                .arg("-data")
                .args(&self.other_profile),
            Job::Full => command.args(FULL_JOB),
            Job::FullUnchecked => command.args(FULL_JOB).arg("--no-verify"),
            Job::Worst => command.args(WORST_LAYOUT),
            Job::Instrument => command
                .args(instrumenting(
                    &self.counts_folder(tool, subject)?.join("counts"),
                ))
                .arg("-instrumentation-file-append-pid"),
            Job::Convert => {
                command
                    .args(["-ba", "-p"])
                    .arg(self.recording(subject, &subject.input, "perf")?)
            }
        };
        Ok(())
    }

    /// Relace under the name of one of BOLT's tools, as a pipeline made for those would start it.
    fn alias(&self, name: &str) -> Result<PathBuf> {
        let path = self.scratch.join(name);
        if !path.exists() {
            std::os::unix::fs::symlink(&self.relace.path, &path)?;
        }
        Ok(path)
    }

    fn counts_folder(&self, tool: Tool, subject: &Subject) -> Result<PathBuf> {
        let path = self
            .scratch
            .join(format!("{}-{tool:?}-counts", subject.title));
        fs::create_dir_all(&path)?;
        Ok(path)
    }

    /// The counts of the training workload, by the steps of CPython's build.
    /// llvm-bolt takes minutes to instrument libLLVM, so there it gets ours.
    fn profile(&self, tool: Tool, subject: &Subject) -> Result<PathBuf> {
        let tool = if subject.is_compiler() {
            Tool::Relace
        } else {
            tool
        };
        let path = self
            .scratch
            .join(format!("{}-{tool:?}.fdata", subject.title));
        if !path.exists() {
            let instrumented = self.output(tool, subject, Job::Instrument)?;
            let folder = subject.install(&instrumented, &self.scratch)?;
            // An earlier part may have counted the other workload.
            fs::remove_dir_all(self.counts_folder(tool, subject)?)?;
            let counts = self.counts_folder(tool, subject)?;
            succeed(&mut subject.command(folder.path(), Workload::Training))?;
            let mut merge = Command::new(match tool {
                Tool::Relace => self.alias("merge-fdata")?,
                Tool::Bolt => "merge-fdata-22".into(),
            });
            for entry in fs::read_dir(counts)? {
                merge.arg(entry?.path());
            }
            fs::write(&path, succeed(&mut merge)?.stdout)?;
        }
        Ok(path)
    }

    /// A profile of the input, from plain samples of an optimised file.
    fn translated_samples(&self, subject: &Subject) -> Result<PathBuf> {
        let optimised = self.output(Tool::Relace, subject, Job::Translatable)?;
        let recording = self.recording(subject, &optimised, "optimised.perf")?;
        let path = recording.with_extension("fdata");
        let mut convert = Command::new(&self.relace.path);
        convert
            .arg("convert")
            .arg(optimised)
            .arg("-p")
            .arg(recording);
        succeed(convert.arg("-o").arg(&path))?;
        Ok(path)
    }

    /// Plain samples of the training workload on `file`.
    fn recording(&self, subject: &Subject, file: &Path, extension: &str) -> Result<PathBuf> {
        let path = self.scratch.join(subject.title).with_extension(extension);
        if !path.exists() {
            let folder = subject.install(file, &self.scratch)?;
            let mut perf = Command::new("perf");
            perf.args([
                "record",
                "--no-buildid-cache",
                "-e",
                "cpu-clock",
                "-F",
                "20000",
                "-o",
            ]);
            perf.arg(&path);
            succeed(cost::wrap(
                &mut perf,
                &subject.command(folder.path(), Workload::Training),
            ))?;
        }
        Ok(path)
    }
}
