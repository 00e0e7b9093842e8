//! The direct branches that close basic blocks, and the forms that each can take.
//!
//! Most CPUs can encode a branch in several ways, which trade size for reach. The forms of one
//! branch, from the shortest to the longest, are its *ladder*. The emitter starts each branch in
//! its longest form, and shortens it as far as it still reaches its target.

use std::ops::RangeInclusive;

use super::Isa;
use crate::ir::Condition;

/// A jump or conditional branch that is about to be sized or written.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DirectBranch<'a> {
    Jump,
    Conditional {
        condition: Condition,
        /// The input's instruction if the condition has no inverse, and otherwise empty. Such
        /// instructions (`jrcxz`, `xbegin`) are too rare and varied to describe, so their encoding
        /// is kept.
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
