//! Two peephole optimisations at the ends of basic blocks.

use crate::ir::{Block, Destination, Exit, ExitCounts, Snippet};
use crate::rewrite::transform::Draft;

/// Turns a conditional branch whose two ways lead to the same place into a jump. Returns how many
/// there were.
pub(crate) fn remove_useless_branches(draft: &mut Draft) -> u64 {
    let mut changes = 0;
    for &index in draft.live_blocks() {
        let block = draft.block(index);
        // The branches that have no inverse, such as `loop` and `xbegin`, may have side effects.
        if matches!(block.exit, Exit::Branch(it) if it.inverse().is_some())
            && block.taken == block.next
        {
            *draft.block_mut(index) = Block {
                exit: Exit::Jump,
                next: Destination::NOWHERE,
                ..block
            };
            let count = draft.count(index);
            draft.set_counts(index, count, ExitCounts::only_taken(count));
            changes += 1;
        }
    }
    changes
}

/// Puts a trap after each indirect jump that may have run. A processor that has no prediction for
/// such a jump speculates on the bytes after it, and the trap stops that. Returns how many traps
/// were added.
pub(crate) fn trap_after_jumps(draft: &mut Draft) -> u64 {
    let mut changes = 0;
    for &index in draft.live_blocks() {
        if draft.block(index).exit == Exit::Indirect && draft.may_have_run(index) {
            draft.append(
                index,
                Snippet {
                    bytes: draft.isa.trap,
                    ..Snippet::default()
                },
            );
            changes += 1;
        }
    }
    changes
}
