//! The blocks of a unit with their counts, for people to read.

use std::fmt;

use bumpalo::Bump;

use super::outline::{Outline, block_range, edge_source, instruction_count};
use super::{Counts, Heat, OUTSIDE};
use crate::analysis::Survey;
use crate::ir::{Block, Body, EntryPoint, Exit, FunctionId, Site, SiteKind};

/// A basic block. Calls do not end one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BlockFlow {
    /// Where it starts.
    pub address: u64,
    /// Its bytes, without the padding that follows it.
    pub size: u64,
    /// How many instructions it has.
    pub instructions: u32,
    /// How often it ran.
    pub count: u64,
    /// Its calls in order, and then its ways out.
    pub edges: Vec<FlowEdge>,
}

/// A transfer of control from a block.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowEdge {
    /// What makes it.
    pub kind: FlowKind,
    /// Where it leads, if that is known and in this file.
    pub target: Option<u64>,
    /// The symbol of the function there, for a target outside the block's unit.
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

struct Unit<'a> {
    survey: &'a Survey<'a>,
    heat: Option<&'a Heat>,
    body: &'a Body<'a>,
    counts: Option<Counts<'a>>,
    /// The blocks that indirect jumps may lead to. Sorted.
    indirect_targets: Vec<u32>,
}

/// The blocks of each part of a unit. Blocks also start at `entries`.
pub(crate) fn block_flows(
    survey: &Survey,
    heat: Option<&Heat>,
    arena: &Bump,
    leader: FunctionId,
    entries: &[EntryPoint],
) -> Vec<(FunctionId, Vec<BlockFlow>)> {
    let mut cuts = Vec::from_iter(entries.iter().map(|entry| entry.address));
    cuts.sort_unstable();
    let outline = Outline::with_cuts(survey, arena, leader, &cuts);
    let body = &outline.body;
    let mut indirect_targets = Vec::from_iter(outline.indirect_targets.iter().map(|it| it.1));
    indirect_targets.sort_unstable();
    indirect_targets.dedup();
    let unit = Unit {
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
        let shown = (part.blocks.clone()).filter(|&it| !is_padding(&body.blocks[it as usize]));
        (part.id, shown.map(|index| unit.block(index)).collect())
    });
    parts.collect()
}

impl Unit<'_> {
    fn block(&self, index: u32) -> BlockFlow {
        let block = &self.body.blocks[index as usize];
        let counts = self.counts.as_ref();
        let count = counts.map_or(0, |it| it.blocks[index as usize]);
        let [taken, next] = counts.map_or([0; 2], |it| it.exits[index as usize]);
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

    /// Where the profile saw the instruction at `address` lead, and how often.
    fn recorded(&self, address: u64) -> impl Iterator<Item = (u64, u64)> {
        let records = self
            .heat
            .map_or(&[][..], |heat| heat.leaving(address..address + 1));
        records.iter().map(|record| (record.to, record.count))
    }

    fn calls(&self, block: &Block, site: &Site) -> Vec<FlowEdge> {
        let code = &self.body.part_of(block).code;
        // A call that ends a block also has the record of running into the next.
        let is_call = |&(to, _): &(u64, u64)| to == code.address || !code.contains(to);
        let recorded = self
            .recorded(code.address + u64::from(site.offset))
            .filter(is_call);
        if site.kind == SiteKind::Call {
            let count = recorded.map(|it| it.1).fold(0, u64::saturating_add);
            return vec![self.edge(FlowKind::Call, site.target(code.address), count)];
        }
        self.or_unknown(FlowKind::IndirectCall, recorded.collect())
    }

    /// The targets that the profile saw; and all of a unit's possible ones, at its only such jump.
    fn indirect_jumps(&self, index: u32) -> Vec<FlowEdge> {
        let blocks = &self.body.blocks;
        let mut targets =
            Vec::from_iter(self.recorded(edge_source(self.body, &blocks[index as usize])));
        if blocks
            .iter()
            .filter(|it| it.exit == Exit::Indirect)
            .take(2)
            .count()
            == 1
        {
            let possible = self.indirect_targets.iter();
            targets.extend(possible.map(|&it| (blocks[it as usize].address, 0)));
            targets.sort_by_key(|target| target.0);
            targets.dedup_by_key(|target| target.0);
        }
        self.or_unknown(FlowKind::IndirectJump, targets)
    }

    fn or_unknown(&self, kind: FlowKind, mut targets: Vec<(u64, u64)>) -> Vec<FlowEdge> {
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
