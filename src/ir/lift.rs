//! Lifting: cuts the functions of a unit into basic blocks. It reads only their *sites*, the
//! instructions that transfer control or hold an address, and decodes nothing.
//!
//! There are three steps. First a bit is set at each offset where a block starts: the start of a
//! function, the target of a direct branch, the byte after an instruction that ends a block, and
//! each entry point that the caller knows of. Then the functions are cut at those bits. Last, the
//! blocks that can be reached from an entry are marked live.
//!
//! Blocks are numbered in address order, so a block's index is the number of bits before its own.
//! Keeping a running count for each word of bits turns a branch target into a block index with one
//! population count, and no search.

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;

use super::{
    Block, BlockIndex, Body, Decoded, Destination, EntryPoint, Exit, FunctionId, Part, Roles,
    SiteKind, bits,
};

/// One function of the unit that is to be lifted.
#[derive(Clone, Copy)]
pub(crate) struct LiftSource<'a> {
    pub(crate) id: FunctionId,
    pub(crate) code: Decoded<'a>,
    /// The address at which execution goes on if it runs off the end of the function.
    pub(crate) falls_to: Option<u64>,
    /// Keeps the no-operations that close a block, because a probe may name one of them.
    pub(crate) keeps_padding: bool,
}

/// The block starts of one function.
struct BlockStarts<'a> {
    /// A bit for each byte of the function.
    words: &'a mut [u64],
    /// The index of the first block that starts in each word.
    ranks: &'a mut [u32],
}

struct Lifter<'a, 'sources> {
    sources: &'sources [LiftSource<'a>],
    /// One for each of `sources`.
    starts: &'a mut [BlockStarts<'a>],
    outside: ArenaVec<'a, u64>,
}

/// Builds the body of a unit. `sources` must be in address order. Any of `entries` that does not
/// start an instruction of the unit is ignored.
pub(crate) fn lift<'a>(
    arena: &'a Bump,
    sources: &[LiftSource<'a>],
    entries: &[EntryPoint],
) -> Body<'a> {
    let starts = arena.alloc_slice_fill_iter(sources.iter().map(|source| BlockStarts {
        words: arena.alloc_slice_fill_copy(source.code.boundaries.len(), 0),
        ranks: arena.alloc_slice_fill_copy(source.code.boundaries.len(), 0),
    }));
    let mut lifter = Lifter {
        sources,
        starts,
        outside: ArenaVec::new_in(arena),
    };
    let count = lifter.find_starts(entries);
    let mut blocks = ArenaVec::with_capacity_in(count as usize, arena);
    let parts = arena.alloc_slice_fill_with(sources.len(), |part| {
        let first = BlockIndex::new(blocks.len());
        lifter.cut_into_blocks(part, &mut blocks);
        blocks[first].roles |= Roles::START;
        Part {
            id: sources[part].id,
            code: sources[part].code,
            blocks: first..BlockIndex::new(blocks.len()),
        }
    });
    for entry in entries {
        if let Some(Some(block)) = lifter.block_starting_at(0, entry.address) {
            blocks[block].roles |= entry.role;
        }
    }
    let outside = lifter.outside.into_bump_slice();
    let mut body = Body {
        parts,
        blocks,
        outside,
        insertions: ArenaVec::new_in(arena),
    };
    mark_live(arena, &mut body);
    body
}

impl Lifter<'_, '_> {
    /// The part that holds `address`. `likely_part` is tried first, as nearly all branches stay
    /// within their function.
    #[inline]
    fn part_at(&self, likely_part: usize, address: u64) -> Option<usize> {
        if self.sources[likely_part].code.contains(address) {
            return Some(likely_part);
        }
        let part = self
            .sources
            .partition_point(|source| source.code.end() <= address);
        self.sources
            .get(part)
            .is_some_and(|it| it.code.contains(address))
            .then_some(part)
    }

    /// Starts a block at `address`, if an instruction of the unit starts there.
    #[inline]
    fn start_block(&mut self, likely_part: usize, address: u64) {
        if let Some(part) = self.part_at(likely_part, address)
            && self.sources[part].code.starts_instruction(address)
        {
            bits::set(
                self.starts[part].words,
                (address - self.sources[part].code.address) as usize,
            );
        }
    }

    /// Sets the bits and the ranks of all block starts, and returns the number of blocks.
    fn find_starts(&mut self, entries: &[EntryPoint]) -> u32 {
        for (part, LiftSource { code, .. }) in self.sources.iter().enumerate() {
            bits::set(self.starts[part].words, 0);
            for site in code.sites.iter().filter(|site| site.ends_block()) {
                if (site.end() as usize) < code.bytes.len() {
                    bits::set(self.starts[part].words, site.end() as usize);
                }
                if site.is_direct() {
                    self.start_block(part, site.target(code.address));
                }
            }
        }
        for entry in entries {
            self.start_block(0, entry.address);
        }
        let mut count = 0;
        for starts in self.starts.iter_mut() {
            for (word, rank) in starts.words.iter().zip(starts.ranks.iter_mut()) {
                *rank = count;
                count += word.count_ones();
            }
        }
        count
    }

