//! Code of our own that goes between a block's instructions.

use relace_linker::Target;

#[derive(Clone, Copy)]
pub(crate) struct Insertion<'a> {
    pub(crate) block: u32,
    /// It goes before the instruction here, or after the block's copied bytes if that is their end.
    pub(crate) address: u64,
    pub(crate) snippet: Snippet<'a>,
}

/// Straight-line code that leaves the registers and the stack as the program needs them.
#[derive(Clone, Copy)]
pub(crate) struct Snippet<'a> {
    pub(crate) bytes: &'a [u8],
    /// 32-bit distances that each end an instruction: the offset, the target and the addend.
    pub(crate) fields: &'a [(u8, Target, u32)],
    /// From each offset on, the stack pointer is lower by this much.
    pub(crate) depths: &'a [(u8, u16)],
}
