//! Turns failures to update debug information into warnings.

use crate::rewrite::warning::Warning;

const SHOWN_PROBLEMS: usize = 10;

/// Collects what could not be updated. A build whose `.dwo` files are gone has thousands of
/// problems, so only the first few are shown and the rest are counted.
#[derive(Default)]
pub(super) struct DwarfProblems {
    shown: Vec<String>,
    others: usize,
}

impl DwarfProblems {
    pub(super) fn add(&mut self, problem: String) {
        match self.shown.len() < SHOWN_PROBLEMS {
            true => self.shown.push(format!("debug information: {problem}")),
            false => self.others += 1,
        }
    }

    pub(super) fn into_warnings(mut self) -> Vec<Warning> {
        if self.others > 0 {
            (self.shown).push(format!(
                "debug information: {} more such problems",
                self.others
            ));
        }
        self.shown
            .into_iter()
            .map(Warning::DebugInformation)
            .collect()
    }
}
