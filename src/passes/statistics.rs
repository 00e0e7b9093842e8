//! Counts the branches that the profiled run executes, before and after the layout.

use super::Piece;
use crate::DynamicStatistics;
use crate::ir::{Body, Destination, Exit};
use crate::profile::Counts;

const BEFORE: usize = 0;
const AFTER: usize = 1;

/// `threaded` is how many executed jumps have left the body already.
pub(crate) fn count_branches(
    body: &Body,
    pieces: &[Piece],
    counts: &Counts,
    threaded: u64,
    totals: &mut DynamicStatistics,
) {
    let add = |total: &mut u64, count: u64| *total = total.saturating_add(count);
    add(&mut totals.unconditional_jumps[BEFORE], threaded);
    for piece in pieces {
        for (position, &index) in piece.blocks.iter().enumerate() {
            let (block, [taken, next]) =
                (&body.blocks[index as usize], counts.exits[index as usize]);
            let following = piece.blocks.get(position + 1).copied();
            let follows =
                |destination: Destination| following.is_some() && destination.block() == following;
            match block.exit {
                Exit::Jump => {
                    add(&mut totals.unconditional_jumps[BEFORE], taken);
                    add(
                        &mut totals.unconditional_jumps[AFTER],
                        if follows(block.taken) { 0 } else { taken },
                    );
                }
                Exit::Fall if !follows(block.next) => {
                    add(&mut totals.unconditional_jumps[AFTER], next)
                }
                Exit::Branch(_) => {
                    totals
                        .conditional_branches
                        .iter_mut()
                        .for_each(|total| add(total, taken.saturating_add(next)));
                    add(&mut totals.taken_conditional_branches[BEFORE], taken);
                    let (branched, jumped) = match (follows(block.next), follows(block.taken)) {
                        (true, _) => (taken, 0),
                        (_, true) => (next, 0),
                        _ => (taken.max(next), taken.min(next)),
                    };
                    add(&mut totals.taken_conditional_branches[AFTER], branched);
                    add(&mut totals.unconditional_jumps[AFTER], jumped);
                }
                _ => {}
            }
        }
    }
}

impl DynamicStatistics {
    pub(crate) fn add(&mut self, other: &Self) {
        let pairs = [
            (&mut self.conditional_branches, other.conditional_branches),
            (
                &mut self.taken_conditional_branches,
                other.taken_conditional_branches,
            ),
            (&mut self.unconditional_jumps, other.unconditional_jumps),
        ];
        for (totals, counts) in pairs {
            *totals = [BEFORE, AFTER].map(|side| totals[side].saturating_add(counts[side]));
        }
    }
}
