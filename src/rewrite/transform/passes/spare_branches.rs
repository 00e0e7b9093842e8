//! Where a block needs both a conditional branch and a jump, lets the jump take the likelier way.
//!
//! ```text
//! je likely; jmp unlikely        becomes        jne unlikely; jmp likely
//! ```
//!
//! That executes one instruction more, but is faster in a large program, whose branches keep
//! dropping out of the predictor. The processor discovers a jump that it has forgotten as soon as
//! it decodes it, but a taken conditional branch only when it executes it. And a branch that is
//! seldom taken need not be remembered at all.

use crate::ir::{Destination, Exit};
use crate::rewrite::transform::{Draft, FragmentLayout};

/// Marks the fragments, as `emit::sizing` chooses the branches. Returns the number of blocks that
/// need both a branch and a jump, and that have a likelier way.
pub(crate) fn spare_branches(draft: &Draft, fragments: &mut [FragmentLayout]) -> u64 {
    let mut changes = 0;
    for fragment in fragments {
        fragment.spares_branches = true;
        for (position, &index) in fragment.blocks.iter().enumerate() {
            let (block, exits) = (draft.block(index), draft.exits(index));
            let following = fragment.blocks.get(position + 1);
            changes += u64::from(
                matches!(block.exit, Exit::Branch(_))
                    && block.next != Destination::NOWHERE
                    && exits.taken != exits.next
                    && !block.successors().any(|it| Some(&it) == following),
            );
        }
    }
    changes
}