    /// Returns `None` if `address` lies outside the unit, and `Some(None)` if it lies inside but
    /// starts no block.
    #[inline]
    fn block_starting_at(&self, likely_part: usize, address: u64) -> Option<Option<BlockIndex>> {
        let part = self.part_at(likely_part, address)?;
        let offset = (address - self.sources[part].code.address) as usize;
        let BlockStarts { words, ranks } = &self.starts[part];
        let earlier = (words[offset / 64] & ((1 << (offset % 64)) - 1)).count_ones();
        Some(bits::get(words, offset).then_some(BlockIndex(ranks[offset / 64] + earlier)))
    }

    /// The destination of a branch to `address`, or `None` if that lies in the middle of an
    /// instruction of the unit.
    #[inline]
    fn destination(&mut self, likely_part: usize, address: u64) -> Option<Destination> {
        match self.block_starting_at(likely_part, address) {
            Some(block) => block.map(Destination::inside),
            None => {
                self.outside.push(address);
                Some(Destination::outside(self.outside.len() - 1))
            }
        }
    }

    /// Appends the blocks of one part, with their sites, exits and successors.
    fn cut_into_blocks(&mut self, part: usize, blocks: &mut ArenaVec<Block>) {
        let LiftSource {
            code,
            falls_to,
            keeps_padding,
            ..
        } = self.sources[part];
        let first = blocks.len();
        blocks.extend(bits::ones(self.starts[part].words).map(|offset| Block {
            address: code.address + offset as u64,
            size: 0,
            sites: [0; 2],
            taken: Destination::NOWHERE,
            next: Destination::NOWHERE,
            part: part as u32,
            exit: Exit::Fall,
            roles: Roles::empty(),
        }));
        let mut site = 0;
        for index in first..blocks.len() {
            let following = blocks.get(index + 1).map(|next| next.address);
            let block = &mut blocks[index];
            let start = (block.address - code.address) as u32;
            let mut end = (following.unwrap_or(code.end()) - code.address) as u32;
            block.sites[0] = site as u32;
            site += code.sites[site..]
                .iter()
                .take_while(|it| it.offset < end)
                .count();
            block.sites[1] = site as u32;
            // The last site decides the exit only if it is the block's last instruction.
            let last = code.sites[block.sites[0] as usize..site]
                .last()
                .filter(|it| it.end() >= end);
            if let Some(last) = last {
                block.exit = match last.kind {
                    SiteKind::Jump => Exit::Jump,
                    SiteKind::Branch(condition) => Exit::Branch(condition),
                    SiteKind::IndirectJump => Exit::Indirect,
                    SiteKind::Return => Exit::Return,
                    SiteKind::Invalid => Exit::Undecodable,
                    _ => Exit::Fall,
                };
                let is_branch = matches!(block.exit, Exit::Jump | Exit::Branch(_));
                if is_branch || (last.kind == SiteKind::Padding && !keeps_padding) {
                    end = last.offset;
                    block.sites[1] -= 1;
                }
                if is_branch {
                    match self.destination(part, last.target(code.address)) {
                        Some(taken) => block.taken = taken,
                        None => block.exit = Exit::Overlapping,
                    }
                }
            }
            block.size = end - start;
            if matches!(block.exit, Exit::Fall | Exit::Branch(_)) {
                block.next = match following {
                    Some(_) => Destination::inside(BlockIndex::new(index + 1)),
                    None => falls_to
                        .and_then(|it| self.destination(part, it))
                        .unwrap_or(Destination::NOWHERE),
                };
            }
        }
    }
}

/// Marks the blocks that can be reached from an entry. On the way, an edge that leads to mere
/// padding is redirected to the block after it, so that the padding stays dead.
fn mark_live(arena: &Bump, body: &mut Body) {
    let mut pending = ArenaVec::with_capacity_in(body.blocks.len(), arena);
    for (index, block) in body
        .blocks
        .iter_mut()
        .enumerate()
        .filter(|(_, it)| it.is_entry())
    {
        block.roles |= Roles::LIVE;
        pending.push(BlockIndex::new(index));
    }
    while let Some(index) = pending.pop() {
        let Block { next, taken, .. } = body.blocks[index];
        let [next, taken] = [next, taken].map(|destination| {
            let Some(successor) = destination.block() else {
                return destination;
            };
            let successor = body.past_padding(successor);
            let block = &mut body.blocks[successor];
            if !block.is_live() {
                block.roles |= Roles::LIVE;
                pending.push(successor);
            }
            Destination::inside(successor)
        });
        (body.blocks[index].next, body.blocks[index].taken) = (next, taken);
    }
}
