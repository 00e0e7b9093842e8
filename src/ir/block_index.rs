//! The number by which a basic block is known within its body.

use std::fmt;
use std::ops::{Index, IndexMut};

use bumpalo::collections::Vec as ArenaVec;

/// A position in [`Body::blocks`](super::Body::blocks). It also indexes any slice or vector that
/// has an element for each block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub(crate) struct BlockIndex(pub(crate) u32);

impl BlockIndex {
    pub(crate) const FIRST: Self = Self(0);

    pub(crate) fn new(index: usize) -> Self {
        Self(index as u32)
    }

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for BlockIndex {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

macro_rules! index_by_block {
    ($($container:ty),*) => {$(
        impl<T> Index<BlockIndex> for $container {
            type Output = T;

            fn index(&self, block: BlockIndex) -> &T {
                &self[block.index()]
            }
        }

        impl<T> IndexMut<BlockIndex> for $container {
            fn index_mut(&mut self, block: BlockIndex) -> &mut T {
                &mut self[block.index()]
            }
        }
    )*};
}

index_by_block!([T], Vec<T>, ArenaVec<'_, T>);
