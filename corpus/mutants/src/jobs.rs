//! Rewrites the programs with one mutant on, and judges the outputs.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};

use crate::Verdict;

const REWRITER: &str = "../build/debug/relace";
const SIGXCPU: i32 = 24;

/// One rewrite of one program.
struct Job {
    name: String,
    input: String,
    flags: Vec<String>,
    /// Whether only the faults of the past are tried on it.
    is_for_history: bool,
    /// How the input ends, and what it prints.
    behaviour: (Option<i32>, Vec<u8>),
    /// The mutants whose switches the unmutated rewrite passes.
    reached: BTreeSet<usize>,
    /// The verdict on each output so far, by a hash of it and its certificate.
    seen: HashMap<u64, Verdict>,
}

/// The jobs, and the folder in which they run. Paths are relative to that folder and never vary,
/// because an output records its command line.
pub struct Bench {
    scratch: PathBuf,
    checker: PathBuf,
    jobs: Vec<Job>,
}

/// A command with limits, as a mutant or its output may loop, allocate or print without end.
fn limited(folder: &Path, program: impl AsRef<Path>, cpu_seconds: u32) -> Command {
    let mut command = Command::new("prlimit");
    command
        .arg(format!("--cpu={cpu_seconds}:{}", cpu_seconds + 1))
        .args(["--as=3000000000", "--fsize=100000000", "--core=0"])
        .args(["timeout", "--signal=KILL", "20"])
        .arg(program.as_ref())
        .current_dir(folder)
        .env("RUST_BACKTRACE", "0")
        .stdin(Stdio::null());
    command
}

fn behaviour(folder: &Path, program: &str) -> Result<(Option<i32>, Vec<u8>)> {
    let printed = folder.join("printed");
    let mut command = limited(folder, program, 1);
    command
        .stdout(fs::File::create(&printed)?)
        .stderr(Stdio::null());
    Ok((command.status()?.code(), fs::read(printed)?))
}

impl Job {
    fn rewrite(&self, scratch: &Path, mutant: usize) -> Result<Output> {
        // A mutant may report success and write nothing, so no earlier output may remain.
        fs::remove_dir_all(scratch)?;
        fs::create_dir(scratch)?;
        Ok(limited(scratch, REWRITER, 2)
            .args([&self.input, "-o", "output", "--no-verify", "--no-threads"])
            .args(["--certificate", "certificate"])
            .args(&self.flags)
            .env("RELACE_MUTANT", mutant.to_string())
            .output()?)
    }

    fn judge(&self, scratch: &Path, checker: &Path) -> Result<Verdict> {
        let check = limited(scratch, checker, 10)
            .args([
                "verify",
                &self.input,
                "output",
                "--certificate",
                "certificate",
            ])
            .output()?;
        let behaves = behaviour(scratch, "./output")? == self.behaviour;
        Ok(match (check.status.code(), behaves) {
            (Some(0), true) => Verdict::Harmless,
            (Some(0), false) => Verdict::Missed,
            (Some(1), true) => Verdict::Rejected,
            (Some(1), false) => Verdict::Caught,
            _ => Verdict::CheckerCrashed,
        })
    }
}

fn hash_of_output(scratch: &Path) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    for name in ["output", "certificate"] {
        fs::read(scratch.join(name)).ok()?.hash(&mut hasher);
    }
    Some(hasher.finish())
}

impl Bench {
    /// Reads the file `jobs`, whose lines are `all|history NAME INPUT FLAGS...`, and does each job
    /// with no mutant on.
    pub fn new(folder: &Path, checker: PathBuf) -> Result<Self> {
        let (scratch, mut jobs) = (folder.join("scratch"), Vec::new());
        fs::create_dir_all(&scratch)?;
        for line in fs::read_to_string(folder.join("jobs"))?.lines() {
            let mut words = line.split_whitespace().map(String::from);
            let mut word = || words.next().context("a job lacks a field");
            let (is_for_history, name, input) = (word()? == "history", word()?, word()?);
            let mut job = Job {
                behaviour: behaviour(&scratch, &input)?,
                name,
                input,
                flags: words.collect(),
                is_for_history,
                reached: BTreeSet::new(),
                seen: HashMap::new(),
            };
            ensure!(job.behaviour.0 == Some(42), "{} fails", job.input);
            let log = String::from_utf8(job.rewrite(&scratch, 0)?.stderr)?;
            let reached = log.lines().filter_map(|it| it.strip_prefix("reached "));
            job.reached = reached.map(str::parse).collect::<Result<_, _>>()?;
            let hash = hash_of_output(&scratch).with_context(|| format!("{line}: {log}"))?;
            job.seen.insert(hash, Verdict::Unchanged);
            let verdict = job.judge(&scratch, &checker)?;
            ensure!(
                verdict == Verdict::Harmless,
                "unmutated, {} is {verdict:?}",
                job.name
            );
            jobs.push(job);
        }
        Ok(Self {
            scratch,
            checker,
            jobs,
        })
    }

    /// The gravest verdict on the outputs of `mutant`, and the first job that earned it. Outputs that
    /// fail the trial are kept below `findings`.
    pub fn try_mutant(
        &mut self,
        mutant: usize,
        only_job: Option<&str>,
        findings: &Path,
    ) -> Result<(Verdict, String)> {
        let mut gravest = (Verdict::Unreached, String::new());
        for job in &mut self.jobs {
            let is_wanted = only_job.map_or(!job.is_for_history, |it| it == job.name);
            if !is_wanted || !job.reached.contains(&mutant) {
                continue;
            }
            let status = job.rewrite(&self.scratch, mutant)?.status;
            let verdict = match hash_of_output(&self.scratch).filter(|_| status.success()) {
                None => Verdict::RewriterFailed,
                Some(hash) => match job.seen.get(&hash) {
                    Some(&verdict) => verdict,
                    None => {
                        let verdict = job.judge(&self.scratch, &self.checker)?;
                        *job.seen.entry(hash).or_insert(verdict)
                    }
                },
            };
            if verdict >= Verdict::CheckerCrashed {
                let kept = findings.join(format!("{mutant}-{}", job.name));
                fs::create_dir_all(&kept)?;
                fs::copy(self.scratch.join(&job.input), kept.join("input"))?;
                for name in ["output", "certificate"] {
                    fs::copy(self.scratch.join(name), kept.join(name))?;
                }
            }
            if verdict > gravest.0 {
                gravest = (verdict, job.name.clone());
            }
            // A rewriter that hangs would spend the whole limit again on each further job.
            if status.signal() == Some(SIGXCPU) {
                break;
            }
        }
        Ok(gravest)
    }
}
