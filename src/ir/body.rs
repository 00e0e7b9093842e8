//! The body of a unit: a function and its compiler-made parts, as basic blocks.

use std::ops::Range;

use bumpalo::collections::Vec as ArenaVec;

use super::{Condition, Decoded, FunctionId, Insertion, Site};

/// Lives in a worker's arena, from lifting until it is emitted.
pub(crate) struct Body<'a> {
    /// By address.
    pub(crate) parts: &'a [Part<'a>],
    /// By address, covering every byte of the parts. Blocks that a pass adds come last.
    pub(crate) blocks: ArenaVec<'a, Block>,
    /// Addresses outside the unit that blocks lead to.
    pub(crate) outside: &'a [u64],
    /// By block, then by address, once the passes are done.
    pub(crate) insertions: ArenaVec<'a, Insertion<'a>>,
}

pub(crate) struct Part<'a> {
    pub(crate) id: FunctionId,
    pub(crate) code: Decoded<'a>,
    pub(crate) blocks: Range<u32>,
}

/// A range of input bytes and the way out of it. Calls do not end a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub(crate) address: u64,
    /// The bytes that are copied: all but a closing direct branch or closing padding.
    pub(crate) size: u32,
    /// Its sites among those of its part, without a closing direct branch.
    pub(crate) sites: [u32; 2],
    /// Where a jump or a taken branch leads.
    pub(crate) taken: Destination,
    /// Where execution goes on otherwise.
    pub(crate) next: Destination,
    pub(crate) part: u32,
    pub(crate) exit: Exit,
    pub(crate) roles: Roles,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// Runs into `next`, if there is one.
    Fall,
    Jump,
    Branch(Condition),
    /// Ends in an indirect jump.
    Indirect,
    /// Ends in a return.
    Return,
    /// Ends in bytes that do not decode.
    Undecodable,
    /// Branches into the middle of an instruction.
    Overlapping,
}

bitflags::bitflags! {
    /// How a block is reached, other than by direct branches of its unit.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
    pub(crate) struct Roles: u8 {
        /// The first block of a part.
        const START = 1;
        /// A further entry that is called directly, or that a symbol names.
        const CALLED = 2;
        /// Its address is a value.
        const LABEL = 4;
        const TABLE_TARGET = 8;
        const LANDING_PAD = 16;
        /// Something leads to it. Other blocks are not emitted.
        const LIVE = 128;
    }
}

/// A block that is reached by its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EntryPoint {
    pub(crate) address: u64,
    pub(crate) role: Roles,
}

/// A block of the unit, an address outside it, or nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Destination(u32);

impl Destination {
    pub(crate) const NOWHERE: Self = Self(u32::MAX);
    const OUTSIDE: u32 = 1 << 31;

    pub(crate) fn inside(block: u32) -> Self {
        Self(block)
    }

    pub(super) fn outside(index: usize) -> Self {
        Self(Self::OUTSIDE | index as u32)
    }

    pub(crate) fn block(self) -> Option<u32> {
        (self.0 < Self::OUTSIDE).then_some(self.0)
    }
}

impl Block {
    /// The end of the copied bytes, which is where a closing direct branch starts.
    pub(crate) fn end(&self) -> u64 {
        self.address + u64::from(self.size)
    }

    pub(crate) fn is_live(&self) -> bool {
        self.roles.contains(Roles::LIVE)
    }

    pub(crate) fn is_entry(&self) -> bool {
        self.roles.intersects(!Roles::LIVE)
    }

    /// Successors within the unit, the fall-through first.
    pub(crate) fn successors(&self) -> impl Iterator<Item = u32> + use<> {
        self.next.block().into_iter().chain(self.taken.block())
    }
}

impl<'a> Body<'a> {
    pub(crate) fn part_of(&self, block: &Block) -> &Part<'a> {
        &self.parts[block.part as usize]
    }

    pub(crate) fn sites(&self, block: &Block) -> &'a [Site] {
        &self.part_of(block).code.sites[block.sites[0] as usize..block.sites[1] as usize]
    }

    /// The bytes that are copied.
    pub(crate) fn bytes(&self, block: &Block) -> &'a [u8] {
        let code = &self.part_of(block).code;
        &code.bytes[(block.address - code.address) as usize..][..block.size as usize]
    }

    /// The bytes of the closing direct branch.
    pub(crate) fn closing_branch(&self, block: &Block) -> &'a [u8] {
        let code = &self.part_of(block).code;
        let site = &code.sites[block.sites[1] as usize];
        &code.bytes[site.offset as usize..][..site.length.into()]
    }

    /// The input address of a destination.
    pub(crate) fn address_of(&self, destination: Destination) -> Option<u64> {
        match destination.block() {
            Some(block) => Some(self.blocks[block as usize].address),
            None => self
                .outside
                .get((destination.0 - Destination::OUTSIDE) as usize)
                .copied(),
        }
    }

    /// The input address that a direct branch leads to. Unlike a fall-through, it always has one.
    pub(crate) fn branch_target(&self, destination: Destination) -> u64 {
        self.address_of(destination)
            .expect("lifting gives every direct branch a target")
    }

    /// The block whose input bytes include `address`.
    pub(crate) fn block_at(&self, address: u64) -> Option<u32> {
        let lifted = &self.blocks[..self.parts.last()?.blocks.end as usize];
        let index = lifted
            .partition_point(|block| block.address <= address)
            .checked_sub(1)?;
        self.part_of(&self.blocks[index])
            .code
            .contains(address)
            .then_some(index as u32)
    }

    /// The block that starts at `address`, if a jump table is known to lead there.
    pub(crate) fn table_target_at(&self, address: u64) -> Option<u32> {
        self.block_at(address).filter(|&index| {
            let block = &self.blocks[index as usize];
            block.address == address && block.roles.contains(Roles::TABLE_TARGET)
        })
    }

    /// The block that really runs when `block` is entered: mere padding is stepped over.
    pub(crate) fn past_padding(&self, mut block: u32) -> u32 {
        while let Block {
            size: 0,
            exit: Exit::Fall,
            next,
            part,
            ..
        } = self.blocks[block as usize]
            && !self.blocks[block as usize].is_entry()
            && let Some(next) = next
                .block()
                .filter(|&it| self.blocks[it as usize].part == part)
        {
            block = next;
        }
        block
    }

    pub(crate) fn live_blocks(&self) -> impl Iterator<Item = (u32, &Block)> {
        (0..)
            .zip(self.blocks.iter())
            .filter(|(_, block)| block.is_live())
    }
}

#[test]
fn records_stay_small() {
    assert_eq!(size_of::<Site>(), 12);
    assert_eq!(size_of::<Block>(), 40);
}
