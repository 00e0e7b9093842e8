//! Small changes at the ends of blocks.

use crate::ir::{Block, Destination, Exit, Snippet};
use crate::rewrite::transform::Draft;

/// Turns a branch whose two ways are the same into a jump. Returns how many there were.
pub(crate) fn remove_useless_branches(draft: &mut Draft) -> u64 {
    let mut changes = 0;
    for &index in draft.live() {
        let block = draft.block(index);
        // `loop` and `xbegin` do more than branch.
        if matches!(block.exit, Exit::Branch(it) if it.inverse().is_some())
            && block.taken == block.next
        {
            *draft.block_mut(index) = Block {
                exit: Exit::Jump,
                next: Destination::NOWHERE,
                ..block
            };
            draft.set_counts(index, draft.count(index), [draft.count(index), 0]);
            changes += 1;
        }
    }
    changes
}

/// Until it has seen an indirect jump, the processor decodes on past it. Returns the traps added.
pub(crate) fn trap_after_jumps(draft: &mut Draft) -> u64 {
    let mut changes = 0;
    for &index in draft.live() {
        if draft.block(index).exit == Exit::Indirect && draft.may_matter(index) {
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
