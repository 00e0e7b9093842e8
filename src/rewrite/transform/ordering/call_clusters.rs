//! Function orders that merge clusters greedily along calls, and sort them by density.

use std::cmp::Reverse;

use super::{CallArc, LayoutNode, by_density};

/// A cluster stops growing at this many bytes, which also bounds the cost of a merge.
const SIZE_LIMIT: u64 = 1 << 18;

struct Clusters<'a> {
    nodes: &'a [LayoutNode],
    members: Vec<Vec<u32>>,
    sizes: Vec<u64>,
    cluster_of: Vec<u32>,
}

impl<'a> Clusters<'a> {
    fn new(nodes: &'a [LayoutNode]) -> Self {
        Self {
            nodes,
            members: (0..nodes.len() as u32).map(|it| vec![it]).collect(),
            sizes: nodes.iter().map(|it| it.size.max(64).into()).collect(),
            cluster_of: (0..nodes.len() as u32).collect(),
        }
    }

    /// Puts the callee's cluster after the caller's. With `may_turn`, either is first reversed if
    /// that brings the two closer.
    fn merge(&mut self, caller: u32, callee: u32, may_turn: bool) {
        let [first, second] = [caller, callee].map(|it| self.cluster_of[it as usize] as usize);
        if first == second || self.sizes[first] + self.sizes[second] > SIZE_LIMIT {
            return;
        }
        let mut moved = std::mem::take(&mut self.members[second]);
        let is_in_front_half = |members: &[u32], node| members[..members.len() / 2].contains(&node);
        if may_turn && is_in_front_half(&self.members[first], caller) {
            self.members[first].reverse();
        }
        if may_turn && !is_in_front_half(&moved, callee) {
            moved.reverse();
        }
        moved
            .iter()
            .for_each(|&it| self.cluster_of[it as usize] = first as u32);
        self.members[first].extend(moved);
        self.sizes[first] += self.sizes[second];
    }

    fn finish(mut self) -> Vec<u32> {
        by_density(&mut self.members, self.nodes);
        self.members.concat()
    }
}

/// Each pair of functions once, as (caller, callee), the most frequent first.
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

/// Call-chain clustering: from the hottest function down, each follows its most frequent caller.
pub(crate) fn by_hottest_caller(nodes: &[LayoutNode], calls: &[CallArc]) -> Vec<u32> {
    let mut callers = vec![None; nodes.len()];
    for (caller, callee) in heaviest_first(calls) {
        callers[callee as usize].get_or_insert(caller);
    }
    let mut callees: Vec<u32> = (0..nodes.len() as u32).collect();
    callees.sort_by_key(|&it| Reverse(nodes[it as usize].count));
    let mut clusters = Clusters::new(nodes);
    for callee in callees {
        if let Some(caller) = callers[callee as usize] {
            clusters.merge(caller, callee, false);
        }
    }
    clusters.finish()
}

/// After Pettis and Hansen: the two ends of each call come as close as they can, heaviest first.
pub(crate) fn by_heaviest_call(nodes: &[LayoutNode], calls: &[CallArc]) -> Vec<u32> {
    let mut clusters = Clusters::new(nodes);
    for (caller, callee) in heaviest_first(calls) {
        clusters.merge(caller, callee, true);
    }
    clusters.finish()
}
