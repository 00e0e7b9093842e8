//! Where a block needs both a conditional branch and a jump, the jump takes the likelier way.
//!
//! A processor that has forgotten a jump finds it again on decoding. One that has forgotten a taken
//! branch learns of it only on executing, and a branch that is seldom taken need not be remembered.

use crate::ir::{Destination, Exit};
use crate::rewrite::transform::{Draft, FragmentLayout};

/// Returns how many blocks that ran end so.
pub(crate) fn spare_branches(draft: &Draft, pieces: &mut [FragmentLayout]) -> u64 {
    let mut changes = 0;
    for piece in pieces {
        piece.spares_branches = true;
        for (position, &index) in piece.blocks.iter().enumerate() {
            let (block, [taken, next]) = (draft.block(index), draft.exits(index));
            let following = piece.blocks.get(position + 1);
            changes += u64::from(
                matches!(block.exit, Exit::Branch(_))
                    && block.next != Destination::NOWHERE
                    && taken != next
                    && !block.successors().any(|it| Some(&it) == following),
            );
        }
    }
    changes
}
