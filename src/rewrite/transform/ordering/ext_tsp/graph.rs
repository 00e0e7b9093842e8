//! The graph on which ext-TSP works: the blocks of a function that ran, contracted into *runs*.
//!
//! If the only executed edge out of a block is also the only executed edge into another, the second
//! block belongs directly after the first. Such blocks form one run and are placed as a whole,
//! which leaves far fewer nodes to order. Every executed edge between two runs is called a *jump*
//! here, although the layout may yet turn it into a fall-through.

use super::{LayoutEdge, LayoutNode, NONE};

/// A fall-through is worth more if it removes an unconditional jump than if it only keeps a
/// conditional branch from being taken.
const UNCONDITIONAL_WEIGHT: f64 = 1.05;
/// Breaks ties in favour of the compiler's order.
const INPUT_ORDER_WEIGHT: f64 = 1.000_01;

/// Blocks that always ran one after another, from the block `first` to the block `last`.
pub(super) struct BlockRun {
    pub(super) first: u32,
    pub(super) last: u32,
    /// The sum of the blocks' sizes, in bytes.
    pub(super) size: i64,
    /// The sum of the blocks' counts.
    pub(super) count: f64,
}

/// An edge that ran, from the end of the run `from` to the start of the run `to`.
pub(super) struct RunJump {
    pub(super) from: u32,
    pub(super) to: u32,
    pub(super) count: f64,
    /// The score if it becomes a fall-through.
    pub(super) fall_through: f64,
}

pub(super) struct HotGraph {
    /// In the input order of their first blocks, so run 0 starts with the entry. Only runs that
    /// were cut out of closed cycles come later.
    pub(super) runs: Vec<BlockRun>,
    /// Left empty if there are at most two runs, as there is then nothing to order.
    pub(super) jumps: Vec<RunJump>,
    blocks: Vec<BlockNeighbours>,
    /// The jumps at either end of run `r` are `incident[incident_start[r]..incident_start[r + 1]]`.
    incident_start: Vec<u32>,
    incident: Vec<u32>,
}

/// A block's only successor or only predecessor, or a mark that it has none or several.
#[derive(Clone, Copy, PartialEq)]
struct SoleNeighbour(u32);

impl SoleNeighbour {
    const NOBODY: Self = Self(NONE);
    const SEVERAL: Self = Self(NONE - 1);

    fn add(&mut self, block: u32) {
        let only = *self == Self::NOBODY || self.0 == block;
        *self = if only { Self(block) } else { Self::SEVERAL };
    }
}

/// What contraction needs to know about a block.
struct BlockNeighbours {
    count: u64,
    /// Its successor over all edges, whether or not they ran.
    successor: SoleNeighbour,
    /// Its successor over the edges that ran, not counting an edge to itself.
    hot_successor: SoleNeighbour,
    hot_predecessor: SoleNeighbour,
    /// The run that holds the block, or [`NONE`].
    run: u32,
}

impl HotGraph {
    pub(super) fn new(nodes: &[LayoutNode], edges: &[LayoutEdge]) -> Self {
        let mut graph = Self {
            runs: Vec::new(),
            jumps: Vec::new(),
            blocks: find_neighbours(nodes, edges),
            incident_start: Vec::new(),
            incident: Vec::new(),
        };
        graph.contract(nodes);
        if graph.runs.len() > 2 {
            graph.collect_jumps(edges);
            graph.index_jumps();
        }
        graph
    }

    /// Returns the run that holds `block`, or `None` if the block never ran.
    pub(super) fn run_of(&self, block: u32) -> Option<u32> {
        Some(self.blocks[block as usize].run).filter(|&run| run != NONE)
    }

    /// Returns the blocks of `run`, in order.
    pub(super) fn blocks(&self, run: u32) -> impl Iterator<Item = u32> {
        let BlockRun { first, last, .. } = self.runs[run as usize];
        std::iter::successors(Some(first), move |&block| {
            (block != last).then(|| self.blocks[block as usize].hot_successor.0)
        })
    }

    /// Returns the indices of the jumps that start or end at `run`.
    pub(super) fn incident(&self, run: u32) -> &[u32] {
        let run = run as usize;
        &self.incident[self.incident_start[run] as usize..self.incident_start[run + 1] as usize]
    }

    /// The score of placing run `to` right after run `from`.
    pub(super) fn fall_through(&self, from: u32, to: u32) -> f64 {
        let fewer = std::cmp::min_by_key(self.incident(from), self.incident(to), |list| list.len());
        fewer
            .iter()
            .map(|&index| &self.jumps[index as usize])
            .filter(|jump| jump.from == from && jump.to == to)
            .map(|jump| jump.fall_through)
            .sum()
    }

