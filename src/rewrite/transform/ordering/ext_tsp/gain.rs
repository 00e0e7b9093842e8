//! Finds the merge of two chains that raises the ext-TSP score most.
//!
//! A chain is a sequence of *runs* of blocks. Call the two chains X and Y. Y may be appended to X,
//! or X may be cut into X1 and X2 and the three pieces arranged as `X1 Y X2`, `X2 X1 Y` or
//! `Y X2 X1`. Both chains are tried in the role of X.
//!
//! Scoring the whole result for every possible cut would take quadratic time, so two things are
//! done instead:
//!
//! - Only the jumps whose length changes are scored. A piece moves as a whole, so those are the
//!   jumps between X and Y, which scored nothing before, and the jumps that cross the cut. An
//!   arrangement is then just a *shift*, in bytes, of each piece against the others.
//! - Only promising cuts are tried: those that let a hot jump between X and Y become a
//!   fall-through, and those at nearby *seams*, where X has no fall-through to lose.

use super::NONE;
use super::chains::{ChainMerge, MergeShape, RunChains};
use super::graph::{HotGraph, RunJump};

/// The score of the shortest jump, where a fall-through scores one.
const JUMP_WEIGHT: f64 = 0.1;
/// The distances in bytes at which the score of a forward and of a backward jump has fallen to
/// zero.
const FORWARD_REACH: f64 = 1024.0;
const BACKWARD_REACH: f64 = 640.0;
/// The most runs in one chain, which bounds the work of a merge.
const LONGEST_CHAIN: u32 = 512;
/// Chains are not merged if their counts per byte differ by more than this factor, which keeps
/// rarely run code out of hot cache lines.
const DENSITY_RATIO: f64 = 100.0;
/// A cut is given up when scoring it means visiting more jumps than this.
const CUT_EFFORT: usize = 2048;
/// Cuts are tried only near this many of the hottest jumps between two chains.
const GUIDING_JUMPS: usize = 8;
/// How many runs away from a jump's end a seam is looked for.
const SEAM_SEARCH: usize = 16;

/// A jump with the present positions of its two ends.
#[derive(Clone, Copy)]
struct PositionedJump {
    /// The jump's index in the graph.
    index: u32,
    /// The end of the source run.
    source: i64,
    /// The start of the target run.
    target: i64,
    source_chain: u32,
    count: f64,
    fall_through: f64,
}

impl PositionedJump {
    fn new(index: u32, jump: &RunJump, chains: &RunChains) -> Self {
        let source = chains.place(jump.from);
        Self {
            index,
            source: source.end,
            target: chains.place(jump.to).start,
            source_chain: source.chain,
            count: jump.count,
            fall_through: jump.fall_through,
        }
    }

    /// Returns the jump's score if its target moves by `shift` bytes relative to its source.
    fn score(&self, shift: i64) -> f64 {
        let distance = self.target + shift - self.source;
        if distance == 0 {
            return self.fall_through;
        }
        let slope = if distance > 0 {
            1.0 / FORWARD_REACH
        } else {
            -1.0 / BACKWARD_REACH
        };
        self.count * JUMP_WEIGHT * (1.0 - distance as f64 * slope).max(0.0)
    }
}

/// Evaluates pairs of chains. Its buffers are reused from one pair to the next.
#[derive(Default)]
pub(super) struct MergeEvaluator {
    /// The jumps between the two chains, in either direction.
    between: Vec<PositionedJump>,
    /// The jumps within X that cross the cut being tried.
    across: Vec<PositionedJump>,
    tried_cuts: Vec<u32>,
    /// The best merge of this pair so far, with its gain.
    best: Option<(f64, ChainMerge)>,
}

impl MergeEvaluator {
    /// Returns the best merge of two chains with its gain, or `None` if no merge is allowed or
    /// gains anything.
    pub(super) fn best_merge(
        &mut self,
        graph: &HotGraph,
        chains: &RunChains,
        [a, b]: [u32; 2],
    ) -> Option<(f64, ChainMerge)> {
        self.collect_between(graph, chains, a, b);
        let (density_a, density_b) = (chains.density(a), chains.density(b));
        if chains.chain(a).length + chains.chain(b).length > LONGEST_CHAIN
            || density_a.max(density_b) > DENSITY_RATIO * density_a.min(density_b)
        {
            return None;
        }
        if self.between.len() > GUIDING_JUMPS {
            self.between.sort_by(|a, b| b.count.total_cmp(&a.count));
        }
        self.best = None;
        for (x, y) in [(a, b), (b, a)] {
            // Run 0 holds the function's entry, so nothing may be placed before it.
            if chains.chain(y).head != 0 {
                let shift = chains.span(x).1 - chains.span(y).0;
                let gain = self.score_between(x, i64::MAX, [shift, shift]);
                self.keep_if_better(gain, ChainMerge::append(x, y));
            }
        }
        for (x, y) in [(a, b), (b, a)] {
            if chains.chain(x).length > 1 {
                self.try_cuts(graph, chains, x, y);
            }
        }
        self.best
    }

    /// Returns the indices of the jumps between the two chains that were evaluated last.
    pub(super) fn jumps_between(&self) -> impl Iterator<Item = u32> {
        self.between.iter().map(|jump| jump.index)
    }

