//! The control-flow graph on which inference works.
//!
//! Blocks become *nodes* and edges become *arcs*, renumbered in reverse postorder so that one sweep
//! over the nodes follows every arc but those that close loops. Each arc has a prior probability.
//! Entries and exits are added where needed, so that every node lies on some path from an entry to
//! an exit; otherwise its samples could not be explained by any flow.

use std::ops::Range;

use super::SampledBlock;

/// The prior weight of an unusual way into or out of a function: an entry other than the main one,
/// or an exit by a call that never returns.
const RARE: f64 = 1e-3;

/// A block without instructions is given this cost, because the fit divides by costs.
const LEAST_COST: f64 = 0.25;

/// The few sweeps of the fit cannot raise the trip count of a hot loop far enough. So where the
/// samples show how often each side of a branch ran, the ratio of their densities (samples per
/// instruction) goes into the prior. This number is added to both densities, so that sparse samples
/// leave the ratio near one.
const DENSITY_FLOOR: f64 = 2.0;
/// The limit on that ratio of densities, in either direction.
const MOST_SAMPLED_ODDS: f64 = 100.0;

/// A basic block that may have run.
pub(super) struct InferenceNode {
    /// The block's index in the caller's list.
    pub(super) block: usize,
    pub(super) samples: f64,
    /// How long one execution takes, in instructions.
    pub(super) cost: f64,
    /// The prior weight of arriving here from outside the function, or zero if that is impossible.
    pub(super) entry: f64,
    /// The prior weight of leaving the function from here, or zero if that is impossible.
    pub(super) exit: f64,
    /// The outgoing arcs, as indices into [`InferenceGraph::arcs`].
    pub(super) arcs: Range<usize>,
}

/// An edge between two nodes.
pub(super) struct InferenceArc {
    /// The edge's index in the caller's list.
    pub(super) edge: usize,
    pub(super) from: usize,
    pub(super) to: usize,
    /// The probability that control takes this arc from its source, before the fit.
    pub(super) prior: f64,
}

impl InferenceArc {
    /// Whether the arc leads backwards in reverse postorder. Every cycle has such an arc.
    pub(super) fn is_back(&self) -> bool {
        self.to <= self.from
    }
}

/// The blocks that can be reached from an entry or from a sampled block, in reverse postorder. From
/// each node, forward arcs lead to an exit or to a back arc, and some path leads to an exit.
pub(super) struct InferenceGraph {
    pub(super) nodes: Vec<InferenceNode>,
    pub(super) arcs: Vec<InferenceArc>,
    /// How many blocks and edges the caller gave, including those that were left out.
    pub(super) block_count: usize,
    pub(super) edge_count: usize,
}

/// The indices of a list, grouped by a small integer key with a counting sort. This serves as an
/// adjacency list.
pub(super) struct IndicesByKey {
    starts: Vec<usize>,
    items: Vec<usize>,
}

impl IndicesByKey {
    /// `keys` gives the key of each index in turn. All keys must be less than `bound`.
    pub(super) fn new(
        bound: usize,
        keys: impl DoubleEndedIterator<Item = usize> + ExactSizeIterator + Clone,
    ) -> Self {
        let mut starts = vec![0; bound + 1];
        for key in keys.clone() {
            starts[key] += 1;
        }
        for key in 0..bound {
            starts[key + 1] += starts[key];
        }
        let mut items = vec![0; keys.len()];
        for (item, key) in keys.enumerate().rev() {
            starts[key] -= 1;
            items[starts[key]] = item;
        }
        Self { starts, items }
    }

    /// Returns the indices that have `key`, in ascending order.
    pub(super) fn get(&self, key: usize) -> &[usize] {
        &self.items[self.starts[key]..self.starts[key + 1]]
    }
}

