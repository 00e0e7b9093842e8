//! Chooses the branches that close each block, and the shortest form of each that stays inside its
//! fragment.
//!
//! A branch that leaves its fragment gets its longest form, and the padding before a loop its
//! greatest length, because only the linker learns how little they need. It may shrink them, and never
//! grows anything, so a branch that reaches here still does afterwards.

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;

use crate::ir::{Block, Body, Condition, Destination, Exit, Roles};
use crate::isa::{DirectBranch, Isa};
use crate::profile::Counts;
use crate::rewrite::transform::{CACHE_LINE, FragmentLayout};

/// Every round leaves valid code, so stopping early only costs a few bytes.
const SHRINKING_ROUNDS: usize = 6;
/// The most padding that a loop gets.
const LOOP_PADDING_LIMIT: u8 = 24;

/// Where a block goes, and how it ends there.
#[derive(Clone, Copy)]
pub(super) struct BlockPlacement {
    pub(super) piece: u32,
    pub(super) offset: u32,
    /// The most padding that may go before it, to start a loop on a cache line.
    pub(super) padding: u8,
    /// The bytes before its closing branches, inserted code included.
    pub(super) size: u32,
    /// The index of its first insertion.
    pub(super) first_insertion: u32,
    pub(super) branch: Option<(Condition, ClosingJump)>,
    /// A jump to nowhere stands for a trap, where execution would run off a function's end.
    pub(super) jump: Option<ClosingJump>,
}

#[derive(Clone, Copy)]
pub(super) struct ClosingJump {
    pub(super) to: Destination,
    pub(super) size: u8,
}

pub(super) struct Sizes<'a> {
    /// By block.
    pub(super) slots: &'a [BlockPlacement],
    /// By piece.
    pub(super) pieces: &'a [u32],
}

/// The branch on `condition` that closes `block`.
#[inline]
pub(super) fn conditional<'a>(
    body: &Body<'a>,
    block: &Block,
    condition: Condition,
) -> DirectBranch<'a> {
    let original = match condition.inverse() {
        Some(_) => &[],
        None => body.closing_branch(block),
    };
    DirectBranch::Conditional {
        condition,
        original,
    }
}

pub(super) fn size<'a>(
    isa: &Isa,
    arena: &'a Bump,
    body: &Body,
    pieces: &[FragmentLayout],
    counts: Option<&Counts>,
) -> Sizes<'a> {
    let unplaced = BlockPlacement {
        piece: u32::MAX,
        offset: 0,
        padding: 0,
        size: 0,
        first_insertion: u32::MAX,
        branch: None,
        jump: None,
    };
    let slots = arena.alloc_slice_fill_copy(body.blocks.len(), unplaced);
    for (number, piece) in (0..).zip(pieces) {
        for (position, &index) in piece.blocks.iter().enumerate() {
            let block = &body.blocks[index as usize];
            let exits = counts.map_or([0; 2], |counts| counts.exits[index as usize]);
            let following = piece.blocks.get(position + 1).copied();
            let (branch, jump) = close(block, following, piece.branches_to_next(exits));
            let longest = |to, branch| ClosingJump {
                to,
                size: isa.branch_forms(branch).last().map_or(0, |form| form.size),
            };
            slots[index as usize] = BlockPlacement {
                piece: number,
                offset: 0,
                padding: 0,
                size: block.size,
                first_insertion: u32::MAX,
                branch: branch.map(|(condition, to)| {
                    (condition, longest(to, conditional(body, block, condition)))
                }),
                jump: jump.map(|to| match to {
                    Destination::NOWHERE => ClosingJump {
                        to,
                        size: isa.trap.len() as u8,
                    },
                    _ => longest(to, DirectBranch::Jump),
                }),
            };
        }
    }
    for (index, insertion) in body.insertions.iter().enumerate().rev() {
        let slot = &mut slots[insertion.block as usize];
        slot.size = slot.size.wrapping_add_signed(insertion.growth());
        slot.first_insertion = index as u32;
    }
    let mut candidates = ArenaVec::with_capacity_in(slots.len(), arena);
    let sizes = arena.alloc_slice_fill_iter(pieces.iter().map(|piece| {
        let start = u32::from(starts_with_landing_pad(body, piece, slots));
        // Branches that reach past the most padding also reach past less.
        let worst = |_| LOOP_PADDING_LIMIT;
        let mut size = place(piece, start, slots, worst);
        candidates.clear();
        candidates.extend_from_slice_copy(piece.blocks);
        for _ in 0..SHRINKING_ROUNDS {
            let mut has_changed = false;
            candidates.retain(|&index| shrink(isa, body, index, slots, &mut has_changed));
            if !has_changed {
                break;
            }
            size = place(piece, start, slots, worst);
        }
        if piece.loops.is_empty() {
            size
        } else {
            place(piece, start, slots, loop_padding)
        }
    }));
    Sizes {
        slots,
        pieces: sizes,
    }
}

