//! Block order by the extended TSP objective (Newell and Pupyrev): a fall-through earns its whole
//! count, and a short jump up to a tenth of it.
//!
//! Every hot block starts as a chain, and the pair of chains that gains most is merged until none
//! gains. Gains are refreshed only when they reach the top of the heap, so a merge costs nothing
//! for the many neighbours of a dispatch block.

mod chains;
mod gain;
mod graph;

use std::collections::BinaryHeap;

use self::chains::{Chains, Merge};
use self::gain::Appraiser;
use self::graph::HotGraph;
use super::{LayoutEdge, LayoutNode, NONE, Priority};

/// A pair that was turned down may gain after other merges, so the survivors are asked again.
const ROUNDS: usize = 3;
/// After giving way this often, a pair is merged out of turn. Otherwise each merge beside a huge
/// `switch` would have all its cases appraised again.
const PATIENCE: u8 = 8;

/// Orders the blocks of one function, which must be listed in input order.
///
/// Node 0 stays first. Blocks that never ran come last and keep their input order, and with it
/// their fall-throughs. Among a block's edges that gain alike, the one listed first wins.
pub(crate) fn order(nodes: &[LayoutNode], edges: &[LayoutEdge]) -> Vec<u32> {
    if nodes.len() <= 2 {
        return (0..nodes.len() as u32).collect();
    }
    let graph = HotGraph::new(nodes, edges);
    let mut order = Vec::with_capacity(nodes.len());
    if graph.runs.len() <= 2 {
        order.extend((0..graph.runs.len() as u32).flat_map(|run| graph.blocks(run)));
    } else {
        let mut chains = Chains::new(&graph);
        merge_by_gain(&graph, &mut chains);
        join_leftovers(&graph, edges, &mut chains);
        for chain in chains.by_density() {
            for run in chains.runs(chain) {
                order.extend(graph.blocks(run));
            }
        }
    }
    order.extend((0..nodes.len() as u32).filter(|&block| graph.run_of(block).is_none()));
    order
}

/// What is known of the pair of chains that a jump connects.
#[derive(Clone, Copy, Default)]
struct Candidate {
    /// The chains' clock when the pair was last appraised; zero for never.
    appraised_at: u32,
    /// One jump stands for all those between its pair of chains.
    superseded: bool,
    merge: Option<Merge>,
}

fn merge_by_gain(graph: &HotGraph, chains: &mut Chains) {
    let mut candidates = vec![Candidate::default(); graph.jumps.len()];
    let mut deferrals = vec![0; graph.jumps.len()];
    let mut appraiser = Appraiser::default();
    let mut heap = BinaryHeap::with_capacity(graph.jumps.len());
    for _ in 0..ROUNDS {
        heap.extend((0..).zip(&graph.jumps).filter_map(|(index, jump)| {
            let candidate = &mut candidates[index as usize];
            candidate.superseded = false;
            let pair = chains.pair(jump)?;
            chains
                .changed_since(pair, candidate.appraised_at)
                .then(|| Priority::new(jump.fall_through, index))
        }));
        if heap.is_empty() {
            return;
        }
        while let Some(top) = heap.pop() {
            let index = top.index() as usize;
            let Some(pair) = chains.pair(&graph.jumps[index]) else {
                continue;
            };
            if candidates[index].superseded {
                continue;
            }
            if chains.changed_since(pair, candidates[index].appraised_at) {
                let best = appraiser.best_merge(graph, chains, pair);
                for other in appraiser.jumps_between() {
                    candidates[other as usize] = Candidate {
                        appraised_at: chains.clock(),
                        superseded: true,
                        merge: None,
                    };
                }
                let Some((gain, merge)) = best else { continue };
                candidates[index].superseded = false;
                candidates[index].merge = Some(merge);
                let priority = Priority::new(gain, top.index());
                if deferrals[index] < PATIENCE && heap.peek().is_some_and(|&next| next > priority) {
                    deferrals[index] += 1;
                    heap.push(priority);
                    continue;
                }
            }
            if let Some(merge) = candidates[index].merge {
                chains.apply(graph, merge);
            }
        }
    }
}

/// Keeps the fall-throughs that are still free: those of edges that never ran, and those between
/// chains too long or too unlike to merge.
fn join_leftovers(graph: &HotGraph, edges: &[LayoutEdge], chains: &mut Chains) {
    let mut free: Vec<_> = edges
        .iter()
        .filter_map(|edge| {
            let (from, to) = (graph.run_of(edge.from)?, graph.run_of(edge.to)?);
            let at_ends = graph.runs[from as usize].last == edge.from
                && graph.runs[to as usize].first == edge.to;
            (at_ends && chains.joining(from, to).is_some()).then_some((edge.count, from, to))
        })
        .collect();
    free.sort_by_key(|&(count, ..)| std::cmp::Reverse(count));
    for (_, from, to) in free {
        if let Some(merge) = chains.joining(from, to) {
            chains.apply(graph, merge);
        }
    }
}
