//! Infers the counts of blocks and edges from plain samples.
//!
//! Plain samples say where time went, and not which way branches went. They are also sparse: most
//! blocks that ran have no sample at all. The usual remedy, a minimum-cost flow such as LLVM's
//! profi, sends everything along a few cheapest paths and declares the rest cold. A handful of
//! samples cannot justify that, and code that is wrongly split off as cold is expensive.
//!
//! # The model
//!
//! Every path from a function's entry to an exit has a weight, and the *flow* of a block or an edge
//! is the sum of the weights of the paths through it. Before any sample is seen, a path weighs the
//! product of its branch probabilities, which are guessed from the look of the code. The samples of
//! a block are taken to be a Poisson variable, whose mean is the block's flow times its number of
//! instructions. Each block then gets a factor, its *tilt*, on the weight of all paths through it.
//! The tilt is above one if the block has more samples than its flow explains, and below one if it
//! has fewer.
//!
//! ```text
//!      A        Without samples, B and C share the flow of A as the guess suggests.
//!     / \       One sample in C moves most of the flow there, but B stays warm.
//!    B   C      B becomes cold only if it is long enough, and A and D have samples enough,
//!     \ /       that B would have had some too.
//!      D
//! ```
//!
//! So a few samples move the guess a little and many move it a lot, and only what is still unlikely
//! afterwards gets a count of zero.
//!
//! # The files
//!
//! - `graph.rs` orders the blocks of a function and gives each edge its prior probability.
//! - `estimate.rs` finds the tilts, and from them flows that are real numbers.
//! - `rounding.rs` turns the flows into integer counts that are conserved exactly.
//! - `sampled/` applies all this to the functions of a binary, and joins them with calls. It alone
//!   knows of machine code, through `ir`, `isa`, `binary` and `analysis`; the other files see only
//!   a graph.

mod estimate;
mod graph;
mod rounding;
mod sampled;
#[cfg(test)]
mod tests;

use self::graph::InferenceGraph;
pub(super) use self::sampled::infer_branches;

/// Converts flows to counts. This is the count of a block that has one sample for each of its
/// instructions.
const SCALE: f64 = 65_536.0;

/// What inference needs to know about a basic block.
#[derive(Clone, Copy, Debug, Default)]
struct SampledBlock {
    /// How long one execution takes, in instructions.
    cost: f64,
    /// For a block with two edges, the logarithm of the prior odds of the second (the taken
    /// branch) against the first (the fall-through).
    taken_odds: f64,
    samples: u64,
    /// Whether control can arrive from outside the function. The first such block is taken to be
    /// the main entry.
    entry: bool,
    /// Whether control can leave, by a return or a tail call.
    exit: bool,
}

/// Counts in the order in which the blocks and edges were given. The counts of different functions
/// can be compared.
#[derive(Debug, PartialEq, Eq)]
struct InferredCounts {
    blocks: Vec<u64>,
    edges: Vec<u64>,
}

/// Infers the counts of one function. `blocks` are in the order of their addresses. `edges` are
/// (source, target) indices into them, and a block's fall-through comes before its taken branch.
///
/// Flow is conserved, every block with a sample gets a count, and all flow is connected from an
/// entry to an exit. Sampled code that no entry reaches acts as an entry itself, and code that
/// reaches no exit acts as an exit. A function with no samples gets zeros throughout.
fn infer(blocks: &[SampledBlock], edges: &[(u32, u32)]) -> InferredCounts {
    if blocks.iter().all(|block| block.samples == 0) {
        return InferredCounts {
            blocks: vec![0; blocks.len()],
            edges: vec![0; edges.len()],
        };
    }
    let graph = InferenceGraph::new(blocks, edges);
    let estimate = estimate::estimate(&graph);
    rounding::round(&graph, &estimate)
}
