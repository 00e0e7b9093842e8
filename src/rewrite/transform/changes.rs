//! Counts what the passes change, for the report.

use std::collections::BTreeMap;

use crate::rewrite::config::Pass;

/// How many changes each pass has made.
#[derive(Clone, Copy, Default)]
pub(crate) struct PassChanges([u64; Pass::ALL.len()]);

impl PassChanges {
    pub(crate) fn note(&mut self, pass: Pass, count: u64) {
        self.0[pass as usize] += count;
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for &pass in Pass::ALL {
            self.note(pass, other.0[pass as usize]);
        }
    }

    /// The counts of the passes that changed anything.
    pub(crate) fn by_pass(&self) -> BTreeMap<Pass, u64> {
        let counts = Pass::ALL.iter().map(|&pass| (pass, self.0[pass as usize]));
        counts.filter(|&(_, count)| count > 0).collect()
    }
}