    /// Fills `between`, by walking whichever chain has fewer jumps.
    fn collect_between(&mut self, graph: &HotGraph, chains: &RunChains, a: u32, b: u32) {
        let a_is_cheaper = chains.chain(a).degree <= chains.chain(b).degree;
        let (walked, other) = if a_is_cheaper { (a, b) } else { (b, a) };
        self.between.clear();
        for run in chains.runs(walked) {
            for &index in graph.incident(run) {
                let jump = &graph.jumps[index as usize];
                // One end of the jump is `run`, so the exclusive or gives the other end.
                if chains.place(jump.from ^ jump.to ^ run).chain == other {
                    self.between.push(PositionedJump::new(index, jump, chains));
                }
            }
        }
    }

    fn best_gain(&self) -> f64 {
        self.best.map_or(0.0, |(gain, _)| gain)
    }

    fn keep_if_better(&mut self, gain: f64, merge: ChainMerge) {
        if gain > self.best_gain() {
            self.best = Some((gain, merge));
        }
    }

    /// Returns the score of the jumps between X and Y, if Y moves by `shifts[0]` relative to X1 and
    /// by `shifts[1]` relative to X2. `cut` is the position at which X2 starts.
    fn score_between(&self, x: u32, cut: i64, shifts: [i64; 2]) -> f64 {
        let score = |jump: &PositionedJump| {
            if jump.source_chain == x {
                jump.score(shifts[usize::from(jump.source > cut)])
            } else {
                jump.score(-shifts[usize::from(jump.target >= cut)])
            }
        };
        self.between.iter().map(score).sum()
    }

    /// Tries to cut X near its end of each of the hottest jumps between the two chains: directly
    /// there if the jump could then fall through, and at the nearest seam on either side.
    fn try_cuts(&mut self, graph: &HotGraph, chains: &RunChains, x: u32, y: u32) {
        self.tried_cuts.clear();
        for guide in 0..self.between.len().min(GUIDING_JUMPS) {
            let jump = &graph.jumps[self.between[guide].index as usize];
            let (run, falls_through, cut) = if self.between[guide].source_chain == x {
                (
                    jump.from,
                    jump.to == chains.chain(y).head,
                    chains.place(jump.from).next,
                )
            } else {
                (jump.to, jump.from == chains.chain(y).tail, jump.to)
            };
            if falls_through {
                self.try_cut(graph, chains, x, y, cut);
            }
            for cut in chains.seams_around(run, SEAM_SEARCH) {
                self.try_cut(graph, chains, x, y, cut);
            }
        }
    }

    /// Scores the three arrangements in which X2 starts with the run `cut`.
    fn try_cut(&mut self, graph: &HotGraph, chains: &RunChains, x: u32, y: u32, cut: u32) {
        if cut == NONE || cut == chains.chain(x).head || self.tried_cuts.contains(&cut) {
            return;
        }
        self.tried_cuts.push(cut);
        let ((x_start, x_end), (y_start, y_end)) = (chains.span(x), chains.span(y));
        let position = chains.place(cut).start;
        let (x_has_entry, y_has_entry) = (chains.chain(x).head == 0, chains.chain(y).head == 0);
        let (after_x1, before_x2) = (position - y_start, position - y_end);
        let rotation = x_start - x_end;
        // Each row is a shape, whether it keeps the function's entry first, the shifts of Y
        // relative to X1 and to X2, and the shift of X2 relative to X1.
        let shapes = [
            (
                MergeShape::Insert,
                !y_has_entry,
                [after_x1, before_x2],
                y_end - y_start,
            ),
            (
                MergeShape::RotateThenAppend,
                !x_has_entry && !y_has_entry,
                [after_x1, after_x1 - rotation],
                rotation,
            ),
            (
                MergeShape::RotateThenPrepend,
                !x_has_entry,
                [before_x2 + rotation, before_x2],
                rotation,
            ),
        ];
        let lost_fall_through = chains.place(cut).fallen_into;
        let mut collected = false;
        for (shape, allowed, y_shifts, x2_shift) in shapes {
            if !allowed {
                continue;
            }
            let between = self.score_between(x, position, y_shifts);
            // Most cuts lose more by the fall-through that they break than they could gain. This
            // estimate rejects them without a walk over X.
            let closed_loop = if shape == MergeShape::Insert {
                0.0
            } else {
                chains.chain(x).loop_score
            };
            if between + closed_loop - lost_fall_through * (1.0 - JUMP_WEIGHT) <= self.best_gain() {
                continue;
            }
            if !collected && !self.collect_across(graph, chains, x, cut) {
                return;
            }
            collected = true;
            let change = |jump: &PositionedJump| {
                let forward = jump.target >= position;
                jump.score(if forward { x2_shift } else { -x2_shift }) - jump.score(0)
            };
            let within: f64 = self.across.iter().map(change).sum();
            self.keep_if_better(between + within, ChainMerge { x, y, cut, shape });
        }
    }

    /// Fills `across`, by walking the shorter side of the cut. Returns false if that would exceed
    /// [`CUT_EFFORT`].
    fn collect_across(&mut self, graph: &HotGraph, chains: &RunChains, x: u32, cut: u32) -> bool {
        let (start, end) = chains.span(x);
        let position = chains.place(cut).start;
        let walk_x2 = end - position <= position - start;
        let (first, stop) = if walk_x2 {
            (cut, NONE)
        } else {
            (chains.chain(x).head, cut)
        };
        self.across.clear();
        let mut effort = 0;
        for run in chains.runs_from(first).take_while(|&run| run != stop) {
            effort += graph.incident(run).len();
            if effort > CUT_EFFORT {
                return false;
            }
            for &index in graph.incident(run) {
                let jump = &graph.jumps[index as usize];
                let other = chains.place(jump.from ^ jump.to ^ run);
                if other.chain == x && (other.start >= position) != walk_x2 {
                    self.across.push(PositionedJump::new(index, jump, chains));
                }
            }
        }
        true
    }
}
