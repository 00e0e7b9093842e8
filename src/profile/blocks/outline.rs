//! Cuts a unit, which is a function with its `.cold` parts, into basic blocks for work on profiles.
//! Unlike the bodies that the rewriter lifts, these do not depend on a plan for the rewrite.

use std::ops::Range;

use bumpalo::Bump;

use crate::analysis::Survey;
use crate::ir::{Block, BlockIndex, Body, EntryPoint, Exit, FunctionId, Roles};

/// The basic blocks of a unit, and the targets of its indirect jumps.
pub(crate) struct UnitOutline<'a> {
    pub(crate) body: Body<'a>,
    /// Sorted and without duplicates, so the targets of one jump table are adjacent.
    pub(crate) indirect_targets: Vec<IndirectTargetBlock>,
}

/// A block that an indirect jump may lead to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct IndirectTargetBlock {
    /// The address of the jump table that lists the block. `None` means that the block's address is
    /// taken as a value, as for a computed `goto`.
    pub(crate) table: Option<u64>,
    pub(crate) block: BlockIndex,
}

impl<'a> UnitOutline<'a> {
    pub(crate) fn new(survey: &'a Survey, arena: &'a Bump, leader: FunctionId) -> Self {
        Self::with_block_starts(survey, arena, leader, &[])
    }

    /// Also starts a block at each address in `block_starts`, which must be sorted. Addresses
    /// outside the unit are ignored.
    pub(crate) fn with_block_starts(
        survey: &'a Survey,
        arena: &'a Bump,
        leader: FunctionId,
        block_starts: &[u64],
    ) -> Self {
        let targets = survey.indirect_targets(leader);
        let position = |address| block_starts.partition_point(|&cut| cut < address);
        let parts = survey
            .units
            .parts(leader)
            .map(|id| survey.input.functions[id]);
        let own_starts =
            parts.flat_map(|part| &block_starts[position(part.address)..position(part.end())]);
        let starts = targets
            .iter()
            .map(|target| target.1)
            .chain(own_starts.copied());
        let entry = |address| EntryPoint {
            address,
            role: Roles::TABLE_TARGET,
        };
        let body = survey.lift(arena, leader, &Vec::from_iter(starts.map(entry)));
        let mut indirect_targets: Vec<_> = (targets.iter())
            .filter_map(|&(table, address)| {
                let block = body.block_at(address)?;
                Some(IndirectTargetBlock { table, block })
            })
            .collect();
        indirect_targets.sort_unstable();
        indirect_targets.dedup();
        Self {
            body,
            indirect_targets,
        }
    }
}

/// Returns the address that a profile gives as the source of the edges that leave `block`, which is
/// that of its last instruction.
pub(crate) fn edge_source(body: &Body, block: &Block) -> u64 {
    // A block's size leaves out its closing direct branch, so that branch is at `end()`.
    if matches!(block.exit, Exit::Jump | Exit::Branch(_)) {
        return block.end();
    }
    let code = &body.part_of(block).code;
    let last = (block.address..block.end()).rfind(|&address| code.starts_instruction(address));
    last.unwrap_or(block.address)
}

/// Returns the addresses of `block`, including its closing branch but not the padding after it.
pub(crate) fn block_range(body: &Body, block: &Block) -> Range<u64> {
    let branch = body.part_of(block).code.sites_at(block.end()).next();
    let branch = branch.filter(|_| matches!(block.exit, Exit::Jump | Exit::Branch(_)));
    block.address..block.end() + branch.map_or(0, |site| site.length.into())
}

/// Returns the number of instructions in `block`, including its closing branch.
pub(crate) fn instruction_count(body: &Body, block: &Block) -> u32 {
    let code = &body.part_of(block).code;
    let addresses = block.address..=edge_source(body, block);
    addresses.filter(|&it| code.starts_instruction(it)).count() as u32
}
