//! Two classic function orders, which merge clusters of functions along calls and then sort the
//! clusters by count per byte.
//!
//! - Call-chain clustering (C3), known as hfsort, is from Ottoni and Maher, "Optimizing Function
//!   Placement for Large-Scale Data-Center Applications" (2017). It places a callee after its
//!   caller, because a call leads from the middle of one function to the start of another, and is
//!   shorter that way round.
//! - The order of Pettis and Hansen, "Profile Guided Code Positioning" (1990), cares only that the
//!   two are close. Unlike theirs, this version ranks each pair of functions once, and does not add
//!   up the calls between merged clusters.

use std::cmp::Reverse;

use super::{CallArc, LayoutNode, sort_by_density};

/// A cluster stops growing at this many bytes, which also bounds the cost of a merge.
const SIZE_LIMIT: u64 = 1 << 18;

/// A partition of the functions into ordered clusters. At first, function `n` is alone in cluster
/// `n`.
struct FunctionClusters<'a> {
    nodes: &'a [LayoutNode],
    /// The functions of each cluster, in order. A cluster that was merged into another is empty.
    members: Vec<Vec<u32>>,
    /// The size of each cluster. A function counts as at least 64 bytes, so that [`SIZE_LIMIT`]
    /// also limits the number of members.
    sizes: Vec<u64>,
    cluster_of: Vec<u32>,
}

impl<'a> FunctionClusters<'a> {
    fn new(nodes: &'a [LayoutNode]) -> Self {
        Self {
            nodes,
            members: (0..nodes.len() as u32).map(|it| vec![it]).collect(),
            sizes: nodes.iter().map(|it| it.size.max(64).into()).collect(),
            cluster_of: (0..nodes.len() as u32).collect(),
        }
    }

    /// Appends the callee's cluster to the caller's, unless they are the same or too large
    /// together. With `may_reverse`, either is first reversed if that brings the two functions
    /// closer.
    fn merge(&mut self, caller: u32, callee: u32, may_reverse: bool) {
        let [first, second] = [caller, callee].map(|it| self.cluster_of[it as usize] as usize);
        if first == second || self.sizes[first] + self.sizes[second] > SIZE_LIMIT {
            return;
        }
        let mut moved = std::mem::take(&mut self.members[second]);
        let is_in_front_half = |members: &[u32], node| members[..members.len() / 2].contains(&node);
        if may_reverse && is_in_front_half(&self.members[first], caller) {
            self.members[first].reverse();
        }
        if may_reverse && !is_in_front_half(&moved, callee) {
            moved.reverse();
        }
        moved
            .iter()
            .for_each(|&it| self.cluster_of[it as usize] = first as u32);
        self.members[first].extend(moved);
        self.sizes[first] += self.sizes[second];
    }

    fn finish(mut self) -> Vec<u32> {
        sort_by_density(&mut self.members, self.nodes);
        self.members.concat()
    }
}

/// Returns each (caller, callee) pair once, from the most calls to the fewest.
fn heaviest_first(calls: &[CallArc]) -> Vec<(u32, u32)> {
    let mut calls = calls.to_vec();
    calls.sort_by_key(|it| (it.from, it.to));
    let pairs = calls.chunk_by(|a, b| (a.from, a.to) == (b.from, b.to));
    let total = |calls: &[CallArc]| calls.iter().map(|it| it.count).fold(0, u64::saturating_add);
    let mut pairs: Vec<_> = pairs
        .map(|it| (Reverse(total(it)), it[0].from, it[0].to))
        .collect();
    pairs.sort_unstable();
    pairs.into_iter().map(|(_, from, to)| (from, to)).collect()
}

/// Call-chain clustering (C3, hfsort). From the hottest function down, each function's cluster is
/// appended to that of its most frequent caller.
pub(crate) fn hfsort(nodes: &[LayoutNode], calls: &[CallArc]) -> Vec<u32> {
    let mut callers = vec![None; nodes.len()];
    for (caller, callee) in heaviest_first(calls) {
        callers[callee as usize].get_or_insert(caller);
    }
    let mut callees: Vec<u32> = (0..nodes.len() as u32).collect();
    callees.sort_by_key(|&it| Reverse(nodes[it as usize].count));
    let mut clusters = FunctionClusters::new(nodes);
    for callee in callees {
        if let Some(caller) = callers[callee as usize] {
            clusters.merge(caller, callee, false);
        }
    }
    clusters.finish()
}

/// Pettis and Hansen's order. From the most frequent call down, the clusters of caller and callee
/// are joined at the ends that are nearest to those two functions.
pub(crate) fn pettis_hansen(nodes: &[LayoutNode], calls: &[CallArc]) -> Vec<u32> {
    let mut clusters = FunctionClusters::new(nodes);
    for (caller, callee) in heaviest_first(calls) {
        clusters.merge(caller, callee, true);
    }
    clusters.finish()
}
