//! Turns estimated flows into whole counts that are conserved exactly.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::estimate::Estimate;
use super::graph::FlowGraph;
use super::{Inferred, SCALE};

/// A flow counts as none when it is below both this share of the function's entries and this many
/// samples per instruction.
const COLD_SHARE: f64 = 0.05;
const COLD_FLOW: f64 = 0.004;
/// Keeps sums far from overflow, whatever the samples claim.
const LARGEST_COUNT: f64 = (1u64 << 40) as f64;

pub(super) fn round(graph: &FlowGraph, estimate: &Estimate) -> Inferred {
    let mut counts = Counts::spread(graph, estimate);
    counts.balance(graph, estimate);
    let mut inferred = Inferred {
        blocks: vec![0; graph.block_count],
        edges: vec![0; graph.edge_count],
    };
    for (node, entries) in graph.nodes.iter().zip(counts.entries) {
        inferred.blocks[node.block] = entries;
    }
    for (arc, count) in graph.arcs.iter().zip(counts.arcs) {
        inferred.edges[arc.edge] = count;
        inferred.blocks[graph.nodes[arc.to].block] += count;
    }
    inferred
}

struct Counts {
    entries: Vec<u64>,
    arcs: Vec<u64>,
    /// What each node still needs from an entry, and has left over for an exit.
    missing: Vec<u64>,
    surplus: Vec<u64>,
}

impl Counts {
    /// Pours the flow of entries and back arcs down the forward arcs, leaving out the trickles.
    fn spread(graph: &FlowGraph, estimate: &Estimate) -> Self {
        let length = graph.nodes.len();
        let least = (estimate.entries.iter().sum::<f64>() * COLD_SHARE).min(COLD_FLOW);
        let whole = |flow: f64| {
            if flow < least {
                0
            } else {
                (flow * SCALE).min(LARGEST_COUNT) as u64
            }
        };
        let entries: Vec<u64> = estimate.entries.iter().map(|&flow| whole(flow)).collect();
        let mut looping = vec![0.0; length];
        for (arc, flow) in graph
            .arcs
            .iter()
            .zip(&estimate.arcs)
            .filter(|(arc, _)| arc.is_back())
        {
            looping[arc.to] += flow;
        }
        let advanced: Vec<u64> = looping.into_iter().map(whole).collect();
        let mut arriving = entries.clone();
        let mut returned = vec![0; length];
        let mut arcs = vec![0; graph.arcs.len()];
        for (index, node) in graph.nodes.iter().enumerate() {
            let count = arriving[index] + advanced[index];
            if count == 0 {
                continue;
            }
            let range = node.arcs.clone();
            divide(
                count,
                &estimate.arcs[range.clone()],
                estimate.exits[index],
                least,
                &mut arcs[range],
            );
            for arc in node.arcs.clone() {
                let sums = if graph.arcs[arc].is_back() {
                    &mut returned
                } else {
                    &mut arriving
                };
                sums[graph.arcs[arc].to] += arcs[arc];
            }
        }
        // A path through each loop and each sampled node that none has reached connects them.
        let connecting = |node: usize| {
            let unreached = arriving[node] == 0 && graph.nodes[node].samples > 0.0;
            if advanced[node] > 0 {
                1
            } else if unreached {
                (least * SCALE) as u64 + 1
            } else {
                0
            }
        };
        Self {
            missing: (0..length)
                .map(|node| advanced[node].saturating_sub(returned[node]) + connecting(node))
                .collect(),
            surplus: (0..length)
                .map(|node| returned[node].saturating_sub(advanced[node]) + connecting(node))
                .collect(),
            entries,
            arcs,
        }
    }

