//! The profile's counts for the two direct ways out of a basic block.

use super::{Block, Destination};

/// How often a block left by its `taken` and by its `next` destination.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ExitCounts {
    pub(crate) taken: u64,
    pub(crate) next: u64,
}

impl ExitCounts {
    pub(crate) const ZERO: Self = Self { taken: 0, next: 0 };

    pub(crate) fn only_taken(taken: u64) -> Self {
        Self { taken, next: 0 }
    }

    pub(crate) fn only_next(next: u64) -> Self {
        Self { taken: 0, next }
    }

    pub(crate) fn total(self) -> u64 {
        self.taken.saturating_add(self.next)
    }

    pub(crate) fn map(self, change: impl Fn(u64) -> u64) -> Self {
        let (taken, next) = (change(self.taken), change(self.next));
        Self { taken, next }
    }

    /// Each destination of `block` with its count: `taken` first, unlike [`Block::successors`].
    pub(crate) fn edges(self, block: &Block) -> [(Destination, u64); 2] {
        [(block.taken, self.taken), (block.next, self.next)]
    }
}
