//! A function's control flow, ordered for sweeps and weighted with prior odds.

use std::ops::Range;

use super::SampledBlock;

/// The odds of a second entry against the first, and of a dead end against a return.
const RARE: f64 = 1e-3;

/// The fit divides by costs.
const LEAST_COST: f64 = 0.25;

/// Tilts alone find few of the rounds of a hot loop. So where both sides of a branch show how often
/// they ran, samples beyond this many for each instruction set its odds, up to a limit.
const DENSE: f64 = 2.0;
const MOST_ODDS: f64 = 100.0;

pub(super) struct Node {
    /// The index of the block.
    pub(super) block: usize,
    pub(super) samples: f64,
    /// How long one execution takes, in instructions.
    pub(super) cost: f64,
    /// The prior weights of arriving here from outside and of leaving; zero where it is impossible.
    pub(super) entry: f64,
    pub(super) exit: f64,
    pub(super) arcs: Range<usize>,
}

pub(super) struct Arc {
    /// The index of the edge.
    pub(super) edge: usize,
    pub(super) from: usize,
    pub(super) to: usize,
    /// The probability of taking it, before any sample is seen.
    pub(super) prior: f64,
}

impl Arc {
    /// Every cycle has such an arc.
    pub(super) fn is_back(&self) -> bool {
        self.to <= self.from
    }
}

/// The blocks that may have run, in reverse postorder. From each, forward arcs lead to an exit or
/// to a back arc, and some path leads to an exit.
pub(super) struct FlowGraph {
    pub(super) nodes: Vec<Node>,
    pub(super) arcs: Vec<Arc>,
    pub(super) block_count: usize,
    pub(super) edge_count: usize,
}

/// Items grouped by a key below some bound, each group in its original order.
pub(super) struct Groups {
    starts: Vec<usize>,
    items: Vec<usize>,
}

impl Groups {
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

    pub(super) fn get(&self, key: usize) -> &[usize] {
        &self.items[self.starts[key]..self.starts[key + 1]]
    }
}

impl FlowGraph {
    pub(super) fn new(blocks: &[SampledBlock], edges: &[(u32, u32)]) -> Self {
        let outgoing = Groups::new(blocks.len(), edges.iter().map(|edge| edge.0 as usize));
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
        let mut ways_in = vec![0u32; blocks.len()];
        edges.iter().for_each(|edge| ways_in[edge.1 as usize] += 1);
        let usual_entry = blocks.iter().position(|block| block.entry);
        for (from, &(index, is_root)) in order.iter().enumerate() {
            let (block, listed) = (&blocks[index], outgoing.get(index));
            let ways = listed.len() + usize::from(block.exit);
            let first_arc = graph.arcs.len();
            // Its count is that of the edge, if it has no other way in or heads a loop.
            let shows_edge = |to: usize| ways_in[to] == 1 || position[to] <= from;
            let seen_odds = match *listed {
                [next, taken] => {
                    let ends = [next, taken].map(|edge| edges[edge].1 as usize);
                    let [next, taken] = ends.map(|to| density(&blocks[to]));
                    if ends.into_iter().all(shows_edge) {
                        (taken / next).clamp(1.0 / MOST_ODDS, MOST_ODDS)
                    } else {
                        1.0
                    }
                }
                _ => 1.0,
            };
            let fall_through = 1.0 / (1.0 + seen_odds * block.taken_odds.exp());
            graph
                .arcs
                .extend(listed.iter().enumerate().map(|(rank, &edge)| {
                    let bias = match (listed.len(), rank) {
                        (2, 0) => 2.0 * fall_through,
                        (2, _) => 2.0 * (1.0 - fall_through),
                        _ => 1.0,
                    };
                    Arc {
                        edge,
                        from,
                        to: position[edges[edge].1 as usize],
                        prior: bias / ways as f64,
                    }
                }));
            let entry = if usual_entry == Some(index) {
                1.0
            } else if block.entry || is_root {
                RARE
            } else {
                0.0
            };
            graph.nodes.push(Node {
                block: index,
                samples: block.samples as f64,
                cost: block.cost.max(LEAST_COST),
                entry,
                exit: if block.exit { 1.0 / ways as f64 } else { 0.0 },
                arcs: first_arc..graph.arcs.len(),
            });
        }
        graph.open_dead_ends();
        graph
    }

    pub(super) fn incoming(&self) -> Groups {
        Groups::new(self.nodes.len(), self.arcs.iter().map(|arc| arc.to))
    }

    /// Lets flow leave from calls that never return and from endless loops.
    fn open_dead_ends(&mut self) {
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

fn density(block: &SampledBlock) -> f64 {
    DENSE + block.samples as f64 / block.cost.max(LEAST_COST)
}

/// The blocks that an entry or a sampled block leads to, and whether the search started there.
fn reverse_postorder(
    blocks: &[SampledBlock],
    edges: &[(u32, u32)],
    outgoing: &Groups,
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
