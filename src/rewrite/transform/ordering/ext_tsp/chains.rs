//! Chains of runs as linked lists, with each run's position in bytes.

use super::NONE;
use super::graph::{HotGraph, Jump};

/// Where a run lies. Positions compare only within one chain.
pub(super) struct Place {
    pub(super) chain: u32,
    pub(super) previous: u32,
    pub(super) next: u32,
    pub(super) start: i64,
    pub(super) end: i64,
    /// The score of the fall-through from the previous run. Where it is zero, the chain has a seam.
    pub(super) fallen_into: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Chain {
    pub(super) head: u32,
    pub(super) tail: u32,
    /// In runs; zero once the chain has been merged into another.
    pub(super) length: u32,
    /// How many jump ends its runs hold, which is what a walk over it costs.
    pub(super) degree: u32,
    /// The score of a fall-through from the tail to the head, which a rotation would make.
    pub(super) loop_score: f64,
    count: f64,
    changed_at: u32,
}

/// How chain Y is combined with chain X, which is whole or cut into X1 and X2.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    /// X Y
    Append,
    /// X1 Y X2
    Insert,
    /// X2 X1 Y
    RotateThenAppend,
    /// Y X2 X1
    RotateThenPrepend,
}

#[derive(Clone, Copy)]
pub(super) struct Merge {
    pub(super) x: u32,
    pub(super) y: u32,
    /// The first run of X2; unused by [`Shape::Append`].
    pub(super) cut: u32,
    pub(super) shape: Shape,
}

impl Merge {
    pub(super) fn append(x: u32, y: u32) -> Self {
        Self {
            x,
            y,
            cut: NONE,
            shape: Shape::Append,
        }
    }
}

pub(super) struct Chains {
    places: Vec<Place>,
    chains: Vec<Chain>,
    clock: u32,
}

impl Chains {
    pub(super) fn new(graph: &HotGraph) -> Self {
        let (places, chains) = (0..)
            .zip(&graph.runs)
            .map(|(index, run)| {
                let place = Place {
                    chain: index,
                    previous: NONE,
                    next: NONE,
                    start: 0,
                    end: run.size,
                    fallen_into: 0.0,
                };
                let chain = Chain {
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

    pub(super) fn place(&self, run: u32) -> &Place {
        &self.places[run as usize]
    }

    pub(super) fn chain(&self, chain: u32) -> &Chain {
        &self.chains[chain as usize]
    }

    /// The positions of a chain's first byte and of its end.
    pub(super) fn span(&self, chain: u32) -> (i64, i64) {
        let chain = self.chain(chain);
        (self.place(chain.head).start, self.place(chain.tail).end)
    }

    pub(super) fn density(&self, chain: u32) -> f64 {
        let (start, end) = self.span(chain);
        self.chain(chain).count / (end - start) as f64
    }

    pub(super) fn runs(&self, chain: u32) -> impl Iterator<Item = u32> {
        self.runs_from(self.chain(chain).head)
    }

    pub(super) fn runs_from(&self, first: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(first), |&run| {
            Some(self.place(run).next).filter(|&next| next != NONE)
        })
    }

    /// The runs just after the nearest seams before and after `run`, or [`NONE`] for either.
    pub(super) fn seams_around(&self, run: u32, limit: usize) -> [u32; 2] {
        let search = |mut run: u32, step: fn(&Place) -> u32| {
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
    pub(super) fn pair(&self, jump: &Jump) -> Option<[u32; 2]> {
        let pair = [self.place(jump.from).chain, self.place(jump.to).chain];
        (pair[0] != pair[1]).then_some(pair)
    }

    /// Advances with each merge.
    pub(super) fn clock(&self) -> u32 {
        self.clock
    }

    pub(super) fn changed_since(&self, pair: [u32; 2], clock: u32) -> bool {
        pair.iter()
            .any(|&chain| self.chain(chain).changed_at > clock)
    }

    /// The merge that lets run `from` fall into run `to`, if both are free.
    pub(super) fn joining(&self, from: u32, to: u32) -> Option<Merge> {
        let (source, target) = (self.place(from), self.place(to));
        (to != 0 && source.chain != target.chain && source.next == NONE && target.previous == NONE)
            .then(|| Merge::append(source.chain, target.chain))
    }

    pub(super) fn apply(&mut self, graph: &HotGraph, merge: Merge) {
        let (x, y) = (*self.chain(merge.x), *self.chain(merge.y));
        let whole_y = (y.head, y.tail);
        let halves = || {
            (
                (x.head, self.place(merge.cut).previous),
                (merge.cut, x.tail),
            )
        };
        let pieces: &[(u32, u32)] = match merge.shape {
            Shape::Append => &[(x.head, x.tail), whole_y],
            Shape::Insert => &[halves().0, whole_y, halves().1],
            Shape::RotateThenAppend => &[halves().1, halves().0, whole_y],
            Shape::RotateThenPrepend => &[whole_y, halves().1, halves().0],
        };
        // The longer chain keeps its name and its head's position, so appending to it is cheap.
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
        self.chains[kept as usize] = Chain {
            head: pieces[0].0,
            tail,
            length: x.length + y.length,
            degree: x.degree + y.degree,
            loop_score: graph.fall_through(tail, pieces[0].0),
            count: x.count + y.count,
            changed_at: self.clock,
        };
    }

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

    /// The entry's chain, then the others from the densest down.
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
