//! The optimisations, a file for each.

mod align;
mod order_blocks;
mod order_functions;
mod split;
mod statistics;
mod thread_jumps;

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;

pub(crate) use self::align::alignment;
pub(crate) use self::order_functions::order_functions;
pub(crate) use self::statistics::count_branches;
pub(crate) use self::thread_jumps::thread_jumps;
use crate::Options;
use crate::ir::Body;
use crate::profile::Counts;

/// Blocks of one part that are emitted together, in order.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a> {
    pub(crate) part: u32,
    /// Its position among the pieces of its part. The first holds the entry.
    pub(crate) ordinal: u32,
    pub(crate) is_cold: bool,
    pub(crate) blocks: &'a [u32],
}

/// Orders and splits the live blocks of each part.
pub(crate) fn arrange<'a>(
    arena: &'a Bump,
    body: &Body,
    counts: Option<&Counts>,
    options: &Options,
) -> &'a [Piece<'a>] {
    let mut pieces = ArenaVec::new_in(arena);
    for part in 0..body.parts.len() as u32 {
        let order = order_blocks::order_blocks(arena, body, part, counts, options.block_order);
        split::split(arena, body, order, counts, options, &mut pieces);
    }
    pieces.into_bump_slice()
}
