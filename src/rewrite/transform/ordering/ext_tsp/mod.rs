//! Orders the basic blocks of a function by the extended TSP (ext-TSP) score, from Newell and
//! Pupyrev, "Improved Basic Block Reordering" (2020).
//!
//! Maximising fall-throughs alone is a travelling salesman problem. The extended score also rewards
//! short jumps, whose targets are likely to be in the cache already. Each edge adds its count times
//! a weight:
//!
//! ```text
//! fall-through                  1, or 1.05 if it saves an unconditional jump
//! forward jump over d bytes     0.1 * (1 - d / 1024), and at least 0
//! backward jump over d bytes    0.1 * (1 - d / 640), and at least 0
//! ```
//!
//! The search is greedy. Blocks that always ran one after another are first contracted into *runs*
//! (`graph.rs`). Each run starts as a *chain* of its own (`chains.rs`), and the pair of chains
//! whose merge gains most is merged until no pair gains. A merge may cut one chain in two, to
//! insert the other or to rotate a loop; `gain.rs` looks for the best way. Finally the chains are
//! sorted by count per byte.
//!
//! A merge changes the gain of every pair that includes one of its chains, and the dispatch block
//! of an interpreter is in thousands of pairs. So gains are not recomputed at once: a pair is
//! evaluated again only when it reaches the top of the heap and one of its chains has changed.

mod chains;
mod gain;
mod graph;

use std::collections::BinaryHeap;

use self::chains::{ChainMerge, RunChains};
use self::gain::MergeEvaluator;
use self::graph::HotGraph;
use super::{GainPriority, LayoutEdge, LayoutNode, NONE};

/// A pair that had no gain may have one after other merges, so the remaining pairs go through the
/// heap up to this many times.
const ROUNDS: usize = 3;
/// A pair whose new gain is no longer the highest goes back into the heap, but only this often;
/// after that it is merged out of turn. Otherwise each merge next to a huge `switch` would cause
/// all its cases to be evaluated again.
const MOST_DEFERRALS: u8 = 8;

/// Returns the indices of a function's blocks in their new order. `nodes` must be in input order.
///
/// Node 0 stays first. Blocks that never ran come last and keep their input order, and with it
/// their fall-throughs. If edges of one block gain the same, the one that is listed first wins.
pub(crate) fn order(nodes: &[LayoutNode], edges: &[LayoutEdge]) -> Vec<u32> {
    if nodes.len() <= 2 {
        return (0..nodes.len() as u32).collect();
    }
    let graph = HotGraph::new(nodes, edges);
    let mut order = Vec::with_capacity(nodes.len());
    if graph.runs.len() <= 2 {
        order.extend((0..graph.runs.len() as u32).flat_map(|run| graph.blocks(run)));
    } else {
        let mut chains = RunChains::new(&graph);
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

/// What is known of the pair of chains that one jump connects. The heap holds jumps and not pairs,
/// because jumps keep their indices while chains come and go.
#[derive(Clone, Copy, Default)]
struct MergeCandidate {
    /// The chains' clock when the pair was last evaluated, or zero if it never was.
    evaluated_at: u32,
    /// Whether to skip this jump for the rest of the round, because another jump stands for the
    /// same pair of chains or the pair has no gain.
    superseded: bool,
    /// The best merge that the last evaluation found.
    merge: Option<ChainMerge>,
}

/// Merges chains, highest gain first. A jump enters the heap with its score as a fall-through, as a
/// first guess at the gain of its pair.
fn merge_by_gain(graph: &HotGraph, chains: &mut RunChains) {
    let mut candidates = vec![MergeCandidate::default(); graph.jumps.len()];
    let mut deferrals = vec![0; graph.jumps.len()];
    let mut evaluator = MergeEvaluator::default();
    let mut heap = BinaryHeap::with_capacity(graph.jumps.len());
    for _ in 0..ROUNDS {
        heap.extend((0..).zip(&graph.jumps).filter_map(|(index, jump)| {
            let candidate = &mut candidates[index as usize];
            candidate.superseded = false;
            let pair = chains.pair(jump)?;
            chains
                .changed_since(pair, candidate.evaluated_at)
                .then(|| GainPriority::new(jump.fall_through, index))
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
            if chains.changed_since(pair, candidates[index].evaluated_at) {
                let best = evaluator.best_merge(graph, chains, pair);
                for other in evaluator.jumps_between() {
                    candidates[other as usize] = MergeCandidate {
                        evaluated_at: chains.clock(),
                        superseded: true,
                        merge: None,
                    };
                }
                let Some((gain, merge)) = best else { continue };
                candidates[index].superseded = false;
                candidates[index].merge = Some(merge);
                let priority = GainPriority::new(gain, top.index());
                if deferrals[index] < MOST_DEFERRALS
                    && heap.peek().is_some_and(|&next| next > priority)
                {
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

/// Joins chains end to start wherever an edge can still become a fall-through at no cost. This
/// covers edges that never ran, and chains that were too long or too different in density to be
/// merged.
fn join_leftovers(graph: &HotGraph, edges: &[LayoutEdge], chains: &mut RunChains) {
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
