//! Spreads a profile's counts over the blocks of a body.

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;

use super::{BoundBranch, Heat, OUTSIDE};
use crate::ir::{Body, Destination, Exit, SiteKind};

/// The counts of one body. A part of which the profile says nothing has zeros throughout.
pub(crate) struct Counts<'a> {
    pub(crate) blocks: ArenaVec<'a, u64>,
    /// How often each block left by its `taken` and by its `next` destination.
    pub(crate) exits: ArenaVec<'a, [u64; 2]>,
    /// Indirect jumps within the unit, as (from, to, count).
    pub(crate) indirect: ArenaVec<'a, (u32, u32, u64)>,
    has_records: bool,
}

impl Heat {
    pub(crate) fn counts<'a>(&self, arena: &'a Bump, body: &Body) -> Counts<'a> {
        let mut counts = Counts {
            blocks: bumpalo::vec![in arena; 0; body.blocks.len()],
            exits: bumpalo::vec![in arena; [0; 2]; body.blocks.len()],
            indirect: ArenaVec::new_in(arena),
            has_records: false,
        };
        let inflow = arena.alloc_slice_fill_copy(body.blocks.len(), 0u64);
        for part in body.parts.iter().filter(|part| self.ran(part.id)) {
            let own = self.leaving(part.code.address..part.code.end()).iter();
            own.for_each(|branch| counts.add(body, branch, inflow));
            let start = &mut counts.blocks[part.blocks.start as usize];
            *start = (*start).max(self.entry_count(part.id));
        }
        counts.settle(body, inflow);
        counts
    }
}

impl Counts<'_> {
    /// Whether the profile saw inside the function that `blocks` make up, and not only its entry.
    pub(crate) fn shows_flow(&self, blocks: &[u32]) -> bool {
        self.has_records && blocks.iter().any(|&block| self.blocks[block as usize] > 0)
    }

    /// Adds the counts of an identical body.
    pub(crate) fn absorb(&mut self, twin: &Counts) {
        let own = self.blocks.iter_mut().chain(self.exits.as_flattened_mut());
        let added = twin.blocks.iter().chain(twin.exits.as_flattened());
        own.zip(added)
            .for_each(|(sum, &count)| saturate(sum, count));
        self.has_records |= twin.has_records;
    }

    fn add(&mut self, body: &Body, branch: &BoundBranch, inflow: &mut [u64]) {
        let Some(from) = body
            .block_at(branch.from)
            .filter(|&it| body.blocks[it as usize].is_live())
        else {
            return;
        };
        let block = &body.blocks[from as usize];
        self.has_records = true;
        // A record may lead into the padding that closes a block.
        let to = body.block_at(branch.to).and_then(|to| {
            let target = &body.blocks[to as usize];
            let is_padding = target.exit == Exit::Fall && branch.to >= target.end();
            if branch.to == target.address {
                Some(to)
            } else {
                target.next.block().filter(|_| is_padding)
            }
        });
        let to = to.map(|to| body.past_padding(to));
        let calls = body.part_of(block).code.calls_at(branch.from);
        let is_transfer = !calls || to != Some(body.part_of(block).blocks.start);
        let leads = |destination: Destination| match destination.block() {
            Some(inside) => Some(inside) == to && is_transfer,
            // A block may call the function that it goes on to jump to.
            None => !calls && body.address_of(destination) == Some(branch.to),
        };
        let closes = branch.from >= block.end();
        let exit = if leads(block.taken)
            || (closes && branch.to == OUTSIDE && block.taken.block().is_none())
        {
            Some(0)
        } else {
            leads(block.next).then_some(1)
        };
        match (exit, to) {
            (Some(exit), _) => saturate(&mut self.exits[from as usize][exit], branch.count),
            (None, Some(to)) if block.exit == Exit::Indirect && is_transfer => {
                self.indirect.push((from, to, branch.count));
                saturate(&mut inflow[to as usize], branch.count);
            }
            (None, Some(to)) => {
                self.blocks[to as usize] = self.blocks[to as usize].max(branch.count)
            }
            (None, None) => {}
        }
        self.blocks[from as usize] = self.blocks[from as usize].max(branch.count);
    }

    /// Gives each block the larger of what enters and what leaves it. The profiler may have cut
    /// blocks elsewhere than we do, so an only exit without a record takes the block's count.
    fn settle(&mut self, body: &Body, inflow: &mut [u64]) {
        let outflow = |exits: [u64; 2]| exits[0].saturating_add(exits[1]);
        for (index, block) in body.live_blocks() {
            for (destination, count) in [block.taken, block.next]
                .into_iter()
                .zip(self.exits[index as usize])
            {
                destination
                    .block()
                    .into_iter()
                    .for_each(|to| saturate(&mut inflow[to as usize], count));
            }
        }
        for run in self.indirect.chunk_by(|a, b| a.0 == b.0) {
            let total = run
                .iter()
                .fold(0u64, |sum, edge| sum.saturating_add(edge.2));
            self.blocks[run[0].0 as usize] = self.blocks[run[0].0 as usize].max(total);
        }
        for (index, block) in body.live_blocks() {
            let index = index as usize;
            let count = self.blocks[index]
                .max(inflow[index])
                .max(outflow(self.exits[index]));
            self.blocks[index] = count;
            let may_stop = body.sites(block).last().is_some_and(|site| {
                matches!(
                    site.kind,
                    SiteKind::Call | SiteKind::IndirectCall | SiteKind::Trap
                )
            });
            let (exit, destination) = match block.exit {
                Exit::Jump => (0, block.taken),
                Exit::Fall if !may_stop => (1, block.next),
                _ => continue,
            };
            if self.exits[index] == [0; 2] {
                self.exits[index][exit] = count;
                destination
                    .block()
                    .into_iter()
                    .for_each(|to| saturate(&mut inflow[to as usize], count));
            }
        }
    }
}

fn saturate(sum: &mut u64, count: u64) {
    *sum = sum.saturating_add(count);
}