    /// Brings what is missing from the entries, and takes the surplus to the exits.
    fn balance(&mut self, graph: &FlowGraph, estimate: &Estimate) {
        if self
            .missing
            .iter()
            .chain(&self.surplus)
            .all(|&count| count == 0)
        {
            return;
        }
        let mut flows = estimate.exits.clone();
        for (arc, flow) in graph.arcs.iter().zip(&estimate.arcs) {
            flows[arc.from] += flow;
        }
        let surprise = |part: f64, node: usize| {
            // Where both have underflowed, the quotient is no number and `max` passes over it.
            (-(part / flows[node]).max(1e-30).ln() * 64.0) as u64
        };

        let entries = (0..flows.len()).filter(|&node| graph.nodes[node].entry > 0.0);
        let tree = likeliest_paths(
            flows.len(),
            entries.map(|node| (node, surprise(estimate.entries[node], node))),
            |node| {
                graph.nodes[node].arcs.clone().map(|arc| {
                    let to = graph.arcs[arc].to;
                    (arc, to, surprise(estimate.arcs[arc], to))
                })
            },
        );
        for &(node, arc) in tree.iter().rev() {
            match arc {
                Some(arc) => {
                    self.arcs[arc] += self.missing[node];
                    self.missing[graph.arcs[arc].from] += self.missing[node];
                }
                None => self.entries[node] += self.missing[node],
            }
        }

        let incoming = graph.incoming();
        let exits = (0..flows.len()).filter(|&node| graph.nodes[node].exit > 0.0);
        let tree = likeliest_paths(
            flows.len(),
            exits.map(|node| (node, surprise(estimate.exits[node], node))),
            |node| {
                incoming.get(node).iter().map(|&arc| {
                    let from = graph.arcs[arc].from;
                    (arc, from, surprise(estimate.arcs[arc], from))
                })
            },
        );
        for &(node, arc) in tree.iter().rev() {
            if let Some(arc) = arc {
                self.arcs[arc] += self.surplus[node];
                self.surplus[graph.arcs[arc].to] += self.surplus[node];
            }
        }
    }
}

/// Shares `count` among a node's arcs and its exit, in proportion to their flows. Those below
/// `least` get nothing, except the likeliest, which also gets what rounding leaves.
fn divide(count: u64, flows: &[f64], exit: f64, least: f64, parts: &mut [u64]) {
    let likeliest = flows.iter().copied().fold(exit, f64::max);
    let kept = |flow: f64| {
        if flow >= least.min(likeliest) {
            flow
        } else {
            0.0
        }
    };
    let total = flows.iter().copied().map(kept).sum::<f64>() + kept(exit);
    let mut left = count;
    let mut take = |flow: f64| {
        let part = left.min((count as f64 * (kept(flow) / total)) as u64);
        left -= part;
        part
    };
    take(exit);
    for (part, &flow) in parts.iter_mut().zip(flows) {
        *part = take(flow);
    }
    if let Some(arc) = flows.iter().position(|&flow| flow >= likeliest) {
        parts[arc] += left;
    }
}

/// Dijkstra's tree: each node after its parent, with the arc between them unless it is a root.
///
/// `roots` gives nodes with their distances, and `steps` gives arcs with their far ends and lengths.
fn likeliest_paths<Steps: Iterator<Item = (usize, usize, u64)>>(
    length: usize,
    roots: impl Iterator<Item = (usize, u64)>,
    steps: impl Fn(usize) -> Steps,
) -> Vec<(usize, Option<usize>)> {
    let mut heap: BinaryHeap<_> = roots
        .map(|(node, distance)| Reverse((distance, node, None)))
        .collect();
    let mut settled = vec![false; length];
    let mut tree = Vec::with_capacity(length);
    while let Some(Reverse((distance, node, arc))) = heap.pop() {
        if !std::mem::replace(&mut settled[node], true) {
            tree.push((node, arc));
            let open = steps(node).filter(|&(_, next, _)| !settled[next]);
            heap.extend(open.map(|(arc, next, step)| Reverse((distance + step, next, Some(arc)))));
        }
    }
    tree
}
