//! The algorithms that order basic blocks and functions. Each takes a graph of sizes and counts,
//! and returns the indices of its nodes in their new order.
//!
//! For the blocks of one function (`-reorder-blocks`):
//!
//! - `ext_tsp/` maximises the extended TSP (ext-TSP) score of Newell and Pupyrev.
//! - `greedy.rs` is Pettis and Hansen's chaining along the heaviest edges, with three ways to order
//!   the chains.
//!
//! For functions (`-reorder-functions`):
//!
//! - `cd_sort.rs` is cache-directed sort (cdsort).
//! - `call_clusters.rs` has call-chain clustering (C3, also known as hfsort) and Pettis and
//!   Hansen's function order.
//!
//! All of them start with each node as a *chain* of its own, and merge chains greedily. Most then
//! sort the chains by *density*, which is count per byte, so that hot code fills as few cache lines
//! and pages as possible. The same graph always gives the same order.
//!
//! This folder must use nothing else of the crate, because `benches/kernels/layout.rs` compiles it
//! on its own.

pub(crate) mod call_clusters;
pub(crate) mod cd_sort;
pub(crate) mod ext_tsp;
pub(crate) mod greedy;
#[cfg(test)]
mod tests;

/// A basic block or a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LayoutNode {
    /// Bytes of code.
    pub(crate) size: u32,
    /// How often the block ran, or the function was entered.
    pub(crate) count: u64,
}

/// A jump or fall-through between two blocks, given by index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LayoutEdge {
    pub(crate) from: u32,
    pub(crate) to: u32,
    pub(crate) count: u64,
}

/// A call between two functions, given by index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallArc {
    pub(crate) from: u32,
    pub(crate) to: u32,
    /// The offset of the call instruction in the caller.
    pub(crate) offset: u32,
    pub(crate) count: u64,
}

/// The end of a linked list, or an index that is absent.
const NONE: u32 = u32::MAX;

/// Returns a number that looks random, but depends only on `seed`.
pub(crate) fn scramble(seed: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&seed.to_le_bytes())
}

/// Sorts chains of nodes from the highest count per byte to the lowest. The sort is stable.
fn sort_by_density(chains: &mut [Vec<u32>], nodes: &[LayoutNode]) {
    chains.sort_by_cached_key(|chain| {
        let sum = |of: fn(&LayoutNode) -> f64| {
            chain.iter().map(|&it| of(&nodes[it as usize])).sum::<f64>()
        };
        let density = sum(|it| it.count as f64) / sum(|it| it.size.into()).max(1.0);
        // The sum over an empty chain is -0.0, whose bits would sort first without `abs`.
        std::cmp::Reverse(density.abs().to_bits())
    });
}

/// A gain and an index, packed into one integer for a max-heap. The highest gain comes first and,
/// among equal gains, the lowest index. The gain is rounded to an `f32`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct GainPriority(u64);

impl GainPriority {
    /// `gain` must not be negative: only then do a float's bits sort as its value does.
    fn new(gain: f64, index: u32) -> Self {
        Self(u64::from((gain as f32).to_bits()) << 32 | u64::from(!index))
    }

    fn gain(self) -> f64 {
        f64::from(f32::from_bits((self.0 >> 32) as u32))
    }

    fn index(self) -> u32 {
        !(self.0 as u32)
    }
}
