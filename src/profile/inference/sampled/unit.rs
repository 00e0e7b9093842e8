//! Infers the counts of one unit, which is a function with its `.cold` parts, and states them as
//! the branch records that an exact profile would hold.

use bumpalo::Bump;

use super::odds::taken_odds;
use crate::analysis::Survey;
use crate::binary::FunctionTraits;
use crate::ir::{Block, Body, Exit, FunctionId, SiteKind};
use crate::isa::Isa;
use crate::profile::blocks::{UnitOutline, edge_source, instruction_count};
use crate::profile::inference::{self, InferredCounts, SampledBlock};
use crate::profile::{BoundBranch, BoundSample, OUTSIDE, add_count};

/// The inferred records of one unit.
pub(super) struct InferredUnit {
    /// A branch from outside to the unit's main entry, whose count is how often the unit was
    /// entered.
    pub(super) entry: BoundBranch,
    /// Edges within the unit.
    pub(super) edges: Vec<BoundBranch>,
    /// Direct calls and tail calls.
    pub(super) calls: Vec<BoundBranch>,
}

/// The control-flow graph of a unit, in the form that [`inference::infer`] takes.
///
/// An edge from each indirect jump to each of its possible targets would make the graph of an
/// interpreter quadratic in size. Jumps therefore lead to an empty block, a *hub*, which leads to
/// the targets. Each jump table has a hub, and one common hub serves the jumps whose table is not
/// known.
struct GraphWithHubs {
    /// The blocks of the body, followed by the hubs, with the common hub last.
    blocks: Vec<SampledBlock>,
    /// (source, target) indices into `blocks`.
    edges: Vec<(u32, u32)>,
}

impl InferredUnit {
    /// `samples` are those of the whole binary, sorted. A unit that has none is treated as if it
    /// had one at its entry.
    pub(super) fn infer(
        survey: &Survey,
        arena: &Bump,
        leader: FunctionId,
        samples: &[BoundSample],
    ) -> Self {
        let outline = UnitOutline::new(survey, arena, leader);
        let body = &outline.body;
        let is_main_part = |id| {
            !survey.input.functions[id]
                .traits
                .contains(FunctionTraits::SPLIT_PART)
        };
        // The main entry starts the part that is not known to be split off. If that does not
        // decide, as in a stripped file, the cold part is nearly always the smaller one.
        let main = body
            .parts
            .iter()
            .max_by_key(|part| (is_main_part(part.id), part.code.bytes.len()));
        let start = main.map_or(0, |part| part.blocks.start.index());

        let mut graph = GraphWithHubs::new(survey.input.isa, &outline);
        graph.blocks[start].entry = true;
        for part in body.parts {
            let first = samples.partition_point(|sample| sample.address < part.code.address);
            let own = samples[first..].iter();
            for sample in own.take_while(|sample| part.code.contains(sample.address)) {
                if let Some(block) = body.block_at(sample.address) {
                    add_count(&mut graph.blocks[block].samples, sample.count);
                }
            }
        }
        if graph.blocks.iter().all(|block| block.samples == 0) {
            graph.blocks[start].samples = 1;
        }
        let inferred = inference::infer(&graph.blocks, &graph.edges);
        let edges = graph.edges.iter().zip(&inferred.edges);
        let looping: u64 = edges
            .filter(|(edge, _)| edge.1 as usize == start)
            .map(|it| it.1)
            .sum();
        Self {
            entry: BoundBranch::new(
                OUTSIDE,
                body.blocks[start].address,
                (inferred.blocks[start] - looping).max(1),
            ),
            edges: graph.records(body, &inferred),
            calls: graph.calls(body, &inferred),
        }
    }

    /// Multiplies every count by `factor`. Rounding up keeps a count from becoming zero.
    pub(super) fn scale(&mut self, factor: f64) {
        for record in self
            .edges
            .iter_mut()
            .chain(&mut self.calls)
            .chain([&mut self.entry])
        {
            record.count = (record.count as f64 * factor).ceil() as u64;
        }
    }
}

