//! The flow through one unit, as the records that an exact profile would hold.

use bumpalo::Bump;

use super::odds::taken_odds;
use crate::analysis::Survey;
use crate::binary::Traits;
use crate::ir::{Block, Body, Exit, FunctionId, SiteKind};
use crate::isa::Isa;
use crate::profile::inference::{self, Inferred, SampledBlock};
use crate::profile::outline::{Outline, edge_source, instruction_count};
use crate::profile::{BoundBranch, OUTSIDE, Sample};

pub(super) struct Flow {
    /// The usual way in, from outside.
    pub(super) entry: BoundBranch,
    /// Edges within the unit.
    pub(super) edges: Vec<BoundBranch>,
    /// Direct calls and tail calls.
    pub(super) calls: Vec<BoundBranch>,
}

/// The blocks of a body, and after them a hub for each group of targets of indirect jumps.
/// Hubs keep the edges linear in number.
struct Graph {
    blocks: Vec<SampledBlock>,
    edges: Vec<(u32, u32)>,
}

impl Flow {
    /// `samples` are those of the whole binary. A unit with none is given one at its entry.
    pub(super) fn infer(
        survey: &Survey,
        arena: &Bump,
        leader: FunctionId,
        samples: &[Sample],
    ) -> Self {
        let outline = Outline::new(survey, arena, leader);
        let body = &outline.body;
        let is_whole = |id| {
            !survey.input.functions[id]
                .traits
                .contains(Traits::SPLIT_PART)
        };
        // Where the parts have no names, the cold one is nearly always the smaller.
        let main = body
            .parts
            .iter()
            .max_by_key(|part| (is_whole(part.id), part.code.bytes.len()));
        let start = main.map_or(0, |part| part.blocks.start as usize);

        let mut graph = Graph::new(survey.input.isa, &outline);
        graph.blocks[start].entry = true;
        for part in body.parts {
            let first = samples.partition_point(|sample| sample.address < part.code.address);
            let own = samples[first..].iter();
            for sample in own.take_while(|sample| part.code.contains(sample.address)) {
                if let Some(block) = body.block_at(sample.address) {
                    let sum = &mut graph.blocks[block as usize].samples;
                    *sum = sum.saturating_add(sample.count);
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

    /// Scales every count by `factor`. None that was there becomes zero.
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

impl Graph {
    fn new(isa: &Isa, outline: &Outline) -> Self {
        let body = &outline.body;
        let groups: Vec<_> = outline
            .indirect_targets
            .chunk_by(|a, b| a.0 == b.0)
            .collect();
        let first_hub = body.blocks.len() as u32;
        let common_hub = first_hub + groups.len() as u32;
        let mut graph = Self {
            blocks: Vec::with_capacity(common_hub as usize + 1),
            edges: Vec::with_capacity(2 * body.blocks.len()),
        };
        let odds = taken_odds(isa, body);
        let mut is_claimed = vec![false; groups.len()];
        for (index, block) in (0..).zip(body.blocks.iter()) {
            graph.edges.extend(block.successors().map(|to| (index, to)));
            let mut exit = block.exit == Exit::Return || tail_call(body, block).is_some();
            if block.exit == Exit::Indirect {
                let function = body.part_of(block).code.address;
                let named = body.sites(block).iter().rev().find_map(|site| {
                    let table = Some(site.target(function));
                    groups.binary_search_by_key(&table, |group| group[0].0).ok()
                });
                if let Some(group) = named {
                    is_claimed[group] = true;
                    graph.edges.push((index, first_hub + group as u32));
                } else {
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
                .extend(group.iter().map(|&(_, target)| (hub, target)));
        }
        graph
    }

    fn records(&self, body: &Body, inferred: &Inferred) -> Vec<BoundBranch> {
        let first_hub = body.blocks.len();
        let mut waiting = vec![Vec::new(); self.blocks.len() - first_hub];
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
                (Some(from), None) => waiting[to as usize - first_hub].push((from, count)),
                (None, Some(to)) => {
                    let (jumps, mut left) = (&mut waiting[from as usize - first_hub], count);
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

    fn calls(&self, body: &Body, inferred: &Inferred) -> Vec<BoundBranch> {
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

fn tail_call(body: &Body, block: &Block) -> Option<u64> {
    body.address_of(block.taken)
        .filter(|_| block.taken.block().is_none())
}
