//! Block and edge counts from plain samples.
//!
//! A minimum-cost flow runs everything along a few cheapest paths and declares the rest cold, which
//! a handful of samples cannot justify. Here every path starts with a prior weight that follows the
//! odds of its branches, and the samples tilt those weights: a few a little, many a lot. Only
//! what remains unlikely after that gets a count of zero.

mod estimate;
mod graph;
mod rounding;
pub(crate) mod sampled;
#[cfg(test)]
mod tests;

use self::graph::FlowGraph;

/// The count of a block that has one sample for each of its instructions.
pub(crate) const SCALE: f64 = 65_536.0;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SampledBlock {
    /// How long one execution takes, in instructions.
    pub(crate) cost: f64,
    /// The logarithm of the odds of its second edge against its first, before any sample is seen.
    pub(crate) taken_odds: f64,
    pub(crate) samples: u64,
    /// Whether control can arrive from outside. The first such block is taken for the usual way in.
    pub(crate) entry: bool,
    /// Whether control can leave, by a return or a tail call.
    pub(crate) exit: bool,
}

/// Counts in the order of the blocks and edges given, comparable between functions.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Inferred {
    pub(crate) blocks: Vec<u64>,
    pub(crate) edges: Vec<u64>,
}

/// Infers the counts of one function, whose blocks are in input order and list their fall-through
/// first.
///
/// Flow is conserved, every block with a sample gets a count, and all flow is connected from an
/// entry to an exit. Sampled code that no entry reaches acts as an entry itself, and code that
/// reaches no exit as an exit. A function with no samples gets no counts.
pub(crate) fn infer(blocks: &[SampledBlock], edges: &[(u32, u32)]) -> Inferred {
    if blocks.iter().all(|block| block.samples == 0) {
        return Inferred {
            blocks: vec![0; blocks.len()],
            edges: vec![0; edges.len()],
        };
    }
    let graph = FlowGraph::new(blocks, edges);
    let estimate = estimate::estimate(&graph);
    rounding::round(&graph, &estimate)
}
