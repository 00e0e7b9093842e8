//! Packs fragments into the holes that dead code leaves.
//!
//! This runs before the link, so sizes are as emitted. Relaxation only shrinks fragments, and a
//! fragment that starts earlier never ends later, so what fits here still fits afterwards.

use std::cmp::Reverse;
use std::ops::Range;

use hashbrown::HashMap;
use relace_linker::{BlockId, LinkGraph, SectionId};

/// To keep the order, a fragment may pass over twice its size in free bytes, and this many more.
const SKIP_BYTES: u64 = 4096;
/// Fragments above this size are scattered first, the largest first, while there are still large
/// holes.
const LARGE: u32 = 1024;
/// How many holes a fragment tries that have room for its size, but perhaps not for its alignment.
/// After that it asks for a hole with room for the padding too.
const ATTEMPTS: usize = 4;

/// A fragment that needs a hole.
#[derive(Clone, Copy)]
pub(super) struct UnpackedFragment {
    /// The section that it was emitted for.
    pub(super) origin: SectionId,
    pub(super) block: BlockId,
}

/// Fragments of one section that follow each other in one hole.
pub(super) struct PackedRun {
    pub(super) address: u64,
    pub(super) origin: SectionId,
    pub(super) blocks: Vec<BlockId>,
}

/// The holes, which are numbered by address, and what has been put into them.
pub(super) struct HolePacker<'a> {
    graph: &'a LinkGraph<'a>,
    /// What is left of each hole. They fill from below.
    free: Vec<Range<u64>>,
    /// What each hole holds.
    runs: Vec<Vec<PackedRun>>,
    /// The fragments that must lie above the one with their function's entry, each mapped to that
    /// one.
    entries: HashMap<BlockId, BlockId>,
    /// The hole of each fragment that was placed. It is filled in only if there are `entries`.
    hole_of: HashMap<BlockId, usize>,
}

impl<'a> HolePacker<'a> {
    pub(super) fn new(
        holes: &[Range<u64>],
        entries: HashMap<BlockId, BlockId>,
        graph: &'a LinkGraph<'a>,
    ) -> Self {
        Self {
            graph,
            free: holes.to_vec(),
            runs: holes.iter().map(|_| Vec::new()).collect(),
            entries,
            hole_of: HashMap::new(),
        }
    }

    /// The first hole that `block` may take. `None` if it must lie above one that is in no hole.
    fn lowest_hole(&self, block: BlockId) -> Option<usize> {
        (self.entries.get(&block)).map_or(Some(0), |entry| self.hole_of.get(entry).copied())
    }

    /// Where `block` ends if the one before it ends at `address`.
    pub(super) fn end_of(&self, block: BlockId, address: u64) -> u64 {
        address + self.graph.block_padding(block, address) + u64::from(self.graph.block_size(block))
    }

    fn room(&self, hole: usize) -> u64 {
        self.free[hole].end - self.free[hole].start
    }

    /// Puts a fragment at the lowest free address of `hole`. Returns false if it does not fit or
    /// may not go there.
    fn put(&mut self, UnpackedFragment { origin, block }: UnpackedFragment, hole: usize) -> bool {
        let address = self.free[hole].start;
        let end = self.end_of(block, address);
        if end > self.free[hole].end || self.lowest_hole(block).is_none_or(|it| hole < it) {
            return false;
        }
        self.free[hole].start = end;
        if !self.entries.is_empty() {
            self.hole_of.insert(block, hole);
        }
        match self.runs[hole].last_mut() {
            Some(run) if run.origin == origin => run.blocks.push(block),
            _ => self.runs[hole].push(PackedRun {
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
    ) -> Vec<UnpackedFragment> {
        let mut left_over = Vec::new();
        for &section in sections {
            'blocks: for &block in self.graph.section_blocks(section) {
                let fragment = UnpackedFragment {
                    origin: section,
                    block,
                };
                let mut may_skip = 2 * u64::from(self.graph.block_size(block)) + SKIP_BYTES;
                for hole in holes.clone() {
                    if self.put(fragment, hole) {
                        holes.start = hole;
                        continue 'blocks;
                    }
                    match may_skip.checked_sub(self.room(hole)) {
                        Some(rest) => may_skip = rest,
                        None => break,
                    }
                }
                left_over.push(fragment);
            }
        }
        left_over
    }

    /// Puts each fragment into the lowest hole that takes it, so neighbours tend to stay near.
    pub(super) fn scatter(&mut self, mut fragments: Vec<UnpackedFragment>) {
        let size = |fragment: &UnpackedFragment| self.graph.block_size(fragment.block);
        // Fragments that must lie above an entry come last, when that has its hole. The sort is
        // stable, so small fragments keep their order.
        fragments.sort_by_key(|fragment| {
            (
                self.entries.contains_key(&fragment.block),
                Reverse(size(fragment).max(LARGE)),
            )
        });
        let mut rooms = FreeSpaceTree::new((0..self.free.len()).map(|hole| self.room(hole)));
        for fragment in fragments {
            let size = u64::from(self.graph.block_size(fragment.block));
            // Address 1 needs the most padding, unless the fragment has a limit on its padding.
            let padded = size + self.graph.block_padding(fragment.block, 1);
            let Some(mut from) = self.lowest_hole(fragment.block) else {
                continue;
            };
            for wanted in [size; ATTEMPTS].into_iter().chain([padded]) {
                let Some(hole) = rooms.first_with(wanted, from) else {
                    break;
                };
                if self.put(fragment, hole) {
                    rooms.set(hole, self.room(hole));
                    break;
                }
                from = hole + 1;
            }
        }
    }

    /// The addresses from the first fragment that has been placed so far to the end of the last.
    pub(super) fn extent(&self) -> Option<Range<u64>> {
        let first = self.runs.iter().flatten().next()?;
        let last = self.runs.iter().rposition(|it| !it.is_empty())?;
        Some(first.address..self.free[last].start)
    }

    /// The runs of fragments, by address.
    pub(super) fn finish(self) -> Vec<PackedRun> {
        self.runs.into_iter().flatten().collect()
    }
}

/// Finds the first hole with enough room in logarithmic time. It is a complete binary tree in an
/// array, with the root at index 1 and a leaf for each hole. Every other node holds the most room
/// of any leaf below it.
struct FreeSpaceTree(Vec<u64>);

impl FreeSpaceTree {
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

    /// The first hole, from number `from` on, that has this much room. `from` may be at most the
    /// number of holes.
    fn first_with(&self, room: u64, from: usize) -> Option<usize> {
        let (leaves, room) = (self.0.len() / 2, room.max(1));
        let mut node = leaves + from;
        while self.0[node] < room {
            // Climb while the node is a right child, and then step to the subtree on its right.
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
        let tree = FreeSpaceTree::new(rooms.iter().copied());
        for (room, from) in (1..10).flat_map(|room| (0..=count).map(move |from| (room, from))) {
            let scanned = (from..count).find(|&hole| rooms[hole] >= room);
            assert_eq!(tree.first_with(room, from), scanned);
        }
    }
}
