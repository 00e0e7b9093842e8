//! Counts the branches that the profiled run executes, before and after the passes.

use serde::Serialize;

use super::{Draft, FragmentLayout};
use crate::ir::{Destination, Exit};

const BEFORE: usize = 0;
const AFTER: usize = 1;

/// Branches that the profiled run executes in moved functions, as `[before, after]`.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct DynamicStatistics {
    /// Conditional branches executed.
    pub conditional_branches: [u64; 2],
    /// Conditional branches taken.
    pub taken_conditional_branches: [u64; 2],
    /// Unconditional jumps executed.
    pub unconditional_jumps: [u64; 2],
}

impl DynamicStatistics {
    /// Adds the branches of a unit in the input's layout. No pass may have run yet.
    pub(crate) fn count_before(&mut self, draft: &Draft) {
        for (index, block) in draft.body.live_blocks() {
            let exits = draft.exits(index);
            match block.exit {
                Exit::Jump => self.count(BEFORE, [0, 0, exits.taken]),
                Exit::Branch(_) => self.count(BEFORE, [exits.total(), exits.taken, 0]),
                _ => {}
            }
        }
    }

    /// Adds the branches of a unit in its new layout. This mirrors how `emit::sizing` closes
    /// blocks.
    pub(crate) fn count_after(&mut self, draft: &Draft, fragments: &[FragmentLayout]) {
        for fragment in fragments {
            for (position, &index) in fragment.blocks.iter().enumerate() {
                let (block, exits) = (draft.block(index), draft.exits(index));
                let following = fragment.blocks.get(position + 1).copied();
                let follows = |to: Destination| following.is_some() && to.block() == following;
                let (both, taken, next) = (exits.total(), exits.taken, exits.next);
                let counts = match block.exit {
                    Exit::Jump if !follows(block.taken) => [0, 0, taken],
                    Exit::Fall if !follows(block.next) => [0, 0, next],
                    Exit::Branch(_) if follows(block.next) => [both, taken, 0],
                    Exit::Branch(_) if follows(block.taken) => [both, next, 0],
                    Exit::Branch(_) if fragment.branches_to_next(exits) => [both, next, taken],
                    Exit::Branch(_) => [both, taken, next],
                    _ => continue,
                };
                self.count(AFTER, counts);
            }
        }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        let totals = [
            other.conditional_branches,
            other.taken_conditional_branches,
            other.unconditional_jumps,
        ];
        for side in [BEFORE, AFTER] {
            self.count(side, totals.map(|it| it[side]));
        }
    }

    /// Adds to the totals of `side`, which is [`BEFORE`] or [`AFTER`]. `counts` are the conditional
    /// branches, those of them that are taken, and the jumps.
    fn count(&mut self, side: usize, counts: [u64; 3]) {
        let totals = [
            &mut self.conditional_branches,
            &mut self.taken_conditional_branches,
            &mut self.unconditional_jumps,
        ];
        for (total, count) in totals.into_iter().zip(counts) {
            total[side] = total[side].saturating_add(count);
        }
    }
}
