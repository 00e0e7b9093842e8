//! A body under change, with counts that follow each edit.

use std::ops::Range;

use bumpalo::Bump;

use crate::analysis::Findings;
use crate::ir::{Block, Body, Destination, Exit, FunctionId, Insertion, Roles, Site, Snippet};
use crate::isa::Isa;
use crate::profile::Counts;

pub(crate) struct Draft<'a> {
    pub(crate) isa: &'static Isa,
    pub(crate) arena: &'a Bump,
    pub(crate) body: Body<'a>,
    pub(crate) counts: Option<Counts<'a>>,
    pub(crate) findings: Option<&'a Findings>,
    /// Each with the block that holds it.
    pub(crate) stand_ins: Vec<(u32, StandIn)>,
}

/// Code that a pass added, and at which a debugger must be able to stop.
#[derive(Clone)]
pub(crate) struct StandIn {
    /// The address of the call or jump whose work it does.
    pub(crate) input: u64,
    pub(crate) purpose: Purpose,
}

#[derive(Clone)]
pub(crate) enum Purpose {
    /// It tests for the usual target. It follows the block's own bytes.
    Guard,
    /// It is a copy of a block of `callee`.
    Inlined {
        callee: FunctionId,
        source: Range<u64>,
        is_entry: bool,
    },
}

impl<'a> Draft<'a> {
    pub(crate) fn new(
        isa: &'static Isa,
        arena: &'a Bump,
        body: Body<'a>,
        counts: Option<Counts<'a>>,
        findings: Option<&'a Findings>,
    ) -> Self {
        Self {
            isa,
            arena,
            body,
            counts,
            findings,
            stand_ins: Vec::new(),
        }
    }

    pub(super) fn block(&self, index: u32) -> Block {
        self.body.blocks[index as usize]
    }

    pub(super) fn block_mut(&mut self, index: u32) -> &mut Block {
        &mut self.body.blocks[index as usize]
    }

    /// The indices of the blocks that are live now.
    pub(super) fn live(&self) -> &'a [u32] {
        let live = self.body.live_blocks().map(|(index, _)| index);
        bumpalo::collections::Vec::from_iter_in(live, self.arena).into_bump_slice()
    }

    /// How often a block ran. Zero without a profile.
    pub(super) fn count(&self, index: u32) -> u64 {
        self.counts
            .as_ref()
            .map_or(0, |it| it.blocks[index as usize])
    }

    /// How often a block left by its `taken` and by its `next` destination.
    pub(super) fn exits(&self, index: u32) -> [u64; 2] {
        self.counts
            .as_ref()
            .map_or([0; 2], |it| it.exits[index as usize])
    }

    pub(super) fn set_counts(&mut self, index: u32, count: u64, exits: [u64; 2]) {
        if let Some(counts) = &mut self.counts {
            (counts.blocks[index as usize], counts.exits[index as usize]) = (count, exits);
        }
    }

    /// Whether a block ran, or there is no profile to say that it did not.
    pub(super) fn may_matter(&self, index: u32) -> bool {
        self.counts.is_none() || self.count(index) > 0
    }

    /// The input address of one of a block's sites, and the address that it names.
    pub(super) fn locate(&self, index: u32, site: &Site) -> (u64, u64) {
        let start = self.body.part_of(&self.block(index)).code.address;
        (start + u64::from(site.offset), site.target(start))
    }

    /// Whether the instruction at `address` will name a copy of a table.
    pub(super) fn is_redirected(&self, address: u64) -> bool {
        let redirects = self.findings.map_or(&[][..], |it| &it.redirects);
        redirects
            .binary_search_by_key(&address, |it| it.address)
            .is_ok()
    }

    /// The size of each block without its closing branches.
    pub(super) fn sizes(&self) -> &'a [u32] {
        let sizes = (self.arena).alloc_slice_fill_iter(self.body.blocks.iter().map(|it| it.size));
        for insertion in &self.body.insertions {
            let size = &mut sizes[insertion.block as usize];
            *size = size.wrapping_add_signed(insertion.growth());
        }
        sizes
    }

    /// Adds a block that is not reached by its address.
    pub(super) fn add(&mut self, block: Block, count: u64, exits: [u64; 2]) -> u32 {
        self.body.blocks.push(Block {
            roles: Roles::LIVE,
            ..block
        });
        if let Some(counts) = &mut self.counts {
            counts.blocks.push(count);
            counts.exits.push(exits);
        }
        self.body.blocks.len() as u32 - 1
    }

    /// Adds a block of our own code, which stands for the instruction that `before` was cut at.
    /// It jumps to `to`.
    pub(super) fn add_stand_in(
        &mut self,
        before: u32,
        snippet: Snippet<'a>,
        to: Destination,
        count: u64,
    ) -> u32 {
        let before = self.block(before);
        let block = Block {
            address: before.end(),
            size: 0,
            sites: [before.sites[1]; 2],
            taken: to,
            next: Destination::NOWHERE,
            exit: Exit::Jump,
            ..before
        };
        let index = self.add(block, count, [count, 0]);
        self.replace(index, block.address, 0, snippet);
        index
    }

    /// Ends a block at the instruction at `address`, and returns the new one that it runs into.
    /// No code may have been inserted from there on.
    pub(super) fn cut(&mut self, index: u32, address: u64) -> u32 {
        let (whole, count) = (self.block(index), self.count(index));
        let sites = self.body.sites(&whole);
        let site =
            whole.sites[0] + sites.partition_point(|it| self.locate(index, it).0 < address) as u32;
        let rest = Block {
            address,
            size: (whole.end() - address) as u32,
            sites: [site, whole.sites[1]],
            ..whole
        };
        let rest = self.add(rest, count, self.exits(index));
        *self.block_mut(index) = Block {
            size: (address - whole.address) as u32,
            sites: [whole.sites[0], site],
            taken: Destination::NOWHERE,
            next: Destination::inside(rest),
            exit: Exit::Fall,
            ..whole
        };
        self.set_counts(index, count, [0, count]);
        if let Some(counts) = self
            .counts
            .as_mut()
            .filter(|_| whole.exit == Exit::Indirect)
        {
            let own = counts.indirect.iter_mut().filter(|edge| edge.0 == index);
            own.for_each(|edge| edge.0 = rest);
        }
        rest
    }

    /// Puts `snippet` in the place of `length` bytes of a block.
    pub(super) fn replace(&mut self, block: u32, address: u64, length: u8, snippet: Snippet<'a>) {
        self.body.insertions.push(Insertion {
            block,
            address,
            replaces: Some(length),
            snippet,
        });
    }

    /// Ends a block with the test for the usual target of the call or jump that it was cut at.
    pub(super) fn append_guard(&mut self, block: u32, guard: Snippet<'a>) {
        self.append(block, guard);
        let (input, purpose) = (self.block(block).end(), Purpose::Guard);
        self.stand_ins.push((block, StandIn { input, purpose }));
    }

    /// Adds `snippet` after a block's copied bytes.
    pub(super) fn append(&mut self, block: u32, snippet: Snippet<'a>) {
        let address = self.block(block).end();
        self.body.insertions.push(Insertion {
            block,
            address,
            replaces: None,
            snippet,
        });
    }
}

/// `count * part / whole`.
pub(super) fn share(count: u64, part: u64, whole: u64) -> u64 {
    let scaled = u128::from(count) * u128::from(part) / u128::from(whole.max(1));
    scaled.try_into().unwrap_or(u64::MAX)
}
