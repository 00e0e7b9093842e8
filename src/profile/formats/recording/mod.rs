//! What a sampling profiler saw, as addresses of one binary.

mod container;
mod mappings;
mod perf;
mod preaggregated;
mod sample;

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use hashbrown::HashMap;

use super::text;
use crate::profile::{BoundBranch, OUTSIDE, Sample};

const PERF_MAGIC: &[u8] = b"PERFILE2";

pub(crate) fn is_recording(file: &[u8]) -> bool {
    file.starts_with(PERF_MAGIC)
        || matches!(text::content(file), [kind, b' ' | b'\t', ..] if b"BFfrTRSE".contains(kind))
}

/// The binary whose share of a recording is wanted.
#[derive(Clone, Debug)]
pub(crate) struct Target<'a> {
    pub(crate) path: &'a Path,
    pub(crate) build_id: Option<&'a [u8]>,
    /// Whether a file of the same name counts, whatever its build id.
    pub(crate) ignores_build_id: bool,
    /// The file offsets of each loaded segment, and the link-time address of the first.
    pub(crate) segments: Vec<(Range<u64>, u64)>,
    pub(crate) position_independent: bool,
}

impl Target<'_> {
    fn holds(&self, address: u64) -> bool {
        let holds = |(offsets, start): &(Range<u64>, u64)| {
            address
                .checked_sub(*start)
                .is_some_and(|within| within < offsets.end - offsets.start)
        };
        self.segments.iter().any(holds)
    }

    fn address_at(&self, offset: u64) -> Option<u64> {
        let (offsets, start) = self
            .segments
            .iter()
            .find(|(offsets, _)| offsets.contains(&offset))?;
        start.checked_add(offset - offsets.start)
    }

    /// perf keeps 20 bytes of an id, and older versions pad a shorter one with zeros.
    pub(crate) fn has_build_id(&self, recorded: &[u8]) -> bool {
        let padded =
            |id: &[u8]| -> [u8; 20] { std::array::from_fn(|at| id.get(at).copied().unwrap_or(0)) };
        self.build_id
            .is_some_and(|id| padded(id) == padded(recorded))
    }
}

/// Code that ran from `start` to the instruction at `end` with no branch taken.
///
/// A run that is known to follow a return starts one byte early, inside the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FallThrough {
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) count: u64,
}

/// Each list is sorted by link-time address, with duplicates summed.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Recording {
    /// Filled from perf's samples whether or not they have branch stacks.
    pub(crate) samples: Vec<Sample>,
    /// Taken branches of every kind, returns included. One end may be [`OUTSIDE`].
    pub(crate) branches: Vec<BoundBranch>,
    pub(crate) runs: Vec<FallThrough>,
    /// The names of the sampled events, with spaces between.
    pub(crate) event: String,
    /// How many samples were taken, in any program.
    pub(crate) total: u64,
    /// How many of them say something about the target. Zero only if `total` is.
    pub(crate) matched: u64,
    /// Whether branch stacks were passed over, as they hold only some kinds of branch.
    pub(crate) has_filtered_stacks: bool,
}

impl Recording {
    /// Reads `perf.data` or pre-aggregated text, told apart by content.
    pub(crate) fn parse(file: &[u8], target: &Target) -> Result<Self> {
        if file.starts_with(PERF_MAGIC) {
            perf::parse(file, target)
        } else {
            preaggregated::parse(file, target)
        }
    }
}

/// Sums records as they come. Each `add_` method says whether the record concerns the target.
#[derive(Default)]
struct Tally {
    samples: HashMap<u64, u64>,
    branches: HashMap<(u64, u64), BoundBranch>,
    runs: HashMap<(u64, u64), u64>,
    events: Vec<String>,
    total: u64,
    matched: u64,
    has_filtered_stacks: bool,
}

fn add(sum: &mut u64, count: u64) {
    *sum = sum.saturating_add(count);
}

fn sorted<K: Ord>(counts: HashMap<K, u64>) -> impl Iterator<Item = (K, u64)> {
    let mut counts: Vec<_> = counts.into_iter().filter(|&(_, count)| count > 0).collect();
    counts.sort_unstable();
    counts.into_iter()
}

impl Tally {
    fn add_sample(&mut self, address: u64, count: u64) -> bool {
        let inside = address != OUTSIDE;
        if inside {
            add(self.samples.entry(address).or_default(), count);
        }
        inside
    }

    fn add_branch(&mut self, from: u64, to: u64, count: u64, mispredicted: u64) -> bool {
        let inside = from != OUTSIDE || to != OUTSIDE;
        if inside && count > 0 {
            let sum = self
                .branches
                .entry((from, to))
                .or_insert(BoundBranch::new(from, to, 0));
            add(&mut sum.count, count);
            add(&mut sum.mispredicted, mispredicted);
        }
        inside
    }

    fn add_run(&mut self, start: u64, end: u64, count: u64) -> bool {
        let inside = start <= end && end != OUTSIDE;
        if inside {
            add(self.runs.entry((start, end)).or_default(), count);
        }
        inside
    }

    fn count(&mut self, count: u64, matched: bool) {
        add(&mut self.total, count);
        add(&mut self.matched, if matched { count } else { 0 });
    }

    fn name_event(&mut self, name: &str) {
        if !self.events.iter().any(|event| event == name) {
            self.events.push(name.to_owned());
        }
    }

    fn finish(self) -> Recording {
        let mut branches = self.branches.into_values().collect();
        BoundBranch::sum(&mut branches);
        Recording {
            samples: sorted(self.samples)
                .map(|(address, count)| Sample { address, count })
                .collect(),
            branches,
            runs: sorted(self.runs)
                .map(|((start, end), count)| FallThrough { start, end, count })
                .collect(),
            event: self.events.join(" "),
            total: self.total,
            matched: self.matched,
            has_filtered_stacks: self.has_filtered_stacks,
        }
    }
}
