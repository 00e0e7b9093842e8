//! What an experiment orders. It gets a slice of records that it can neither make nor copy, so
//! whatever it leaves there is a permutation.

use std::borrow::Cow;

use relace_linker::BlockId;

/// A basic block of a function that is being rewritten.
#[derive(Debug)]
pub struct BasicBlock {
    pub(crate) id: u32,
    /// Where it starts in the input. A block that a pass added has that of the code it stands for.
    pub address: u64,
    /// Its size in the input, without a closing branch.
    pub size: u32,
    /// How often it ran, or 0 without a profile.
    pub count: u64,
    /// The [`id`](Self::id) of each block that it leads to, and how often it did so. The
    /// destinations of an indirect jump are known only from the profile.
    pub successors: Vec<(u32, u64)>,
}

impl BasicBlock {
    /// A number that distinguishes it from the function's other blocks.
    pub fn id(&self) -> u32 {
        self.id
    }
}

/// The hot part of a function that was rewritten.
#[derive(Debug)]
pub struct HotFunction<'a> {
    pub(crate) block: BlockId,
    /// Its symbol, or a name made from its address.
    pub name: Cow<'a, str>,
    /// Where it starts in the input.
    pub address: u64,
    /// The size of the new code, before the linker shortens its branches.
    pub size: u32,
    /// How often it was entered, or 0 without a profile.
    pub count: u64,
    /// The [`address`](Self::address) of the function that each call site called, and how often.
    pub calls: Vec<(u64, u64)>,
}
