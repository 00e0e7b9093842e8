//! Finds the short hot loops that are worth starting on a cache line.

use std::ops::Range;

use bumpalo::collections::Vec as ArenaVec;

use crate::rewrite::transform::{Draft, FragmentLayout};

/// Padding is executed on the way in, so a loop must go round this often each time.
const LEAST_ROUNDS: u64 = 4;
const LEAST_COUNT: u64 = 1000;
/// In a longer loop, one more line hardly counts.
const MOST_BLOCKS: usize = 8;

/// Returns how many it found. They do not overlap.
pub(crate) fn align_loops<'a>(draft: &Draft<'a>, pieces: &mut [FragmentLayout<'a>]) -> u64 {
    let mut changes = 0;
    for piece in pieces {
        let mut loops: ArenaVec<Range<usize>> = ArenaVec::new_in(draft.arena);
        for (last, &index) in piece.blocks.iter().enumerate() {
            let block = draft.block(index);
            // The entry's place is fixed.
            let earliest = loops
                .last()
                .map_or(1, |it| it.end)
                .max(last.saturating_sub(MOST_BLOCKS));
            for (to, rounds) in [block.taken, block.next]
                .into_iter()
                .zip(draft.exits(index))
            {
                if rounds >= LEAST_COUNT
                    && let Some(first) =
                        (earliest..=last).find(|&it| Some(piece.blocks[it]) == to.block())
                    && rounds / LEAST_ROUNDS
                        >= draft.count(piece.blocks[first]).saturating_sub(rounds)
                {
                    loops.push(first..last + 1);
                    break;
                }
            }
        }
        changes += loops.len() as u64;
        piece.loops = loops.into_bump_slice();
    }
    changes
}
