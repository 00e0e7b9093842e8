//! Finds the best way to merge two chains, scoring only the jumps whose length would change.

use super::NONE;
use super::chains::{Chains, Merge, Shape};
use super::graph::{HotGraph, Jump};

const JUMP_WEIGHT: f64 = 0.1;
const FORWARD_REACH: f64 = 1024.0;
const BACKWARD_REACH: f64 = 640.0;
/// In runs. Bounds the work of one merge.
const LONGEST_CHAIN: u32 = 512;
/// Lukewarm code stays out of hot cache lines.
const DENSITY_RATIO: f64 = 100.0;
/// A cut is given up when scoring it means visiting more jumps than this.
const CUT_EFFORT: usize = 2048;
/// How many of the hottest jumps between two chains suggest cuts.
const GUIDING_JUMPS: usize = 8;
/// How many runs away from a jump's end a seam is looked for.
const SEAM_SEARCH: usize = 16;

/// A jump with the present positions of its two ends.
#[derive(Clone, Copy)]
struct Placed {
    index: u32,
    /// The end of the source run.
    source: i64,
    target: i64,
    source_chain: u32,
    count: f64,
    fall_through: f64,
}

impl Placed {
    fn new(index: u32, jump: &Jump, chains: &Chains) -> Self {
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

    /// The score once the target has moved by `shift` against the source.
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

/// Buffers that are reused from pair to pair.
#[derive(Default)]
pub(super) struct Appraiser {
    between: Vec<Placed>,
    /// The jumps within X that cross the cut being tried.
    across: Vec<Placed>,
    tried_cuts: Vec<u32>,
    best: Option<(f64, Merge)>,
}

impl Appraiser {
    /// The merge of the pair that gains most, if any gains at all.
    pub(super) fn best_merge(
        &mut self,
        graph: &HotGraph,
        chains: &Chains,
        [a, b]: [u32; 2],
    ) -> Option<(f64, Merge)> {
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
            if chains.chain(y).head != 0 {
                let shift = chains.span(x).1 - chains.span(y).0;
                let gain = self.score_between(x, i64::MAX, [shift, shift]);
                self.offer(gain, Merge::append(x, y));
            }
        }
        for (x, y) in [(a, b), (b, a)] {
            if chains.chain(x).length > 1 {
                self.try_cuts(graph, chains, x, y);
            }
        }
        self.best
    }

    /// The jumps between the last pair appraised.
    pub(super) fn jumps_between(&self) -> impl Iterator<Item = u32> {
        self.between.iter().map(|jump| jump.index)
    }

    fn collect_between(&mut self, graph: &HotGraph, chains: &Chains, a: u32, b: u32) {
        let a_is_cheaper = chains.chain(a).degree <= chains.chain(b).degree;
        let (walked, other) = if a_is_cheaper { (a, b) } else { (b, a) };
        self.between.clear();
        for run in chains.runs(walked) {
            for &index in graph.incident(run) {
                let jump = &graph.jumps[index as usize];
                if chains.place(jump.from ^ jump.to ^ run).chain == other {
                    self.between.push(Placed::new(index, jump, chains));
                }
            }
        }
    }

    fn best_gain(&self) -> f64 {
        self.best.map_or(0.0, |(gain, _)| gain)
    }

    fn offer(&mut self, gain: f64, merge: Merge) {
        if gain > self.best_gain() {
            self.best = Some((gain, merge));
        }
    }

    /// Scores the jumps between X and Y when Y moves by `shifts` against X1 and against X2.
    fn score_between(&self, x: u32, cut: i64, shifts: [i64; 2]) -> f64 {
        let score = |jump: &Placed| {
            if jump.source_chain == x {
                jump.score(shifts[usize::from(jump.source > cut)])
            } else {
                jump.score(-shifts[usize::from(jump.target >= cut)])
            }
        };
        self.between.iter().map(score).sum()
    }

    /// Cuts X where that makes a new fall-through, and at the seams nearest to Y's neighbours.
    fn try_cuts(&mut self, graph: &HotGraph, chains: &Chains, x: u32, y: u32) {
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

    fn try_cut(&mut self, graph: &HotGraph, chains: &Chains, x: u32, y: u32, cut: u32) {
        if cut == NONE || cut == chains.chain(x).head || self.tried_cuts.contains(&cut) {
            return;
        }
        self.tried_cuts.push(cut);
        let ((x_start, x_end), (y_start, y_end)) = (chains.span(x), chains.span(y));
        let position = chains.place(cut).start;
        let (x_has_entry, y_has_entry) = (chains.chain(x).head == 0, chains.chain(y).head == 0);
        let (after_x1, before_x2) = (position - y_start, position - y_end);
        let rotation = x_start - x_end;
        // Whether it is allowed, Y's shifts against X1 and X2, and X2's shift against X1.
        let shapes = [
            (
                Shape::Insert,
                !y_has_entry,
                [after_x1, before_x2],
                y_end - y_start,
            ),
            (
                Shape::RotateThenAppend,
                !x_has_entry && !y_has_entry,
                [after_x1, after_x1 - rotation],
                rotation,
            ),
            (
                Shape::RotateThenPrepend,
                !x_has_entry,
                [before_x2 + rotation, before_x2],
                rotation,
            ),
        ];
        let broken = chains.place(cut).fallen_into;
        let mut collected = false;
        for (shape, allowed, y_shifts, x2_shift) in shapes {
            if !allowed {
                continue;
            }
            let between = self.score_between(x, position, y_shifts);
            // Most cuts break more than they could make, which shows without a walk over X.
            let closed = if shape == Shape::Insert {
                0.0
            } else {
                chains.chain(x).loop_score
            };
            if between + closed - broken * (1.0 - JUMP_WEIGHT) <= self.best_gain() {
                continue;
            }
            if !collected && !self.collect_across(graph, chains, x, cut) {
                return;
            }
            collected = true;
            let change = |jump: &Placed| {
                let forward = jump.target >= position;
                jump.score(if forward { x2_shift } else { -x2_shift }) - jump.score(0)
            };
            let within: f64 = self.across.iter().map(change).sum();
            self.offer(between + within, Merge { x, y, cut, shape });
        }
    }

    /// Walks the shorter side of the cut. False if that is too much work.
    fn collect_across(&mut self, graph: &HotGraph, chains: &Chains, x: u32, cut: u32) -> bool {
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
                    self.across.push(Placed::new(index, jump, chains));
                }
            }
        }
        true
    }
}
