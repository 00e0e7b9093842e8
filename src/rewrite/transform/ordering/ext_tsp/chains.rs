//! The chains that ext-TSP merges.
//!
//! A chain is a sequence of *runs* (blocks that always ran one after another) that will be placed
//! together. It is a doubly linked list, and each run knows its position in bytes, so the length of
//! a jump can be found without a walk. Positions need not start at zero and may be negative, which
//! lets a merge at either end of a long chain leave that chain's runs untouched.
//!
//! Run 0 holds the function's entry, and must remain the head of its chain.

use super::NONE;
use super::graph::{HotGraph, RunJump};

/// Where a run lies at present. Positions can be compared only within one chain.
pub(super) struct RunPlace {
    pub(super) chain: u32,
    /// The neighbouring runs in the chain, or [`NONE`] at its ends.
    pub(super) previous: u32,
    pub(super) next: u32,
    pub(super) start: i64,
    pub(super) end: i64,
    /// The score of the fall-through from the previous run. If it is zero, the chain has a *seam*
    /// before this run, where it can be cut without losing a fall-through.
    pub(super) fallen_into: f64,
}

/// A chain, from the run `head` to the run `tail`.
#[derive(Clone, Copy)]
pub(super) struct RunChain {
    pub(super) head: u32,
    pub(super) tail: u32,
    /// The number of runs, or zero once the chain has been merged into another.
    pub(super) length: u32,
    /// How many jumps start or end at its runs, which is the cost of visiting them all.
    pub(super) degree: u32,
    /// The score of a fall-through from the tail to the head, which a rotation would make.
    pub(super) loop_score: f64,
    /// The sum of the counts of its blocks.
    count: f64,
    /// The value of [`RunChains::clock`] when the chain last changed.
    changed_at: u32,
}

/// How chain Y is combined with chain X, which is whole or cut into X1 and X2.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MergeShape {
    /// X Y
    Append,
    /// X1 Y X2
    Insert,
    /// X2 X1 Y
    RotateThenAppend,
    /// Y X2 X1
    RotateThenPrepend,
}

/// One way to merge the chains `x` and `y`.
#[derive(Clone, Copy)]
pub(super) struct ChainMerge {
    pub(super) x: u32,
    pub(super) y: u32,
    /// The first run of X2; unused by [`MergeShape::Append`].
    pub(super) cut: u32,
    pub(super) shape: MergeShape,
}

impl ChainMerge {
    pub(super) fn append(x: u32, y: u32) -> Self {
        Self {
            x,
            y,
            cut: NONE,
            shape: MergeShape::Append,
        }
    }
}

/// All the chains of a function. At first, run `n` is alone in chain `n`.
pub(super) struct RunChains {
    /// Indexed by run.
    places: Vec<RunPlace>,
    chains: Vec<RunChain>,
    clock: u32,
}

impl RunChains {
    pub(super) fn new(graph: &HotGraph) -> Self {
        let (places, chains) = (0..)
            .zip(&graph.runs)
            .map(|(index, run)| {
                let place = RunPlace {
                    chain: index,
                    previous: NONE,
                    next: NONE,
                    start: 0,
                    end: run.size,
                    fallen_into: 0.0,
                };
                let chain = RunChain {
                    head: index,
                    tail: index,
                    length: 1,
                    degree: graph.incident(index).len() as u32,
                    loop_score: 0.0,
                    count: run.count,
                    changed_at: 1,
                };
                (place, chain)
            })
            .unzip();
        Self {
            places,
            chains,
            clock: 1,
        }
    }

    pub(super) fn place(&self, run: u32) -> &RunPlace {
        &self.places[run as usize]
    }

    pub(super) fn chain(&self, chain: u32) -> &RunChain {
        &self.chains[chain as usize]
    }

    /// The positions of a chain's first byte and of its end.
    pub(super) fn span(&self, chain: u32) -> (i64, i64) {
        let chain = self.chain(chain);
        (self.place(chain.head).start, self.place(chain.tail).end)
    }

    /// The chain's count per byte.
    pub(super) fn density(&self, chain: u32) -> f64 {
        let (start, end) = self.span(chain);
        self.chain(chain).count / (end - start) as f64
    }

    pub(super) fn runs(&self, chain: u32) -> impl Iterator<Item = u32> {
        self.runs_from(self.chain(chain).head)
    }

