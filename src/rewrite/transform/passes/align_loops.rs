//! Finds the short hot loops that are worth starting on a cache line.
//!
//! A loop here is a few consecutive blocks of a fragment, of which the last branches back to the
//! first. This pass only marks them. `emit::sizing` leaves room before each, and the linker keeps
//! what is needed.

use std::ops::Range;

use bumpalo::collections::Vec as ArenaVec;

use crate::rewrite::transform::{Draft, FragmentLayout};

/// The padding is executed on the way in, so a loop must go round this often for each time it is
/// entered.
const LEAST_ROUNDS: u64 = 4;
/// The loop's backward branch must have been taken this often.
const LEAST_COUNT: u64 = 1000;
/// How many blocks a loop may branch back over. In a longer loop, one more cache line hardly
/// matters.
const MOST_BLOCKS: usize = 8;

/// Fills in the `loops` of each fragment, which do not overlap, and returns how many there are.
pub(crate) fn align_loops<'a>(draft: &Draft<'a>, fragments: &mut [FragmentLayout<'a>]) -> u64 {
    let mut changes = 0;
    for fragment in fragments {
        let mut loops: ArenaVec<Range<usize>> = ArenaVec::new_in(draft.arena);
        for (last, &index) in fragment.blocks.iter().enumerate() {
            let block = draft.block(index);
            // No padding may go before a fragment's first block, and loops must not overlap.
            let earliest = loops
                .last()
                .map_or(1, |it| it.end)
                .max(last.saturating_sub(MOST_BLOCKS));
            for (to, rounds) in draft.exits(index).edges(&block) {
                if rounds >= LEAST_COUNT
                    && let Some(first) =
                        (earliest..=last).find(|&it| Some(fragment.blocks[it]) == to.block())
                    && rounds / LEAST_ROUNDS
                        >= draft.count(fragment.blocks[first]).saturating_sub(rounds)
                {
                    loops.push(first..last + 1);
                    break;
                }
            }
        }
        changes += loops.len() as u64;
        fragment.loops = loops.into_bump_slice();
    }
    changes
}
