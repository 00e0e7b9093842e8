//! Orders for blocks and functions, computed from sizes and counts alone.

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
    /// Where the call site lies in the caller.
    pub(crate) offset: u32,
    pub(crate) count: u64,
}

/// The end of a linked list, or an index that is absent.
const NONE: u32 = u32::MAX;

/// A number that looks random, and is the same in every run.
pub(crate) fn scramble(seed: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&seed.to_le_bytes())
}

/// Sorts chains of nodes by falling count per byte.
fn by_density(chains: &mut [Vec<u32>], nodes: &[LayoutNode]) {
    chains.sort_by_cached_key(|chain| {
        let sum = |of: fn(&LayoutNode) -> f64| {
            chain.iter().map(|&it| of(&nodes[it as usize])).sum::<f64>()
        };
        let density = sum(|it| it.count as f64) / sum(|it| it.size.into()).max(1.0);
        std::cmp::Reverse(density.abs().to_bits())
    });
}

/// A heap key: the highest gain comes first and, among equals, the lowest index.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Priority(u64);

impl Priority {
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