    /// Whether block `to` must directly follow block `from`, because each is the other's only
    /// executed neighbour on that side. Either argument may be a mark of [`SoleNeighbour`], which
    /// gives false.
    fn is_forced(&self, from: u32, to: u32) -> bool {
        let block = |index: u32| self.blocks.get(index as usize);
        to != 0
            && block(from).is_some_and(|from| from.hot_successor.0 == to)
            && block(to).is_some_and(|to| to.hot_predecessor.0 == from)
    }

    /// Puts every block that ran into a run.
    fn contract(&mut self, nodes: &[LayoutNode]) {
        let hot = self.blocks.iter().filter(|block| block.count > 0).count();
        self.runs.reserve(hot);
        let mut placed = 0;
        // The first pass starts a run at each block that need not follow another. The blocks that
        // remain form closed cycles, which may be cut anywhere.
        for open_cycles in [false, true] {
            for first in 0..nodes.len() as u32 {
                if placed == hot {
                    return;
                }
                let block = &self.blocks[first as usize];
                if block.count > 0
                    && block.run == NONE
                    && (open_cycles || !self.is_forced(block.hot_predecessor.0, first))
                {
                    placed += self.add_run(nodes, first);
                }
            }
        }
    }

    /// Adds the run that starts at block `first`, and returns the number of blocks in it.
    fn add_run(&mut self, nodes: &[LayoutNode], first: u32) -> usize {
        let (mut last, mut size, mut count, mut length) = (first, 0, 0.0, 0);
        loop {
            let block = &mut self.blocks[last as usize];
            block.run = self.runs.len() as u32;
            size += i64::from(nodes[last as usize].size.max(1));
            count += block.count as f64;
            length += 1;
            let next = block.hot_successor.0;
            if next == first || !self.is_forced(last, next) {
                break;
            }
            last = next;
        }
        self.runs.push(BlockRun {
            first,
            last,
            size,
            count,
        });
        length
    }

    fn collect_jumps(&mut self, edges: &[LayoutEdge]) {
        self.jumps.reserve(2 * self.runs.len());
        for edge in edges.iter().filter(|edge| edge.count > 0) {
            let source = &self.blocks[edge.from as usize];
            let (from, to) = (source.run, self.blocks[edge.to as usize].run);
            if from == to {
                continue;
            }
            let count = edge.count as f64;
            let mut fall_through = count;
            if source.successor != SoleNeighbour::SEVERAL {
                fall_through *= UNCONDITIONAL_WEIGHT;
            }
            if edge.to == edge.from + 1 {
                fall_through *= INPUT_ORDER_WEIGHT;
            }
            self.jumps.push(RunJump {
                from,
                to,
                count,
                fall_through,
            });
        }
    }

    /// Fills `incident` and `incident_start` with a counting sort.
    fn index_jumps(&mut self) {
        let mut start = vec![0; self.runs.len() + 1];
        for jump in &self.jumps {
            start[jump.from as usize] += 1;
            start[jump.to as usize] += 1;
        }
        for run in 1..start.len() {
            start[run] += start[run - 1];
        }
        self.incident = vec![0; 2 * self.jumps.len()];
        for (index, jump) in self.jumps.iter().enumerate().rev() {
            for run in [jump.from as usize, jump.to as usize] {
                start[run] -= 1;
                self.incident[start[run] as usize] = index as u32;
            }
        }
        self.incident_start = start;
    }
}

/// Finds each block's neighbours, and raises its count to that of its hottest edge. The entry
/// always counts as having run.
fn find_neighbours(nodes: &[LayoutNode], edges: &[LayoutEdge]) -> Vec<BlockNeighbours> {
    let mut blocks: Vec<_> = nodes
        .iter()
        .map(|node| BlockNeighbours {
            count: node.count,
            successor: SoleNeighbour::NOBODY,
            hot_successor: SoleNeighbour::NOBODY,
            hot_predecessor: SoleNeighbour::NOBODY,
            run: NONE,
        })
        .collect();
    blocks[0].count = blocks[0].count.max(1);
    for edge in edges {
        let from = &mut blocks[edge.from as usize];
        from.successor.add(edge.to);
        from.count = from.count.max(edge.count);
        if edge.count > 0 && edge.from != edge.to {
            from.hot_successor.add(edge.to);
            let to = &mut blocks[edge.to as usize];
            to.hot_predecessor.add(edge.from);
            to.count = to.count.max(edge.count);
        }
    }
    blocks
}
