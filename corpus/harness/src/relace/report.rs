//! Reads the JSON report.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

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
    /// What the checker established, unless it was turned off.
    pub proof: Option<Proof>,
    /// Each function.
    pub functions: Vec<Function>,
}

/// How much of the moved code was proved.
#[derive(Debug, Deserialize)]
pub struct Proof {
    /// The code that needed no assumption.
    pub proved: CodeSize,
    /// The code that needed any.
    pub assumed: CodeSize,
    /// The code that rests on each assumption.
    pub assumptions: BTreeMap<String, CodeSize>,
    /// The mismatches for which functions were pinned.
    pub rejected: Vec<String>,
}

/// An amount of the input's code.
#[derive(Debug, Deserialize)]
pub struct CodeSize {
    /// Its size.
    pub bytes: u64,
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
    /// Reads the file that `--report` wrote. A function that failed its proof is an error.
    pub fn read(path: &Path) -> Result<Self> {
        let report: Self = serde_json::from_slice(&fs::read(path)?)?;
        let rejected = report.proof.as_ref().map_or(&[][..], |it| &it.rejected);
        ensure!(
            rejected.is_empty(),
            "the checker rejected the first attempt: {rejected:#?}"
        );
        Ok(report)
    }

    /// The function that holds `address` in the input.
    pub fn function_at(&self, address: u64) -> Result<&Function> {
        let holds = |it: &&Function| (it.address..it.address + it.size.max(1)).contains(&address);
        let found = self.functions.iter().rfind(holds);
        found.with_context(|| format!("the report has no function at {address:#x}"))
    }
}
