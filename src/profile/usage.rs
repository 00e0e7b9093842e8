//! How much of a profile fitted the input.

use serde::Serialize;

/// How much of a profile fitted the input.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ProfileUse {
    /// The sum of all counts in the profile.
    pub total_count: u64,
    /// The sum of the counts that fit the input's code.
    pub used_count: u64,
    /// Functions that have counts.
    pub functions: u64,
    /// Functions whose counts were dropped because they do not fit the code.
    pub stale_functions: u64,
}

impl ProfileUse {
    /// The share of the counts that was used, from 0 to 1.
    pub fn share(&self) -> f64 {
        self.used_count as f64 / self.total_count.max(1) as f64
    }
}
