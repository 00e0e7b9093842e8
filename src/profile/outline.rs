//! The blocks of a unit, as far as they are known before a plan is made.

use std::ops::Range;

use bumpalo::Bump;

use crate::analysis::Survey;
use crate::ir::{Block, Body, EntryPoint, Exit, FunctionId, Roles};

pub(super) struct Outline<'a> {
    pub(super) body: Body<'a>,
    /// The blocks that indirect jumps may lead to, each after the address of its table. Sorted.
    pub(super) indirect_targets: Vec<(Option<u64>, u32)>,
}

impl<'a> Outline<'a> {
    pub(super) fn new(survey: &'a Survey, arena: &'a Bump, leader: FunctionId) -> Self {
        Self::with_cuts(survey, arena, leader, &[])
    }

    /// Blocks also start at the addresses in `cuts`, which are sorted.
    pub(super) fn with_cuts(
        survey: &'a Survey,
        arena: &'a Bump,
        leader: FunctionId,
        cuts: &[u64],
    ) -> Self {
        let targets = survey.indirect_targets(leader);
        let position = |address| cuts.partition_point(|&cut| cut < address);
        let parts = survey
            .units
            .parts(leader)
            .map(|id| survey.input.functions[id]);
        let cuts = parts.flat_map(|part| &cuts[position(part.address)..position(part.end())]);
        let starts = targets.iter().map(|target| target.1).chain(cuts.copied());
        let entry = |address| EntryPoint {
            address,
            role: Roles::TABLE_TARGET,
        };
        let body = survey.lift(arena, leader, &Vec::from_iter(starts.map(entry)));
        let mut indirect_targets: Vec<_> = (targets.iter())
            .filter_map(|&(table, address)| Some((table, body.block_at(address)?)))
            .collect();
        indirect_targets.sort_unstable();
        indirect_targets.dedup();
        Self {
            body,
            indirect_targets,
        }
    }
}

/// Where the edges that leave `block` start in a profile: at its last instruction.
pub(super) fn edge_source(body: &Body, block: &Block) -> u64 {
    if matches!(block.exit, Exit::Jump | Exit::Branch(_)) {
        return block.end();
    }
    let code = &body.part_of(block).code;
    let last = (block.address..block.end()).rfind(|&address| code.starts_instruction(address));
    last.unwrap_or(block.address)
}

/// The bytes of `block`, with its closing branch.
pub(super) fn block_range(body: &Body, block: &Block) -> Range<u64> {
    let branch = body.part_of(block).code.sites_at(block.end()).next();
    let branch = branch.filter(|_| matches!(block.exit, Exit::Jump | Exit::Branch(_)));
    block.address..block.end() + branch.map_or(0, |site| site.length.into())
}

pub(super) fn instruction_count(body: &Body, block: &Block) -> u32 {
    let code = &body.part_of(block).code;
    let addresses = block.address..=edge_source(body, block);
    addresses.filter(|&it| code.starts_instruction(it)).count() as u32
}
