//! Steers edges past blocks that are only a jump: within the unit, or out of it as a tail call.

use crate::ir::{Block, Exit, Roles};
use crate::rewrite::transform::Draft;

/// Jumps can form a loop, so only this many are followed.
const LONGEST_CHAIN: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Jumps {
    Inner,
    TailCalls,
}

/// Returns how many edges changed. No code may have been inserted yet.
pub(crate) fn thread_jumps(draft: &mut Draft, jumps: Jumps) -> u64 {
    let is_passable = |block: &Block| {
        block.size == 0
            && block.exit == Exit::Jump
            && !block.is_entry()
            && block.taken.block().is_some() == (jumps == Jumps::Inner)
    };
    let is_wanted = draft
        .arena
        .alloc_slice_fill_copy(draft.body.blocks.len(), false);
    let mut changes = 0;
    for &index in draft.live() {
        let block = draft.block(index);
        // What enters such a block is moved to the end of its chain, so it has no count of its own.
        let exits = if is_passable(&block) {
            [0; 2]
        } else {
            draft.exits(index)
        };
        let [taken, next] =
            [(block.taken, exits[0]), (block.next, exits[1])].map(|(mut to, count)| {
                for _ in 0..LONGEST_CHAIN {
                    let Some(passed) = to.block().filter(|&it| is_passable(&draft.block(it)))
                    else {
                        break;
                    };
                    let left = draft.count(passed).saturating_sub(count);
                    draft.set_counts(passed, left, [left, 0]);
                    to = draft.block(passed).taken;
                    changes += 1;
                }
                to.block()
                    .into_iter()
                    .for_each(|it| is_wanted[it as usize] = true);
                to
            });
        *draft.block_mut(index) = Block {
            taken,
            next,
            ..block
        };
    }
    for (block, is_wanted) in draft.body.blocks.iter_mut().zip(is_wanted) {
        if is_passable(block) && !*is_wanted {
            block.roles.remove(Roles::LIVE);
        }
    }
    changes
}
