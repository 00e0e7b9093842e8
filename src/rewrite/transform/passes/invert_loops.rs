//! Gives a loop that jumps back to its test a copy of the test at its end, which saves the jump.

use super::duplicate_tails::copy_targets;
use crate::ir::Exit;
use crate::rewrite::transform::{Draft, FragmentLayout};

/// Returns how many loops changed.
pub(crate) fn invert_loops<'a>(draft: &mut Draft<'a>, pieces: &mut [FragmentLayout<'a>]) -> u64 {
    copy_targets(draft, pieces, |target, is_earlier| {
        is_earlier && matches!(target.exit, Exit::Branch(_))
    })
}
