//! Runs the `relace` command and reads its JSON report.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::process::{command, stdout_of, succeed};

/// The layout that users want, given a profile.
pub const BEST_LAYOUT: &[&str] = &[
    "-reorder-blocks=ext-tsp",
    "-reorder-functions=cdsort",
    "-split-functions",
    "-split-all-cold",
    "-split-eh",
];

/// The layout that is most likely to expose a mistake.
pub const WORST_LAYOUT: &[&str] = &[
    "-lite=0",
    "-reorder-blocks=reverse",
    "-split-functions",
    "-split-strategy=all",
    "-split-eh",
    "-trap-old-code",
];

/// Every pass, in BOLT's spelling.
pub const ALL_PASSES: &[&str] = &[
    "-icf",
    "-indirect-call-promotion=all",
    "-inline-all",
    "-jump-tables=move",
    "-plt=all",
    "-simplify-conditional-tail-calls",
    "-peepholes=all",
    "-shorten-instructions",
    "-keep-nops=0",
    "-loop-inversion-opt",
    "-tail-duplication=moderate",
    "-align-blocks",
];

/// Every function is rewritten as it stands.
pub const FULL_JOB: &[&str] = &["-lite=0"];

/// New code goes where old code was.
pub const OLD_TEXT: &str = "-use-old-text";

/// The variable that names an instrumented program's counter file at run time.
pub const PROFILE_VARIABLE: &str = "RELACE_PROFILE";

/// The flags that add counters, which go to the file `counts`.
pub fn instrumenting(counts: &Path) -> Vec<String> {
    let file = format!("-instrumentation-file={}", counts.display());
    vec!["-instrument".into(), file]
}

/// The command under test.
#[derive(Clone, Debug)]
pub struct Relace {
    /// Where it is.
    pub path: PathBuf,
}

impl Relace {
    /// The command that `RELACE` names, or else the one that Cargo `built`.
    pub fn locate(built: Option<&str>) -> Result<Self> {
        let path = env::var_os("RELACE").or(built.map(Into::into));
        let path = path.context("Cargo built no relace, and RELACE is not set")?;
        Ok(Self { path: path.into() })
    }

    /// The command line `relace INPUT -o OUTPUT`.
    pub fn command(&self, input: &Path, output: &Path) -> Command {
        let mut command = command(&self.path);
        command.arg(input).arg("-o").arg(output);
        command
    }

    /// Rewrites `input`, and keeps the report beside `output`.
    pub fn rewrite(
        &self,
        input: &Path,
        output: &Path,
        flags: &[impl AsRef<OsStr>],
    ) -> Result<Report> {
        let report = output.with_added_extension("json");
        let mut command = self.command(input, output);
        succeed(command.arg("--report").arg(&report).args(flags))?;
        Report::read(&report)
    }

    /// The sum of the profiles at `paths`, as fdata.
    pub fn merge(&self, paths: &[impl AsRef<OsStr>]) -> Result<String> {
        stdout_of(command(&self.path).arg("merge").args(paths))
    }
}

/// The parts of the JSON report that tests read.
#[derive(Debug, Deserialize)]
pub struct Report {
    /// Every function that was found.
    pub total: Tally,
    /// Functions that have a new body.
    pub moved: Tally,
    /// Functions that had to stay, by reason.
    pub pinned: BTreeMap<String, Tally>,
    /// Bytes of new code that lie where old code was.
    pub reused_bytes: u64,
    /// How much of the profile fitted the input.
    pub profile: Option<ProfileUse>,
    /// How many changes each pass made.
    pub changes: BTreeMap<String, u64>,
    /// Each function.
    pub functions: Vec<Function>,
}

/// How much of a profile fitted the input.
#[derive(Debug, Deserialize)]
pub struct ProfileUse {
    /// The sum of all its counts.
    pub total_count: u64,
    /// The sum of those that fit.
    pub used_count: u64,
    /// Functions whose counts were dropped.
    pub stale_functions: u64,
}

/// A number of functions and their size.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Tally {
    /// How many functions.
    pub functions: u64,
    /// Their bytes of code.
    pub bytes: u64,
}

/// What became of one function.
#[derive(Debug, Deserialize)]
pub struct Function {
    /// One of its names.
    pub name: String,
    /// Where it starts in the input.
    pub address: u64,
    /// Its size in the input.
    pub size: u64,
    /// What was done with it.
    pub fate: String,
    /// Why it was pinned.
    pub reason: Option<String>,
    /// Where its new body starts.
    pub output_address: Option<u64>,
    /// How many fragments its new body has.
    pub fragments: u32,
    /// How often the profile saw it entered.
    pub count: u64,
}

impl Report {
    /// Reads the file that `--report` wrote.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    }

    /// The function that holds `address` in the input.
    pub fn function_at(&self, address: u64) -> Result<&Function> {
        let holds = |it: &&Function| (it.address..it.address + it.size.max(1)).contains(&address);
        let found = self.functions.iter().rfind(holds);
        found.with_context(|| format!("the report has no function at {address:#x}"))
    }
}
