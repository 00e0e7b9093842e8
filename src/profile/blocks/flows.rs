//! Describes the basic blocks of a function, with their calls, exits and counts, for
//! `relace inspect` and for users of the library.

use std::fmt;

use bumpalo::Bump;

use super::BodyCounts;
use super::outline::{UnitOutline, block_range, edge_source, instruction_count};
use crate::analysis::Survey;
use crate::ir::{
    Block, BlockIndex, Body, EntryPoint, Exit, ExitCounts, FunctionId, Site, SiteKind,
};
use crate::profile::{Heat, OUTSIDE};

/// A basic block. Calls do not end one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BlockFlow {
    /// Where it starts.
    pub address: u64,
    /// Its size in bytes, without the padding that follows it.
    pub size: u64,
    /// How many instructions it has.
    pub instructions: u32,
    /// How often it ran.
    pub count: u64,
    /// Its calls in the order of their addresses, followed by its exits.
    pub edges: Vec<FlowEdge>,
}

/// A transfer of control from a block.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowEdge {
    /// The kind of transfer.
    pub kind: FlowKind,
    /// Where it leads, if that is known and in this file.
    pub target: Option<u64>,
    /// The name of the function that holds the target. It is given for calls, and for branches that
    /// leave the block's function and its `.cold` parts.
    pub function: Option<String>,
    /// How often the profile saw it.
    pub count: u64,
}

/// How control is transferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum FlowKind {
    Call,
    IndirectCall,
    Branch,
    FallThrough,
    Jump,
    IndirectJump,
    Return,
}

impl fmt::Display for FlowKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Call => "call",
            Self::IndirectCall => "indirect call",
            Self::Branch => "branch",
            Self::FallThrough => "fall through",
            Self::Jump => "jump",
            Self::IndirectJump => "indirect jump",
            Self::Return => "return",
        })
    }
}

/// What is needed to describe the blocks of one unit. Without a profile, every count is zero.
struct UnitFlowView<'a> {
    survey: &'a Survey<'a>,
    heat: Option<&'a Heat>,
    body: &'a Body<'a>,
    counts: Option<BodyCounts<'a>>,
    /// The blocks that indirect jumps may lead to. Sorted.
    indirect_targets: Vec<BlockIndex>,
}

/// Returns the blocks of each part of the unit that `leader` stands for; a unit is a function with
/// its `.cold` parts. Blocks also start at `entries`, and unreachable padding is left out.
pub(crate) fn block_flows(
    survey: &Survey,
    heat: Option<&Heat>,
    arena: &Bump,
    leader: FunctionId,
    entries: &[EntryPoint],
) -> Vec<(FunctionId, Vec<BlockFlow>)> {
    let mut block_starts = Vec::from_iter(entries.iter().map(|entry| entry.address));
    block_starts.sort_unstable();
    let outline = UnitOutline::with_block_starts(survey, arena, leader, &block_starts);
    let body = &outline.body;
    let mut indirect_targets = Vec::from_iter(outline.indirect_targets.iter().map(|it| it.block));
    indirect_targets.sort_unstable();
    indirect_targets.dedup();
    let unit = UnitFlowView {
        survey,
        heat,
        body,
        counts: heat.map(|heat| heat.counts(arena, body)),
        indirect_targets,
    };
    let is_padding = |block: &Block| {
        !block.is_live()
            && block.exit == Exit::Fall
            && survey.input.isa.is_padding(body.bytes(block))
    };
    let parts = body.parts.iter().map(|part| {
        let shown = (part.block_indices()).filter(|&it| !is_padding(&body.blocks[it]));
        (part.id, shown.map(|index| unit.block(index)).collect())
    });
    parts.collect()
}

