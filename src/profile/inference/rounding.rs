//! Turns estimated flows into integer counts that are conserved exactly.
//!
//! The estimate gives every edge some flow, however little, and its flows only nearly add up. The
//! optimiser needs a count of zero on cold code, and counts that do add up. Two steps get there:
//!
//! 1. `spread` starts with the counts of the entries, and divides each node's count among its arcs
//!    in proportion to their flows, giving nothing to those that are cold. Nodes are in reverse
//!    postorder, so all that enters a node is known by then, except for what back arcs bring. For
//!    those, a loop header assumes the estimated flow.
//! 2. What the back arcs really bring then differs from that assumption. `balance` sends each
//!    shortfall from an entry to the header, and each surplus from the header to an exit, along the
//!    likeliest path. In the same way it leads a path through every sampled node that was left
//!    without a count.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::estimate::EstimatedFlows;
use super::graph::InferenceGraph;
use super::{InferredCounts, SCALE};

/// A flow is cold if it is below both this share of the function's entries and [`COLD_FLOW`].
const COLD_SHARE: f64 = 0.05;
/// In samples per instruction.
const COLD_FLOW: f64 = 0.004;
/// Keeps sums far from overflow, whatever the samples claim.
const LARGEST_COUNT: f64 = (1u64 << 40) as f64;

/// Returns the counts in the numbering of the blocks and edges that `graph` was made from.
pub(super) fn round(graph: &InferenceGraph, estimate: &EstimatedFlows) -> InferredCounts {
    let mut counts = RoundedCounts::spread(graph, estimate);
    counts.balance(graph, estimate);
    let mut inferred = InferredCounts {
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

struct RoundedCounts {
    /// For each node, how often the function is entered there.
    entries: Vec<u64>,
    arcs: Vec<u64>,
    /// For each node, the count that must still be brought to it from an entry.
    missing: Vec<u64>,
    /// For each node, the count that must still be taken from it to an exit.
    surplus: Vec<u64>,
}

impl RoundedCounts {
    /// Pushes the counts of the entries and of the loop headers along the arcs, leaving out cold
    /// flows.
    fn spread(graph: &InferenceGraph, estimate: &EstimatedFlows) -> Self {
        let length = graph.nodes.len();
        let cold_below = (estimate.entries.iter().sum::<f64>() * COLD_SHARE).min(COLD_FLOW);
        let to_count = |flow: f64| {
            if flow < cold_below {
                0
            } else {
                (flow * SCALE).min(LARGEST_COUNT) as u64
            }
        };
        let entries: Vec<u64> = estimate
            .entries
            .iter()
            .map(|&flow| to_count(flow))
            .collect();
        let mut looping = vec![0.0; length];
        for (arc, flow) in graph
            .arcs
            .iter()
            .zip(&estimate.arcs)
            .filter(|(arc, _)| arc.is_back())
        {
            looping[arc.to] += flow;
        }
        let assumed: Vec<u64> = looping.into_iter().map(to_count).collect();
        let mut arriving = entries.clone();
        let mut returned = vec![0; length];
        let mut arcs = vec![0; graph.arcs.len()];
        for (index, node) in graph.nodes.iter().enumerate() {
            let count = arriving[index] + assumed[index];
            if count == 0 {
                continue;
            }
            let range = node.arcs.clone();
            divide(
                count,
                &estimate.arcs[range.clone()],
                estimate.exits[index],
                cold_below,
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
        // An extra path from an entry to an exit goes through each loop header, as the loop might
        // otherwise circulate with no way in, and through each sampled node that has no count.
        let connecting = |node: usize| {
            let unreached = arriving[node] == 0 && graph.nodes[node].samples > 0.0;
            if assumed[node] > 0 {
                1
            } else if unreached {
                (cold_below * SCALE) as u64 + 1
            } else {
                0
            }
        };
        Self {
            missing: (0..length)
                .map(|node| assumed[node].saturating_sub(returned[node]) + connecting(node))
                .collect(),
            surplus: (0..length)
                .map(|node| returned[node].saturating_sub(assumed[node]) + connecting(node))
                .collect(),
            entries,
            arcs,
        }
    }

    /// Brings the missing counts from the entries, and takes the surpluses to the exits.
    fn balance(&mut self, graph: &InferenceGraph, estimate: &EstimatedFlows) {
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
        // The negative logarithm of the share that `part` has of the node's flow, in fixed point.
        // The shortest path by this measure is the likeliest.
        let path_cost = |part: f64, node: usize| {
            // If both flows have underflowed to zero, the quotient is NaN, which `max` ignores.
            (-(part / flows[node]).max(1e-30).ln() * 64.0) as u64
        };

        let entries = (0..flows.len()).filter(|&node| graph.nodes[node].entry > 0.0);
        let tree = likeliest_paths(
            flows.len(),
            entries.map(|node| (node, path_cost(estimate.entries[node], node))),
            |node| {
                graph.nodes[node].arcs.clone().map(|arc| {
                    let to = graph.arcs[arc].to;
                    (arc, to, path_cost(estimate.arcs[arc], to))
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
            exits.map(|node| (node, path_cost(estimate.exits[node], node))),
            |node| {
                incoming.get(node).iter().map(|&arc| {
                    let from = graph.arcs[arc].from;
                    (arc, from, path_cost(estimate.arcs[arc], from))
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

/// Divides `count` among a node's arcs and its exit in proportion to their flows, and stores the
/// arcs' shares in `parts`. A flow below `cold_below` gets nothing, unless it is the largest. The
/// largest also gets the remainder from rounding.
fn divide(count: u64, flows: &[f64], exit: f64, cold_below: f64, parts: &mut [u64]) {
    let likeliest = flows.iter().copied().fold(exit, f64::max);
    let kept = |flow: f64| {
        if flow >= cold_below.min(likeliest) {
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

/// Runs Dijkstra's algorithm on `length` nodes, and returns the tree of shortest paths as (node,
/// arc from its parent). A parent comes before its children, and a root has no arc.
///
/// `roots` gives (node, initial distance). `steps` gives a node's arcs as (arc, far end, length).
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
