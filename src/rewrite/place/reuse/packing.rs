//! Packs fragments into holes. Their sizes are those before relaxation, which only shrinks them.

use std::cmp::Reverse;
use std::ops::Range;

use hashbrown::HashMap;
use relace_linker::{BlockId, LinkGraph, SectionId};

/// To keep the order, a fragment may pass over twice its size in free bytes, and this many more.
const SKIP_BYTES: u64 = 4096;
/// Fragments of this size choose their holes first, while large ones are left.
const LARGE: u32 = 1024;
/// How many holes a fragment tries that are large enough but for its alignment.
const ATTEMPTS: usize = 4;

/// A fragment, after the section that it was emitted for.
type Item = (SectionId, BlockId);

/// Fragments of one section that follow each other in one hole.
pub(super) struct Piece {
    pub(super) address: u64,
    pub(super) origin: SectionId,
    pub(super) blocks: Vec<BlockId>,
}

pub(super) struct Packing<'a> {
    graph: &'a LinkGraph<'a>,
    /// What is left of each hole. They fill from below.
    free: Vec<Range<u64>>,
    /// For each hole.
    pieces: Vec<Vec<Piece>>,
    /// Fragments that must lie above another one, which is that of their function's entry.
    entries: HashMap<BlockId, BlockId>,
    /// The hole of each fragment that was placed, if any must lie above another.
    holes: HashMap<BlockId, usize>,
}

impl<'a> Packing<'a> {
    pub(super) fn new(
        holes: &[Range<u64>],
        entries: HashMap<BlockId, BlockId>,
        graph: &'a LinkGraph<'a>,
    ) -> Self {
        Self {
            graph,
            free: holes.to_vec(),
            pieces: holes.iter().map(|_| Vec::new()).collect(),
            entries,
            holes: HashMap::new(),
        }
    }

    /// The first hole that `block` may take. `None` if it must lie above one that is in no hole.
    fn lowest_hole(&self, block: BlockId) -> Option<usize> {
        (self.entries.get(&block)).map_or(Some(0), |entry| self.holes.get(entry).copied())
    }

    /// Where `block` ends if the one before it ends at `address`.
    pub(super) fn end_of(&self, block: BlockId, address: u64) -> u64 {
        address + self.graph.block_padding(block, address) + u64::from(self.graph.block_size(block))
    }

    fn room(&self, hole: usize) -> u64 {
        self.free[hole].end - self.free[hole].start
    }

    /// Returns whether it fitted.
    fn put(&mut self, (origin, block): Item, hole: usize) -> bool {
        let address = self.free[hole].start;
        let end = self.end_of(block, address);
        if end > self.free[hole].end || self.lowest_hole(block).is_none_or(|it| hole < it) {
            return false;
        }
        self.free[hole].start = end;
        if !self.entries.is_empty() {
            self.holes.insert(block, hole);
        }
        match self.pieces[hole].last_mut() {
            Some(piece) if piece.origin == origin => piece.blocks.push(block),
            _ => self.pieces[hole].push(Piece {
                address,
                origin,
                blocks: vec![block],
            }),
        }
        true
    }

    /// Lays the fragments of `sections` through `holes`, never going back. Returns those left over.
    pub(super) fn lay_in_order(
        &mut self,
        sections: &[SectionId],
        mut holes: Range<usize>,
    ) -> Vec<Item> {
        let mut left_over = Vec::new();
        for &section in sections {
            'blocks: for &block in self.graph.section_blocks(section) {
                let mut may_skip = 2 * u64::from(self.graph.block_size(block)) + SKIP_BYTES;
                for hole in holes.clone() {
                    if self.put((section, block), hole) {
                        holes.start = hole;
                        continue 'blocks;
                    }
                    match may_skip.checked_sub(self.room(hole)) {
                        Some(rest) => may_skip = rest,
                        None => break,
                    }
                }
                left_over.push((section, block));
            }
        }
        left_over
    }

    /// Puts each fragment into the lowest hole that takes it, so neighbours tend to stay near.
    pub(super) fn scatter(&mut self, mut items: Vec<Item>) {
        let size = |item: &Item| self.graph.block_size(item.1);
        items.sort_by_key(|item| {
            (
                self.entries.contains_key(&item.1),
                Reverse(size(item).max(LARGE)),
            )
        });
        let mut rooms = Rooms::new((0..self.free.len()).map(|hole| self.room(hole)));
        for item in items {
            let size = u64::from(self.graph.block_size(item.1));
            // No address asks for more padding than an odd one, if padding has no limit.
            let padded = size + self.graph.block_padding(item.1, 1);
            let Some(mut from) = self.lowest_hole(item.1) else {
                continue;
            };
            for wanted in [size; ATTEMPTS].into_iter().chain([padded]) {
                let Some(hole) = rooms.first_with(wanted, from) else {
                    break;
                };
                if self.put(item, hole) {
                    rooms.set(hole, self.room(hole));
                    break;
                }
                from = hole + 1;
            }
        }
    }

    /// From the first fragment so far to the end of the last.
    pub(super) fn extent(&self) -> Option<Range<u64>> {
        let first = self.pieces.iter().flatten().next()?;
        let last = self.pieces.iter().rposition(|it| !it.is_empty())?;
        Some(first.address..self.free[last].start)
    }

    /// By address.
    pub(super) fn finish(self) -> Vec<Piece> {
        self.pieces.into_iter().flatten().collect()
    }
}

/// A binary tree over the holes, in which each node holds the most room below it. The root is 1.
struct Rooms(Vec<u64>);

impl Rooms {
    fn new(rooms: impl ExactSizeIterator<Item = u64>) -> Self {
        let mut tree = Self(vec![0; 2 * (rooms.len() + 1).next_power_of_two()]);
        rooms.enumerate().for_each(|(hole, it)| tree.set(hole, it));
        tree
    }

    fn set(&mut self, hole: usize, room: u64) {
        let mut node = self.0.len() / 2 + hole;
        self.0[node] = room;
        while node > 1 {
            node /= 2;
            self.0[node] = self.0[2 * node].max(self.0[2 * node + 1]);
        }
    }

    /// The first hole with this much room, `from` one that is at most the number of holes.
    fn first_with(&self, room: u64, from: usize) -> Option<usize> {
        let (leaves, room) = (self.0.len() / 2, room.max(1));
        let mut node = leaves + from;
        while self.0[node] < room {
            // Up past the subtrees that end here, and on to the next.
            node = (node >> node.trailing_ones())
                .checked_add(1)
                .filter(|&it| it > 1)?;
        }
        while node < leaves {
            node = 2 * node + usize::from(self.0[2 * node] < room);
        }
        Some(node - leaves)
    }
}

#[test]
fn the_tree_finds_what_a_scan_finds() {
    let mut random = fastrand::Rng::with_seed(1);
    for count in 0..20 {
        let rooms: Vec<u64> = (0..count).map(|_| random.u64(..9)).collect();
        let tree = Rooms::new(rooms.iter().copied());
        for (room, from) in (1..10).flat_map(|room| (0..=count).map(move |from| (room, from))) {
            let scanned = (from..count).find(|&hole| rooms[hole] >= room);
            assert_eq!(tree.first_with(room, from), scanned);
        }
    }
}
