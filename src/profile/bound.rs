//! A profile in the link-time addresses of one binary. `matching/bind.rs` converts between this
//! form and the one that names code by symbol.

use super::{add_count, sum_duplicates};

/// Stands for any address outside the binary. When a profile is bound, the PLT counts as outside.
pub(crate) const OUTSIDE: u64 = u64::MAX;

/// Branches or plain samples whose names have been resolved, but which have not yet been checked
/// against the code.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct BoundProfile {
    /// Sorted by source and then by target, with each pair listed once.
    pub(crate) branches: Vec<BoundBranch>,
    /// Sorted by address, with each address listed once.
    pub(crate) samples: Vec<BoundSample>,
    /// The sum of the profile's counts, including those whose names could not be resolved. Records
    /// that lie wholly outside the binary are left out.
    pub(crate) total_count: u64,
    /// Whether addresses are exact only to the basic block, as in `NamedProfile::translated`.
    pub(crate) translated: bool,
}

/// How often control went from the instruction at `from` to the one at `to`, by a branch, a call or
/// a fall-through. Either end may be [`OUTSIDE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BoundBranch {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) count: u64,
    /// How many of those times the processor mispredicted the branch. Only branch stacks show this.
    pub(crate) mispredicted: u64,
}

impl BoundBranch {
    pub(crate) fn new(from: u64, to: u64, count: u64) -> Self {
        Self {
            from,
            to,
            count,
            mispredicted: 0,
        }
    }

    /// Sorts `branches`, and adds up those with the same source and target.
    pub(crate) fn sum(branches: &mut Vec<Self>) {
        sum_duplicates(
            branches,
            |branch| u128::from(branch.from) << 64 | u128::from(branch.to),
            |sum, branch| {
                add_count(&mut sum.count, branch.count);
                add_count(&mut sum.mispredicted, branch.mispredicted);
            },
        );
    }
}

/// How often a sampling profiler found the program at `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BoundSample {
    pub(crate) address: u64,
    pub(crate) count: u64,
}

impl BoundSample {
    /// Sorts `samples`, and adds up those at the same address.
    pub(crate) fn sum(samples: &mut Vec<Self>) {
        sum_duplicates(
            samples,
            |sample| sample.address,
            |sum, sample| add_count(&mut sum.count, sample.count),
        );
    }
}