/// The conditional branch and the jump that `block` needs before `following`. If it needs both,
/// `branches_to_next` says which way takes the branch.
fn close(
    block: &Block,
    following: Option<u32>,
    branches_to_next: bool,
) -> (Option<(Condition, Destination)>, Option<Destination>) {
    let unless_following =
        |to: Destination| (following.is_none() || to.block() != following).then_some(to);
    match block.exit {
        Exit::Fall => (None, unless_following(block.next)),
        Exit::Jump => (None, unless_following(block.taken)),
        Exit::Branch(condition) => {
            let (to_taken, to_next) = (unless_following(block.taken), unless_following(block.next));
            let prefers_inverse = to_next.is_some_and(|it| it != Destination::NOWHERE)
                && (to_taken.is_none() || branches_to_next);
            match condition.inverse().filter(|_| prefers_inverse) {
                Some(inverse) => (Some((inverse, block.next)), to_taken),
                None => (Some((condition, block.taken)), to_next),
            }
        }
        _ => (None, None),
    }
}

/// To an exception table, offset zero means no landing pad; such a fragment opens with a filler.
fn starts_with_landing_pad(body: &Body, piece: &FragmentLayout, slots: &[BlockPlacement]) -> bool {
    for &index in piece.blocks {
        if body.blocks[index as usize]
            .roles
            .contains(Roles::LANDING_PAD)
        {
            return true;
        } else if slots[index as usize].whole_size() > 0 {
            break;
        }
    }
    false
}

impl BlockPlacement {
    fn whole_size(&self) -> u32 {
        self.size
            + u32::from(self.branch.map_or(0, |it| it.1.size))
            + u32::from(self.jump.map_or(0, |it| it.size))
    }
}

/// Gives each block its offset, and returns the size of the fragment. `padding` is asked with the
/// size of each loop.
fn place(
    piece: &FragmentLayout,
    mut offset: u32,
    slots: &mut [BlockPlacement],
    padding: impl Fn(u32) -> u8,
) -> u32 {
    let mut loops = piece.loops.iter().peekable();
    for (position, &index) in piece.blocks.iter().enumerate() {
        if let Some(positions) = loops.next_if(|it| it.start == position) {
            let sizes = piece.blocks[positions.clone()]
                .iter()
                .map(|&it| slots[it as usize].whole_size());
            let padding = padding(sizes.sum());
            slots[index as usize].padding = padding;
            offset += u32::from(padding);
        }
        slots[index as usize].offset = offset;
        offset += slots[index as usize].whole_size();
    }
    offset
}

/// The most padding that is worth putting before a loop of `size` bytes. With any more to go to the
/// next cache line, the loop already touches as few lines as it can.
fn loop_padding(size: u32) -> u8 {
    LOOP_PADDING_LIMIT.min((size.saturating_sub(1) % CACHE_LINE) as u8)
}

/// Shortens those branches of a block that reach even if no other does. Returns whether one that
/// is still long might reach later.
#[inline]
fn shrink(
    isa: &Isa,
    body: &Body,
    index: u32,
    slots: &mut [BlockPlacement],
    has_changed: &mut bool,
) -> bool {
    let BlockPlacement {
        piece,
        offset,
        size,
        mut branch,
        mut jump,
        ..
    } = slots[index as usize];
    let (mut start, mut has_hope) = (offset + size, false);
    let mut shorten = |closing: &mut ClosingJump, branch: DirectBranch| {
        let (own_start, own_end) = (start, start + u32::from(closing.size));
        start = own_end;
        let target = closing.to.block().map(|it| &slots[it as usize]);
        let Some(target) = target.filter(|it| it.piece == piece) else {
            return;
        };
        let shorter = isa.branch_forms(branch).iter();
        for form in shorter.take_while(|form| form.size < closing.size) {
            // What lies ahead comes closer when the branch itself shrinks.
            let distance = match target.offset.checked_sub(own_end) {
                Some(forward) => i64::from(forward) + i64::from(form.size),
                None => -i64::from(own_start - target.offset),
            };
            if form.reach.contains(&distance) {
                (closing.size, *has_changed) = (form.size, true);
                break;
            }
            // No code shrinks to less than a third of its size.
            has_hope |= form.reach.contains(&(distance / 3));
        }
    };
    if let Some((condition, closing)) = &mut branch {
        shorten(
            closing,
            conditional(body, &body.blocks[index as usize], *condition),
        );
    }
    if let Some(closing) = &mut jump {
        shorten(closing, DirectBranch::Jump);
    }
    (slots[index as usize].branch, slots[index as usize].jump) = (branch, jump);
    has_hope
}
