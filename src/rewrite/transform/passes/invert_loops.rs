//! Loop inversion: a loop that jumps back to its test gets a copy of the test at its end, which
//! saves the jump.
//!
//! ```text
//! 1: cmp; je 3f                       1: cmp; je 3f
//! 2: ...; jmp 1b         becomes      2: ...; cmp; jne 2b
//! 3:                                  3:
//! ```

use super::duplicate_tails::copy_targets;
use crate::ir::Exit;
use crate::rewrite::transform::{Draft, FragmentLayout};

/// Returns how many loops changed.
pub(crate) fn invert_loops<'a>(draft: &mut Draft<'a>, fragments: &mut [FragmentLayout<'a>]) -> u64 {
    copy_targets(draft, fragments, |target, is_earlier| {
        is_earlier && matches!(target.exit, Exit::Branch(_))
    })
}