impl UnitFlowView<'_> {
    fn block(&self, index: BlockIndex) -> BlockFlow {
        let block = &self.body.blocks[index];
        let counts = self.counts.as_ref();
        let count = counts.map_or(0, |it| it.blocks[index]);
        let ExitCounts { taken, next } = counts.map_or(ExitCounts::ZERO, |it| it.exits[index]);
        let calls = self.body.sites(block).iter().filter(|site| site.is_call());
        let mut edges = Vec::from_iter(calls.flat_map(|site| self.calls(block, site)));
        let direct = |kind, to, count| Some(self.edge(kind, self.body.address_of(to)?, count));
        match block.exit {
            Exit::Jump => edges.extend(direct(FlowKind::Jump, block.taken, taken)),
            Exit::Branch(_) => edges.extend(direct(FlowKind::Branch, block.taken, taken)),
            Exit::Return => edges.push(self.edge(FlowKind::Return, OUTSIDE, count)),
            Exit::Indirect => edges.extend(self.indirect_jumps(index)),
            _ => {}
        }
        edges.extend(direct(FlowKind::FallThrough, block.next, next));
        let range = block_range(self.body, block);
        BlockFlow {
            address: range.start,
            size: range.end - range.start,
            instructions: instruction_count(self.body, block),
            count,
            edges,
        }
    }

    /// Returns the targets that the profile has for the instruction at `address`, as (address,
    /// count).
    fn recorded_targets(&self, address: u64) -> impl Iterator<Item = (u64, u64)> {
        let records = self
            .heat
            .map_or(&[][..], |heat| heat.branches_from(address..address + 1));
        records.iter().map(|record| (record.to, record.count))
    }

    /// Returns the edges of the call at `site`: one for a direct call, and one for each recorded
    /// target of an indirect call.
    fn calls(&self, block: &Block, site: &Site) -> Vec<FlowEdge> {
        let code = &self.body.part_of(block).code;
        // If the call is the last instruction of its block, the fall-through to the next block has
        // the same source, and must be left out.
        let is_call = |&(to, _): &(u64, u64)| to == code.address || !code.contains(to);
        let recorded_targets = self
            .recorded_targets(code.address + u64::from(site.offset))
            .filter(is_call);
        if site.kind == SiteKind::Call {
            let count = recorded_targets.map(|it| it.1).fold(0, u64::saturating_add);
            return vec![self.edge(FlowKind::Call, site.target(code.address), count)];
        }
        self.edges_or_unknown(FlowKind::IndirectCall, recorded_targets.collect())
    }

    /// Returns the edges of the indirect jump that ends a block, one for each recorded target. If
    /// the unit has no other indirect jump, all possible targets must be this jump's, and are
    /// listed too.
    fn indirect_jumps(&self, index: BlockIndex) -> Vec<FlowEdge> {
        let blocks = &self.body.blocks;
        let mut targets =
            Vec::from_iter(self.recorded_targets(edge_source(self.body, &blocks[index])));
        let jumps = blocks.iter().filter(|it| it.exit == Exit::Indirect);
        if jumps.take(2).count() == 1 {
            let possible = self.indirect_targets.iter();
            targets.extend(possible.map(|&it| (blocks[it].address, 0)));
            // The sort is stable, so a recorded count is kept in preference to the zero.
            targets.sort_by_key(|target| target.0);
            targets.dedup_by_key(|target| target.0);
        }
        self.edges_or_unknown(FlowKind::IndirectJump, targets)
    }

    /// Makes an edge for each (address, count), or one edge with an unknown target if there are
    /// none.
    fn edges_or_unknown(&self, kind: FlowKind, mut targets: Vec<(u64, u64)>) -> Vec<FlowEdge> {
        targets.extend(targets.is_empty().then_some((OUTSIDE, 0)));
        let edge = |(to, count)| self.edge(kind, to, count);
        targets.into_iter().map(edge).collect()
    }

    fn edge(&self, kind: FlowKind, to: u64, count: u64) -> FlowEdge {
        let input = self.survey.input;
        let is_call = matches!(kind, FlowKind::Call | FlowKind::IndirectCall);
        let holder = input.functions.containing(to);
        let holder = holder.filter(|_| is_call || self.body.block_at(to).is_none());
        FlowEdge {
            kind,
            target: (to != OUTSIDE).then_some(to),
            function: holder.map(|id| String::from_utf8_lossy(&input.name(id)).into_owned()),
            count,
        }
    }
}
