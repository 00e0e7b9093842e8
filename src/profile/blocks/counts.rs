//! Spreads the branches of a profile over the basic blocks of one function body.
//!
//! A profile has no record of blocks, and whatever wrote it may have cut the code into blocks
//! differently than we do. The counts are therefore found in two steps. First, each branch is
//! matched with an exit of the block that holds its source. Then each block gets the larger of what
//! enters and what leaves it, and passes that count on if it has one way out and no record for it:
//!
//! ```text
//! A:  test %eax, %eax
//!     je   C            records: A -> C 30, A -> B 70    A ran 100 times
//! B:  add  $1, %ebx     no record                        B ran 70 times, and falls into C
//! C:  ret               no record                        C ran 30 + 70 times
//! ```
//!
//! The result need not conserve flow, as sampled or stale branches do not add up.

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;

use crate::ir::{BlockIndex, Body, Destination, Exit, ExitCounts, SiteKind};
use crate::profile::{BoundBranch, Heat, OUTSIDE, add_count};

/// The execution counts of one body. A part of which the profile says nothing has zeros throughout.
pub(crate) struct BodyCounts<'a> {
    /// How often each block ran.
    pub(crate) blocks: ArenaVec<'a, u64>,
    /// How often each block left by its `taken` and by its `next` destination.
    pub(crate) exits: ArenaVec<'a, ExitCounts>,
    /// The indirect jumps that stayed within the body, as (source block, target block, count), in
    /// the order of their source blocks.
    pub(crate) indirect: ArenaVec<'a, (BlockIndex, BlockIndex, u64)>,
    /// Whether any branch of the profile starts in a live block of the body.
    has_records: bool,
}

impl Heat {
    /// Returns the counts of the blocks and edges of `body`.
    pub(crate) fn counts<'a>(&self, arena: &'a Bump, body: &Body) -> BodyCounts<'a> {
        let mut counts = BodyCounts {
            blocks: bumpalo::vec![in arena; 0; body.blocks.len()],
            exits: bumpalo::vec![in arena; ExitCounts::ZERO; body.blocks.len()],
            indirect: ArenaVec::new_in(arena),
            has_records: false,
        };
        let inflow = arena.alloc_slice_fill_copy(body.blocks.len(), 0u64);
        for part in body.parts.iter().filter(|part| self.ran(part.id)) {
            let own = self
                .branches_from(part.code.address..part.code.end())
                .iter();
            own.for_each(|branch| counts.add_branch(body, branch, inflow));
            let start = &mut counts.blocks[part.blocks.start];
            *start = (*start).max(self.entry_count(part.id));
        }
        counts.complete(body, inflow);
        counts
    }
}

impl BodyCounts<'_> {
    /// Whether the counts can guide the layout of `blocks`: one of them ran, and the profile shows
    /// branches inside the body and not only calls to it.
    pub(crate) fn shows_flow(&self, blocks: &[BlockIndex]) -> bool {
        self.has_records && blocks.iter().any(|&block| self.blocks[block] > 0)
    }

    /// Adds the block and exit counts of an identical body, such as one that is folded into this
    /// one. The counts of its indirect jumps are not added.
    pub(crate) fn absorb(&mut self, twin: &BodyCounts) {
        let exits = (self.exits.iter_mut()).flat_map(|it| [&mut it.taken, &mut it.next]);
        let own = self.blocks.iter_mut().chain(exits);
        let added = twin.exits.iter().flat_map(|it| [&it.taken, &it.next]);
        own.zip(twin.blocks.iter().chain(added))
            .for_each(|(sum, &count)| add_count(sum, count));
        self.has_records |= twin.has_records;
    }

    /// Adds one record of the profile to the edge that it stands for. `inflow` collects what
    /// indirect jumps bring to each block.
    fn add_branch(&mut self, body: &Body, branch: &BoundBranch, inflow: &mut [u64]) {
        let Some(from) = body
            .block_at(branch.from)
            .filter(|&it| body.blocks[it].is_live())
        else {
            return;
        };
        let block = &body.blocks[from];
        self.has_records = true;
        // Find the block that the branch enters. A branch into the padding at the end of a block
        // enters the next block.
        let to = body.block_at(branch.to).and_then(|to| {
            let target = &body.blocks[to];
            let is_padding = target.exit == Exit::Fall && branch.to >= target.end();
            if branch.to == target.address {
                Some(to)
            } else {
                target.next.block().filter(|_| is_padding)
            }
        });
        let to = to.map(|to| body.past_padding(to));
        let is_call = body.part_of(block).code.calls_at(branch.from);
        // A recursive call leads to a block of this body too, but it is not an edge of its graph.
        let is_local_edge = !is_call || to != Some(body.part_of(block).blocks.start);
        let leads_to = |destination: Destination| match destination.block() {
            Some(inside) => Some(inside) == to && is_local_edge,
            // A block may first call the function that it then jumps to. Only the jump is an exit.
            None => !is_call && body.address_of(destination) == Some(branch.to),
        };
        // A profile does not say where a tail call to another binary leads.
        let is_closing_branch = branch.from >= block.end();
        let exit = if leads_to(block.taken)
            || (is_closing_branch && branch.to == OUTSIDE && block.taken.block().is_none())
        {
            Some(&mut self.exits[from].taken)
        } else {
            leads_to(block.next).then_some(&mut self.exits[from].next)
        };
        match (exit, to) {
            (Some(exit), _) => add_count(exit, branch.count),
            (None, Some(to)) if block.exit == Exit::Indirect && is_local_edge => {
                self.indirect.push((from, to, branch.count));
                add_count(&mut inflow[to], branch.count);
            }
            // This is no edge of the graph, but it shows that its target ran this often.
            (None, Some(to)) => self.blocks[to] = self.blocks[to].max(branch.count),
            (None, None) => {}
        }
        self.blocks[from] = self.blocks[from].max(branch.count);
    }

    /// Gives each block the larger of what enters and what leaves it. A block's only exit takes the
    /// block's count if it has no record, unless a call or a trap may keep control from reaching
    /// it.
    fn complete(&mut self, body: &Body, inflow: &mut [u64]) {
        for (index, block) in body.live_blocks() {
            for (destination, count) in self.exits[index].edges(block) {
                if let Some(to) = destination.block() {
                    add_count(&mut inflow[to], count);
                }
            }
        }
        for edges_of_block in self.indirect.chunk_by(|a, b| a.0 == b.0) {
            let total = edges_of_block
                .iter()
                .fold(0u64, |sum, edge| sum.saturating_add(edge.2));
            self.blocks[edges_of_block[0].0] = self.blocks[edges_of_block[0].0].max(total);
        }
        for (index, block) in body.live_blocks() {
            let outflow = self.exits[index].total();
            let count = self.blocks[index].max(inflow[index]).max(outflow);
            self.blocks[index] = count;
            let may_not_continue = body.sites(block).last().is_some_and(|site| {
                matches!(
                    site.kind,
                    SiteKind::Call | SiteKind::IndirectCall | SiteKind::Trap
                )
            });
            let (exits, destination) = match block.exit {
                Exit::Jump => (ExitCounts::only_taken(count), block.taken),
                Exit::Fall if !may_not_continue => (ExitCounts::only_next(count), block.next),
                _ => continue,
            };
            if self.exits[index] == ExitCounts::ZERO {
                self.exits[index] = exits;
                if let Some(to) = destination.block() {
                    add_count(&mut inflow[to], count);
                }
            }
        }
    }
}
