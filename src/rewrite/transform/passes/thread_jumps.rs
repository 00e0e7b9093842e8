//! Jump threading: an edge to a block that is only a jump goes straight to that jump's target.
//!
//! ```text
//! je 1f; ...; 1: jmp target        becomes        je target
//! ```
//!
//! If the target is another function, the result is a conditional tail call. That is a pass of its
//! own to the user, and the same code here.

use crate::ir::{Block, Exit, ExitCounts, Roles};
use crate::rewrite::transform::Draft;

/// Jumps can form a loop, so only this many are followed.
const LONGEST_CHAIN: usize = 4;

/// Which jumps are threaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ThreadedJumps {
    /// Those that stay in the unit.
    Inner,
    /// Those that leave it.
    TailCalls,
}

/// Returns how many jumps were skipped. No code may have been inserted yet, as a block without
/// input bytes is taken to be empty.
pub(crate) fn thread_jumps(draft: &mut Draft, jumps: ThreadedJumps) -> u64 {
    let is_only_a_jump = |block: &Block| {
        block.size == 0
            && block.exit == Exit::Jump
            && !block.is_entry()
            && block.taken.block().is_some() == (jumps == ThreadedJumps::Inner)
    };
    let is_reached = draft
        .arena
        .alloc_slice_fill_copy(draft.body.blocks.len(), false);
    let mut changes = 0;
    for &index in draft.live_blocks() {
        let block = draft.block(index);
        // Counts are taken off a chain of jumps by the edges that enter it, so a jump within the
        // chain must not take them off again.
        let exits = match is_only_a_jump(&block) {
            true => ExitCounts::ZERO,
            false => draft.exits(index),
        };
        let [taken, next] = exits.edges(&block).map(|(mut to, count)| {
            for _ in 0..LONGEST_CHAIN {
                let Some(passed) = to.block().filter(|&it| is_only_a_jump(&draft.block(it))) else {
                    break;
                };
                let left = draft.count(passed).saturating_sub(count);
                draft.set_counts(passed, left, ExitCounts::only_taken(left));
                to = draft.block(passed).taken;
                changes += 1;
            }
            to.block().into_iter().for_each(|it| is_reached[it] = true);
            to
        });
        *draft.block_mut(index) = Block {
            taken,
            next,
            ..block
        };
    }
    // A jump that nothing leads to any more is dead.
    for (block, is_reached) in draft.body.blocks.iter_mut().zip(is_reached) {
        if is_only_a_jump(block) && !*is_reached {
            block.roles.remove(Roles::LIVE);
        }
    }
    changes
}
