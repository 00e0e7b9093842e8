//! Finds how many instructions a profiled run executed in each basic block and in each function.

use std::ops::Range;

use bumpalo::Bump;
use rayon::prelude::*;

use super::outline::{UnitOutline, block_range, instruction_count};
use crate::analysis::Survey;
use crate::ir::FunctionId;
use crate::profile::{Heat, add_count};

/// A block that ran.
pub(crate) struct BlockWeight {
    pub(crate) function: FunctionId,
    /// The block's addresses in the input.
    pub(crate) range: Range<u64>,
    /// The instructions executed in the block: its count times its number of instructions.
    pub(crate) instructions: u64,
}

/// Returns the weight of every block that ran. The blocks of one function are adjacent.
pub(crate) fn block_weights(heat: &Heat, survey: &Survey) -> Vec<BlockWeight> {
    let weigh_unit = |arena: &mut Bump, leader| {
        arena.reset();
        let body = UnitOutline::new(survey, arena, leader).body;
        let counts = heat.counts(arena, &body);
        let blocks = body.blocks.iter().zip(counts.blocks.iter());
        Vec::from_iter(
            blocks
                .filter(|it| *it.1 > 0)
                .map(|(block, count)| BlockWeight {
                    function: body.part_of(block).id,
                    range: block_range(&body, block),
                    instructions: count.saturating_mul(instruction_count(&body, block).into()),
                }),
        )
    };
    let units = heat.units_that_ran(survey).into_par_iter();
    units
        .map_init(Bump::new, weigh_unit)
        .flatten_iter()
        .collect()
}

/// Returns the number of instructions that each function executed, indexed by function id. `count`
/// is the number of functions in the input.
pub(crate) fn sum_by_function(weights: &[BlockWeight], count: usize) -> Vec<u64> {
    let mut sums = vec![0u64; count];
    for weight in weights {
        add_count(&mut sums[weight.function.index()], weight.instructions);
    }
    sums
}