impl GraphWithHubs {
    fn new(isa: &Isa, outline: &UnitOutline) -> Self {
        let body = &outline.body;
        let groups: Vec<_> = outline
            .indirect_targets
            .chunk_by(|a, b| a.table == b.table)
            .collect();
        let first_hub = body.blocks.len() as u32;
        let common_hub = first_hub + groups.len() as u32;
        let mut graph = Self {
            blocks: Vec::with_capacity(common_hub as usize + 1),
            edges: Vec::with_capacity(2 * body.blocks.len()),
        };
        let odds = taken_odds(isa, body);
        // Whether some jump is known to use each table. The targets of the others go to the common
        // hub.
        let mut is_claimed = vec![false; groups.len()];
        for (index, block) in (0..).zip(body.blocks.iter()) {
            (graph.edges).extend(block.successors().map(|to| (index, to.0)));
            let mut exit = block.exit == Exit::Return || tail_call(body, block).is_some();
            if block.exit == Exit::Indirect {
                let function = body.part_of(block).code.address;
                let own_table = body.sites(block).iter().rev().find_map(|site| {
                    let table = Some(site.target(function));
                    groups
                        .binary_search_by_key(&table, |group| group[0].table)
                        .ok()
                });
                if let Some(group) = own_table {
                    is_claimed[group] = true;
                    graph.edges.push((index, first_hub + group as u32));
                } else {
                    // A jump with no known table may also be a tail call.
                    exit = true;
                    graph.edges.push((index, common_hub));
                }
            }
            graph.blocks.push(SampledBlock {
                cost: instruction_count(body, block).into(),
                taken_odds: odds[index as usize],
                exit,
                ..SampledBlock::default()
            });
        }
        graph
            .blocks
            .resize(common_hub as usize + 1, SampledBlock::default());
        for ((hub, group), is_claimed) in (first_hub..).zip(groups).zip(is_claimed) {
            let hub = if is_claimed { hub } else { common_hub };
            graph
                .edges
                .extend(group.iter().map(|target| (hub, target.block.0)));
        }
        graph
    }

    /// Returns a record for each edge that has a count. The flow through a hub does not say which
    /// jump led to which target, so jumps and targets are paired greedily.
    fn records(&self, body: &Body, inferred: &InferredCounts) -> Vec<BoundBranch> {
        let first_hub = body.blocks.len();
        // For each hub, the address of each jump into it and the count that is not yet paired.
        let mut jumps_into_hub = vec![Vec::new(); self.blocks.len() - first_hub];
        let mut records = Vec::new();
        // Edges into hubs come before edges out of them.
        for (&(from, to), &count) in self
            .edges
            .iter()
            .zip(&inferred.edges)
            .filter(|it| *it.1 > 0)
        {
            let source = body
                .blocks
                .get(from as usize)
                .map(|it| edge_source(body, it));
            let target = body.blocks.get(to as usize).map(|it| it.address);
            match (source, target) {
                (Some(from), Some(to)) => records.push(BoundBranch::new(from, to, count)),
                (Some(from), None) => jumps_into_hub[to as usize - first_hub].push((from, count)),
                (None, Some(to)) => {
                    let (jumps, mut left) = (&mut jumps_into_hub[from as usize - first_hub], count);
                    while let Some((from, available)) = jumps.pop_if(|_| left > 0) {
                        let count = available.min(left);
                        records.push(BoundBranch::new(from, to, count));
                        jumps.extend((available > count).then_some((from, available - count)));
                        left -= count;
                    }
                }
                (None, None) => {}
            }
        }
        records
    }

    /// Returns a record for each direct call and tail call that has a count. A call runs as often
    /// as its block, and a tail call gets the part of the block's count that no edge takes.
    fn calls(&self, body: &Body, inferred: &InferredCounts) -> Vec<BoundBranch> {
        let mut leaving = inferred.blocks.clone();
        for (&(from, _), count) in self.edges.iter().zip(&inferred.edges) {
            leaving[from as usize] -= count;
        }
        let mut calls = Vec::new();
        for ((block, &count), &left) in body.blocks.iter().zip(&inferred.blocks).zip(&leaving) {
            let function = body.part_of(block).code.address;
            let sites = body.sites(block).iter();
            calls.extend(
                sites
                    .filter(|site| site.kind == SiteKind::Call)
                    .map(|site| {
                        BoundBranch::new(
                            function + u64::from(site.offset),
                            site.target(function),
                            count,
                        )
                    }),
            );
            calls.extend(tail_call(body, block).map(|to| BoundBranch::new(block.end(), to, left)));
        }
        calls.retain(|call| call.count > 0);
        calls
    }
}

/// Returns the target of the branch that closes `block`, if it lies outside the unit.
fn tail_call(body: &Body, block: &Block) -> Option<u64> {
    body.address_of(block.taken)
        .filter(|_| block.taken.block().is_none())
}
