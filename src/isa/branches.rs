//! The direct branches that close basic blocks, and the ladder of forms that each can take.

use std::ops::RangeInclusive;

use relace_linker::Target;

use super::Isa;
use crate::ir::Condition;

/// A jump or conditional branch that is about to be sized or written.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DirectBranch<'a> {
    Jump,
    Conditional {
        condition: Condition,
        /// The input's instruction, if the condition has no inverse. Such instructions are too
        /// rare and varied to describe, so their encoding is kept.
        original: &'a [u8],
    },
}

/// One encoding of a branch. It may be several instructions, and clobbers no register.
#[derive(Clone, Debug)]
pub(crate) struct BranchForm {
    pub(crate) size: u8,
    /// The distances that it can span, counted from its first byte.
    pub(crate) reach: RangeInclusive<i64>,
}

/// The forms of the common branches, from the shortest to one that reaches all code.
pub(crate) struct BranchLadders {
    pub(super) jump: &'static [BranchForm],
    pub(super) conditional: &'static [BranchForm],
}

/// Where a branch that is being written leads.
#[derive(Clone, Copy)]
pub(crate) enum BranchTarget {
    /// So many bytes from its own start. The linker has no part in it.
    Near(i64),
    /// To this anchor of a link target, in a form whose size the linker must keep.
    Fixed(Target, u32),
    /// The same in the longest form, which the linker may shorten or extend with a veneer.
    Relaxable(Target, u32),
    /// As `Relaxable`, for a jump that ends its fragment and that the linker may delete.
    Tail(Target, u32),
}

impl Isa {
    /// The forms that `branch` can take, from the shortest to the longest.
    #[inline]
    pub(crate) fn branch_forms(&self, branch: DirectBranch) -> &'static [BranchForm] {
        match branch {
            DirectBranch::Jump => self.branches.jump,
            DirectBranch::Conditional { original: [], .. } => self.branches.conditional,
            DirectBranch::Conditional {
                condition,
                original,
            } => self.encoder.forms_of_rare_branch(condition, original),
        }
    }
}