    /// Returns the run `first` and all that follow it in its chain.
    pub(super) fn runs_from(&self, first: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(first), |&run| {
            Some(self.place(run).next).filter(|&next| next != NONE)
        })
    }

    /// Looks for the nearest seam before `run` and the nearest after it, up to `limit` runs away.
    /// Returns the run that follows each seam, or [`NONE`] where none was found.
    pub(super) fn seams_around(&self, run: u32, limit: usize) -> [u32; 2] {
        let search = |mut run: u32, step: fn(&RunPlace) -> u32| {
            for _ in 0..limit {
                if run == NONE || self.place(run).fallen_into == 0.0 {
                    return run;
                }
                run = step(self.place(run));
            }
            NONE
        };
        [
            search(run, |place| place.previous),
            search(self.place(run).next, |place| place.next),
        ]
    }

    /// The chains at a jump's source and target, unless they are the same.
    pub(super) fn pair(&self, jump: &RunJump) -> Option<[u32; 2]> {
        let pair = [self.place(jump.from).chain, self.place(jump.to).chain];
        (pair[0] != pair[1]).then_some(pair)
    }

    /// A number that advances with each merge, by which a caller can tell that a gain is out of
    /// date.
    pub(super) fn clock(&self) -> u32 {
        self.clock
    }

    pub(super) fn changed_since(&self, pair: [u32; 2], clock: u32) -> bool {
        pair.iter()
            .any(|&chain| self.chain(chain).changed_at > clock)
    }

    /// Returns the merge that lets run `from` fall into run `to`, if `from` ends one chain and `to`
    /// starts another that is not the entry's.
    pub(super) fn joining(&self, from: u32, to: u32) -> Option<ChainMerge> {
        let (source, target) = (self.place(from), self.place(to));
        (to != 0 && source.chain != target.chain && source.next == NONE && target.previous == NONE)
            .then(|| ChainMerge::append(source.chain, target.chain))
    }

    /// Carries out `merge`. One of its two chains holds the result, and the other is left empty.
    pub(super) fn apply(&mut self, graph: &HotGraph, merge: ChainMerge) {
        let (x, y) = (*self.chain(merge.x), *self.chain(merge.y));
        let whole_y = (y.head, y.tail);
        let halves = || {
            (
                (x.head, self.place(merge.cut).previous),
                (merge.cut, x.tail),
            )
        };
        // The first and last run of each piece, in their new order.
        let pieces: &[(u32, u32)] = match merge.shape {
            MergeShape::Append => &[(x.head, x.tail), whole_y],
            MergeShape::Insert => &[halves().0, whole_y, halves().1],
            MergeShape::RotateThenAppend => &[halves().1, halves().0, whole_y],
            MergeShape::RotateThenPrepend => &[whole_y, halves().1, halves().0],
        };
        // The longer chain keeps its index and the position of its head, so that its runs need not
        // be visited if it is not cut.
        let (kept, gone) = if x.length >= y.length {
            (merge.x, merge.y)
        } else {
            (merge.y, merge.x)
        };
        let anchor = self.chain(kept).head;
        let before_anchor: i64 = pieces
            .iter()
            .take_while(|piece| piece.0 != anchor)
            .map(|&(first, last)| self.place(last).end - self.place(first).start)
            .sum();
        let mut position = self.place(anchor).start - before_anchor;
        let mut tail = NONE;
        for &(first, last) in pieces {
            self.relocate(first, last, kept, position);
            position = self.place(last).end;
            self.places[first as usize].previous = tail;
            self.places[first as usize].fallen_into = 0.0;
            if tail != NONE {
                self.places[first as usize].fallen_into = graph.fall_through(tail, first);
                self.places[tail as usize].next = first;
            }
            tail = last;
        }
        self.places[tail as usize].next = NONE;
        self.clock += 1;
        self.chains[gone as usize].length = 0;
        self.chains[kept as usize] = RunChain {
            head: pieces[0].0,
            tail,
            length: x.length + y.length,
            degree: x.degree + y.degree,
            loop_score: graph.fall_through(tail, pieces[0].0),
            count: x.count + y.count,
            changed_at: self.clock,
        };
    }

    /// Moves the runs from `first` to `last` into `chain`, so that they start at `position`.
    fn relocate(&mut self, first: u32, last: u32, chain: u32, position: i64) {
        let shift = position - self.place(first).start;
        if shift == 0 && self.place(first).chain == chain {
            return;
        }
        let mut run = first;
        loop {
            let place = &mut self.places[run as usize];
            place.chain = chain;
            place.start += shift;
            place.end += shift;
            if run == last {
                return;
            }
            run = place.next;
        }
    }

    /// Returns the chains in their final order: the entry's, and then the others from the highest
    /// count per byte down.
    pub(super) fn by_density(&self) -> Vec<u32> {
        let mut live: Vec<u32> = (0..self.chains.len() as u32)
            .filter(|&chain| self.chain(chain).length > 0)
            .collect();
        live.sort_unstable_by(|&a, &b| {
            let (head_a, head_b) = (self.chain(a).head, self.chain(b).head);
            (head_b == 0)
                .cmp(&(head_a == 0))
                .then(self.density(b).total_cmp(&self.density(a)))
                .then(head_a.cmp(&head_b))
        });
        live
    }
}
