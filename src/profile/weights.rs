//! Where a profiled run spent its instructions.

use std::ops::Range;

use bumpalo::Bump;
use rayon::prelude::*;

use super::Heat;
use super::outline::{Outline, block_range, instruction_count};
use crate::analysis::Survey;
use crate::ir::FunctionId;

/// A block that ran.
pub(crate) struct Weight {
    pub(crate) function: FunctionId,
    pub(crate) range: Range<u64>,
    /// Its count times its instructions.
    pub(crate) instructions: u64,
}

/// Every block that ran, those of a function together.
pub(crate) fn weigh(heat: &Heat, survey: &Survey) -> Vec<Weight> {
    let weigh_unit = |arena: &mut Bump, leader| {
        arena.reset();
        let body = Outline::new(survey, arena, leader).body;
        let counts = heat.counts(arena, &body);
        let blocks = body.blocks.iter().zip(counts.blocks.iter());
        Vec::from_iter(blocks.filter(|it| *it.1 > 0).map(|(block, count)| Weight {
            function: body.part_of(block).id,
            range: block_range(&body, block),
            instructions: count.saturating_mul(instruction_count(&body, block).into()),
        }))
    };
    let units = heat.units_that_ran(survey).into_par_iter();
    units
        .map_init(Bump::new, weigh_unit)
        .flatten_iter()
        .collect()
}

/// The instructions that each of `count` functions executed.
pub(crate) fn sum_by_function(weights: &[Weight], count: usize) -> Vec<u64> {
    let mut sums = vec![0u64; count];
    for weight in weights {
        let sum = &mut sums[weight.function.index()];
        *sum = sum.saturating_add(weight.instructions);
    }
    sums
}
