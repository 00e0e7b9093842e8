//! Code of our own that goes between a block's instructions, or in the place of one.

use relace_linker::{EdgeKind, Target};

#[derive(Clone, Copy)]
pub(crate) struct Insertion<'a> {
    pub(crate) block: u32,
    /// It goes before the instruction here, or after the block's copied bytes if that is their end.
    pub(crate) address: u64,
    /// If it does the work of the instruction at `address`: how many of the block's bytes it ousts.
    pub(crate) replaces: Option<u8>,
    pub(crate) snippet: Snippet<'a>,
}

/// Straight-line code that leaves the registers and the stack as the program needs them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Snippet<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) fields: &'a [SnippetField],
    /// From each offset on, the stack pointer is lower by this much.
    pub(crate) depths: &'a [(u8, u16)],
}

/// An address field of a snippet.
#[derive(Clone, Copy)]
pub(crate) struct SnippetField {
    pub(crate) offset: u8,
    pub(crate) kind: EdgeKind,
    pub(crate) aim: Referent,
    pub(crate) addend: i64,
}

/// What an address field names, before the plan and the layout have had their say.
#[derive(Clone, Copy)]
pub(crate) enum Referent {
    Fixed(Target),
    /// Where a call to this input address now goes.
    Code(u64),
    /// What a pointer with this value in the input now holds.
    Pointer(u64),
    /// The new address of a block of the same body.
    Block(u32),
}

impl Insertion<'_> {
    /// By how many bytes it lengthens its block.
    pub(crate) fn growth(&self) -> i32 {
        self.snippet.bytes.len() as i32 - i32::from(self.replaces.unwrap_or(0))
    }
}
