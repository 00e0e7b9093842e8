//! The record of a block: a run of bytes that moves as one.

use crate::SectionId;

/// All that the graph stores for a block, except its address, which is in `LinkGraph::addresses`.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) section: SectionId,
    /// The index of the batch that holds the block's bytes and edges.
    pub(crate) batch: u32,
    /// For owned content, an offset into the batch's `bytes`. For borrowed content, an index into
    /// its `borrowed`.
    pub(crate) start: u32,
    /// The size before relaxation.
    pub(crate) emitted_size: u32,
    /// The block's edges run from here to the first edge of the batch's next block.
    pub(crate) first_edge: u32,
    pub(crate) alignment: Alignment,
    pub(crate) content: ContentKind,
}

/// Where a block's bytes are: in its batch, in the client's memory, or nowhere as all are zero.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ContentKind {
    Owned,
    Borrowed,
    Zero,
}

/// A power of two, and perhaps a limit on the padding that may be spent to reach it.
#[derive(Clone, Copy)]
pub(crate) struct Alignment {
    /// The exponent, with `LIMITED` set if `max_padding` applies.
    bits: u8,
    max_padding: u8,
}

impl Alignment {
    const LIMITED: u8 = 0x80;

    pub(crate) fn new(power_of_two: u32) -> Self {
        Self {
            bits: power_of_two.trailing_zeros() as u8,
            max_padding: 0,
        }
    }

    pub(crate) fn limit(&mut self, max_padding: u8) {
        self.bits |= Self::LIMITED;
        self.max_padding = max_padding;
    }

    #[inline]
    pub(crate) fn bytes(self) -> u64 {
        1 << (self.bits & !Self::LIMITED)
    }

    /// The padding that goes before a block whose predecessor ends at `address`. If that would pass
    /// the limit, the block is only brought to an even address.
    #[inline]
    pub(crate) fn padding_at(self, address: u64) -> u64 {
        let padding = address.wrapping_neg() & (self.bytes() - 1);
        if self.bits & Self::LIMITED != 0 && padding > u64::from(self.max_padding) {
            address & 1
        } else {
            padding
        }
    }

    /// The most that `padding_at` returns for any address.
    pub(crate) fn worst_padding(self) -> u64 {
        let padding = self.bytes() - 1;
        if self.bits & Self::LIMITED != 0 {
            padding.min(u64::from(self.max_padding.max(1)))
        } else {
            padding
        }
    }
}
