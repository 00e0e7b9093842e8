//! Judges a rewritten file by running the command with it, and with the original.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::command::{Run, Workload};
use super::compare::{difference, ending, status_difference, unstable_parts};

/// A run hangs if it takes so many times as long as the original, and [`SLACK`] on top.
const SLOWDOWN: u32 = 5;
const SLACK: Duration = Duration::from_secs(2);
/// Random words agree by chance for a while. What is stable is taken to be known once so many runs of
/// the original in a row have shown nothing new. That also covers a command whose runs take turns.
const QUIET_RUNS: u32 = 3;
/// The runs of the original that are remembered. Each may hold megabytes of output.
const MOST_ORIGINALS: usize = 24;

pub(super) struct Check<'a> {
    workload: &'a Workload<'a>,
    /// How long the original may take.
    patience: Duration,
    originals: Vec<Run>,
    /// The last run that was accepted.
    accepted: Option<Run>,
    /// The first run that was rejected for certain.
    rejected: Option<Run>,
    /// Whether the original's output never settled, so that only its status can be compared.
    is_erratic: bool,
    /// Whether one file gave the original's output in one run, and not in another.
    saw_noise: bool,
    /// Whether the files that the command writes are now those of a run that went wrong.
    is_spoilt: bool,
}

impl<'a> Check<'a> {
    /// Runs the original for the first time.
    pub(super) fn start(workload: &'a Workload<'a>, training_time: Duration) -> Result<Self> {
        let mut check = Self {
            workload,
            patience: (training_time + SLACK) * SLOWDOWN,
            originals: Vec::new(),
            accepted: None,
            rejected: None,
            is_erratic: false,
            saw_noise: false,
            is_spoilt: false,
        };
        check.run_original().map(|_| check)
    }

    pub(super) fn first_original(&self) -> &Run {
        &self.originals[0]
    }

    /// How long a rewritten file may take.
    pub(super) fn limit(&self) -> Duration {
        let ended = self.originals.iter().filter(|it| it.status.is_some());
        ended.map(|it| it.time).max().unwrap_or_default() * SLOWDOWN + SLACK
    }

    /// How `file` differs from the original, if it does so for certain.
    pub(super) fn judge(&mut self, file: &Path) -> Result<Option<String>> {
        let first = self.workload.repeat(file, self.limit())?;
        let (mut quiet, mut runs) = (0, 0);
        while quiet < QUIET_RUNS && !self.is_erratic && self.difference(&first).is_some() {
            quiet = if self.run_original()? { quiet + 1 } else { 0 };
            runs += 1;
            self.is_erratic = runs == MOST_ORIGINALS;
        }
        if self.difference(&first).is_none() {
            return Ok(self.accept(first));
        }
        // The machine may have been busy, so a hang gets more time.
        let second = self.workload.repeat(file, self.limit() * 2)?;
        self.run_original()?;
        if let Some(found) = self.difference(&second) {
            self.rejected.get_or_insert(second);
            return Ok(Some(found));
        }
        // Output may vary too seldom for the original to show it. A crash is never excused.
        let crash = status_difference(&self.originals, &first).filter(|_| first.status.is_some());
        self.saw_noise |= crash.is_none() && first.status.is_some();
        Ok(crash.or_else(|| self.accept(second)))
    }

    /// Whether `file` does as the original does, judged more quickly, for the steps of a search.
    pub(super) fn passes(&mut self, file: &Path) -> Result<bool> {
        let run = self.workload.repeat(file, self.limit())?;
        let passes = |check: &Self| check.difference(&run).is_none();
        self.is_spoilt = !passes(self);
        // A clock may have moved on since the original last ran.
        if self.is_spoilt && run.status.is_some() {
            self.run_original()?;
        }
        Ok(passes(self))
    }

    /// Whether the original has since shown that the rejected run differed only by chance.
    pub(super) fn was_mistaken(&self) -> bool {
        (self.rejected.as_ref()).is_some_and(|run| self.difference(run).is_none())
    }

    /// Leaves the files that the command writes as the original writes them.
    pub(super) fn tidy_up(&mut self) -> Result<()> {
        match self.is_spoilt {
            true => self.run_original().map(drop),
            false => Ok(()),
        }
    }

    /// What the check could not compare.
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if let Some(failed) = self.originals.iter().find(|it| !it.succeeded()) {
            warnings.push(format!(
                "the command {} when it is run again with the original, so it checks little or \
                 nothing of the result",
                ending(failed.status)
            ));
        }
        let mut parts = unstable_parts(self.originals.iter().chain(&self.accepted));
        if parts.is_empty() && self.saw_noise {
            parts.push("output");
        }
        if !parts.is_empty() {
            warnings.push(format!(
                "the command differs from run to run in its {}, so the check compared only what is \
                 stable",
                parts.join(" and ")
            ));
        }
        warnings
    }

    fn accept(&mut self, run: Run) -> Option<String> {
        (self.accepted, self.is_spoilt) = (Some(run), false);
        None
    }

    fn difference(&self, run: &Run) -> Option<String> {
        match self.is_erratic {
            true => status_difference(&self.originals, run),
            false => difference(&self.originals, run),
        }
    }

    /// Returns whether the run agrees with all that seemed stable before it.
    fn run_original(&mut self) -> Result<bool> {
        let run = (self.workload).repeat(&self.workload.stage.original, self.patience)?;
        self.is_spoilt = false;
        let agrees = !self.originals.is_empty() && self.difference(&run).is_none();
        let is_known = |it: &Run| it.status == run.status && it.output == run.output;
        if !self.originals.iter().any(is_known) {
            self.originals.truncate(MOST_ORIGINALS - 1);
            self.originals.push(run);
        }
        Ok(agrees)
    }
}