impl InferenceGraph {
    pub(super) fn new(blocks: &[SampledBlock], edges: &[(u32, u32)]) -> Self {
        let outgoing = IndicesByKey::new(blocks.len(), edges.iter().map(|edge| edge.0 as usize));
        let order = reverse_postorder(blocks, edges, &outgoing);
        let mut position = vec![0; blocks.len()];
        for (index, &(block, _)) in order.iter().enumerate() {
            position[block] = index;
        }
        let mut graph = Self {
            nodes: Vec::with_capacity(order.len()),
            arcs: Vec::with_capacity(edges.len()),
            block_count: blocks.len(),
            edge_count: edges.len(),
        };
        let mut in_degree = vec![0u32; blocks.len()];
        edges
            .iter()
            .for_each(|edge| in_degree[edge.1 as usize] += 1);
        let usual_entry = blocks.iter().position(|block| block.entry);
        for (from, &(index, is_root)) in order.iter().enumerate() {
            let (block, out_edges) = (&blocks[index], outgoing.get(index));
            let ways_out = out_edges.len() + usize::from(block.exit);
            let first_arc = graph.arcs.len();
            // A successor's samples tell how often the edge to it ran if the successor has no other
            // way in, or is the header of the loop that the edge closes.
            let shows_edge = |to: usize| in_degree[to] == 1 || position[to] <= from;
            let sampled_odds = match *out_edges {
                [next, taken] => {
                    let ends = [next, taken].map(|edge| edges[edge].1 as usize);
                    let [next, taken] = ends.map(|to| density(&blocks[to]));
                    if ends.into_iter().all(shows_edge) {
                        (taken / next).clamp(1.0 / MOST_SAMPLED_ODDS, MOST_SAMPLED_ODDS)
                    } else {
                        1.0
                    }
                }
                _ => 1.0,
            };
            let fall_through = 1.0 / (1.0 + sampled_odds * block.taken_odds.exp());
            graph
                .arcs
                .extend(out_edges.iter().enumerate().map(|(rank, &edge)| {
                    // The ways out are equally likely, except for the two sides of a branch.
                    let bias = match (out_edges.len(), rank) {
                        (2, 0) => 2.0 * fall_through,
                        (2, _) => 2.0 * (1.0 - fall_through),
                        _ => 1.0,
                    };
                    InferenceArc {
                        edge,
                        from,
                        to: position[edges[edge].1 as usize],
                        prior: bias / ways_out as f64,
                    }
                }));
            let entry = if usual_entry == Some(index) {
                1.0
            } else if block.entry || is_root {
                RARE
            } else {
                0.0
            };
            graph.nodes.push(InferenceNode {
                block: index,
                samples: block.samples as f64,
                cost: block.cost.max(LEAST_COST),
                entry,
                exit: if block.exit {
                    1.0 / ways_out as f64
                } else {
                    0.0
                },
                arcs: first_arc..graph.arcs.len(),
            });
        }
        graph.add_exits_to_dead_ends();
        graph
    }

    /// Groups the indices of the arcs by their target nodes.
    pub(super) fn incoming(&self) -> IndicesByKey {
        IndicesByKey::new(self.nodes.len(), self.arcs.iter().map(|arc| arc.to))
    }

    /// Adds a rare exit wherever no real one can be reached, as after a call that never returns or
    /// in an endless loop. The first pass marks the nodes that reach a real exit. The second goes
    /// backwards, so that only the last node of each dead end gets a new exit.
    fn add_exits_to_dead_ends(&mut self) {
        let incoming = self.incoming();
        let mut can_leave = vec![false; self.nodes.len()];
        let mut pending = Vec::new();
        for real_exits in [true, false] {
            for start in (0..self.nodes.len()).rev() {
                let node = &mut self.nodes[start];
                if !real_exits && !can_leave[start] {
                    node.exit = RARE;
                }
                pending.extend((node.exit > 0.0).then_some(start));
                while let Some(node) = pending.pop() {
                    if !std::mem::replace(&mut can_leave[node], true) {
                        pending.extend(incoming.get(node).iter().map(|&arc| self.arcs[arc].from));
                    }
                }
            }
        }
    }
}

/// Returns the samples per instruction of `block`, raised by [`DENSITY_FLOOR`].
fn density(block: &SampledBlock) -> f64 {
    DENSITY_FLOOR + block.samples as f64 / block.cost.max(LEAST_COST)
}

/// Returns the blocks that can be reached from an entry or from a sampled block. Each comes with a
/// flag that says whether it is a root of the depth-first search.
fn reverse_postorder(
    blocks: &[SampledBlock],
    edges: &[(u32, u32)],
    outgoing: &IndicesByKey,
) -> Vec<(usize, bool)> {
    let entries = (0..blocks.len()).filter(|&block| blocks[block].entry);
    let sampled = (0..blocks.len()).filter(|&block| blocks[block].samples > 0);
    let mut seen = vec![false; blocks.len()];
    let mut order = Vec::with_capacity(blocks.len());
    let mut stack = Vec::new();
    for root in entries.chain(sampled) {
        if !std::mem::replace(&mut seen[root], true) {
            stack.push((root, outgoing.get(root).iter()));
        }
        while let Some((block, unexplored)) = stack.last_mut() {
            let Some(&edge) = unexplored.next_back() else {
                order.push((*block, *block == root));
                stack.pop();
                continue;
            };
            let next = edges[edge].1 as usize;
            if !std::mem::replace(&mut seen[next], true) {
                stack.push((next, outgoing.get(next).iter()));
            }
        }
    }
    order.reverse();
    order
}
