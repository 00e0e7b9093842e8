//! Restates a profile as counts of blocks, calls and successors, which is what the YAML format
//! holds.

use bumpalo::Bump;
use rayon::prelude::*;

use super::BodyCounts;
use super::outline::{UnitOutline, edge_source, instruction_count};
use crate::analysis::Survey;
use crate::ir::{BlockIndex, Body, Part};
use crate::profile::formats::{BlockCounts, CallCounts, FunctionCounts, SuccessorCounts};
use crate::profile::{BoundBranch, Heat};

/// Returns the counts of every function that ran, sorted by address.
pub(crate) fn count_blocks(heat: &Heat, survey: &Survey) -> Vec<FunctionCounts> {
    let mut functions: Vec<FunctionCounts> = heat
        .units_that_ran(survey)
        .into_par_iter()
        .map_init(Bump::new, |arena, leader| {
            arena.reset();
            let body = UnitOutline::new(survey, arena, leader).body;
            let counts = heat.counts(arena, &body);
            let parts = body.parts.iter().filter(|part| heat.ran(part.id));
            Vec::from_iter(parts.map(|part| count_part(heat, &body, part, &counts)))
        })
        .flatten_iter()
        .collect();
    functions.sort_unstable_by_key(|function| function.address);
    functions
}

/// In YAML a compiler-made part, such as `.cold`, is a function of its own. A branch to another
/// part is therefore listed as a call, and not as a successor.
fn count_part(heat: &Heat, body: &Body, part: &Part, counts: &BodyCounts) -> FunctionCounts {
    let block = |index: BlockIndex| {
        let block = &body.blocks[index];
        let records = heat.branches_from(block.address..edge_source(body, block) + 1);
        let calls = records.iter().filter(|record| {
            !part.code.contains(record.to)
                || (record.to == part.code.address && part.code.calls_at(record.from))
        });
        let direct = counts.exits[index].edges(block).into_iter();
        let direct = direct.filter_map(|(to, count)| Some((to.block()?, count)));
        let indirect = &counts.indirect[counts.indirect.partition_point(|edge| edge.0 < index)..];
        let indirect = indirect.iter().take_while(|edge| edge.0 == index);
        let mispredicted = |to: BlockIndex| {
            let leads_there = |record: &&BoundBranch| {
                !part.code.calls_at(record.from)
                    && body.block_at(record.to).map(|it| body.past_padding(it)) == Some(to)
            };
            let counts = records.iter().filter(leads_there).map(|it| it.mispredicted);
            counts.fold(0, u64::saturating_add)
        };
        BlockCounts {
            offset: (block.address - part.code.address) as u32,
            instructions: instruction_count(body, block),
            count: counts.blocks[index],
            calls: Vec::from_iter(calls.map(|call| CallCounts {
                offset: (call.from - block.address) as u32,
                target: call.to,
                count: call.count,
                mispredicted: call.mispredicted,
            })),
            successors: direct
                .chain(indirect.map(|&(_, to, count)| (to, count)))
                .filter(|(to, _)| part.blocks.contains(to))
                .map(|(to, count)| SuccessorCounts {
                    block: to.0 - part.blocks.start.0,
                    count,
                    mispredicted: mispredicted(to),
                })
                .collect(),
        }
    };
    FunctionCounts {
        address: part.code.address,
        entry_count: heat.entry_count(part.id),
        blocks: part.block_indices().map(block).collect(),
    }
}
