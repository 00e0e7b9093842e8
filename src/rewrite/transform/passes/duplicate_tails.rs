//! Replaces a jump to a short block by a copy of the block, where that leaves no jump.

use bumpalo::collections::Vec as ArenaVec;

use crate::ir::{Block, Destination, Exit};
use crate::rewrite::transform::draft::share;
use crate::rewrite::transform::{Draft, FragmentLayout};

/// The longest block that is copied.
const SIZE_LIMIT: u32 = 32;

/// Returns how many copies were made.
pub(crate) fn duplicate_tails<'a>(draft: &mut Draft<'a>, pieces: &mut [FragmentLayout<'a>]) -> u64 {
    copy_targets(draft, pieces, |target, is_earlier| {
        !is_earlier || !matches!(target.exit, Exit::Branch(_))
    })
}

/// `is_wanted` is asked of each target, and told whether that comes earlier in the same piece.
pub(super) fn copy_targets<'a>(
    draft: &mut Draft<'a>,
    pieces: &mut [FragmentLayout<'a>],
    is_wanted: impl Fn(&Block, bool) -> bool,
) -> u64 {
    let before = draft.body.blocks.len();
    let has_insertion = draft.arena.alloc_slice_fill_copy(before, false);
    draft
        .body
        .insertions
        .iter()
        .for_each(|it| has_insertion[it.block as usize] = true);
    let seen_in = draft.arena.alloc_slice_fill_copy(before, usize::MAX);
    for (number, piece) in pieces.iter_mut().enumerate() {
        let mut blocks = ArenaVec::with_capacity_in(piece.blocks.len(), draft.arena);
        for (position, &index) in piece.blocks.iter().enumerate() {
            blocks.push(index);
            seen_in[index as usize] = number;
            if let Some(target) = spared_jump(draft, index, piece.blocks.get(position + 1).copied())
                && !has_insertion[target as usize]
                && is_wanted(&draft.block(target), seen_in[target as usize] == number)
            {
                blocks.push(copy(draft, index, target));
            }
        }
        piece.blocks = blocks.into_bump_slice();
    }
    (draft.body.blocks.len() - before) as u64
}

/// The block that `index` would jump to, if a copy before `following` would need no jump of its own.
fn spared_jump(draft: &Draft, index: u32, following: Option<u32>) -> Option<u32> {
    let block = draft.block(index);
    let to = match block.exit {
        Exit::Fall if draft.exits(index)[1] > 0 => block.next.block()?,
        Exit::Jump if draft.exits(index)[0] > 0 => block.taken.block()?,
        _ => return None,
    };
    let target = draft.block(to);
    let needs_no_jump = match target.exit {
        Exit::Return | Exit::Indirect => true,
        Exit::Branch(condition) => {
            condition.inverse().is_some() && target.successors().any(|it| Some(it) == following)
        }
        _ => false,
    };
    (needs_no_jump
        && Some(to) != following
        && target.part == block.part
        && target.size <= SIZE_LIMIT)
        .then_some(to)
}

/// Gives `from` a copy of `target` to itself.
fn copy(draft: &mut Draft, from: u32, target: u32) -> u32 {
    let (total, exits) = (draft.count(target), draft.exits(target));
    let count = draft.count(from).min(total);
    let own = exits.map(|it| share(it, count, total));
    let copy = draft.add(draft.block(target), count, own);
    draft.set_counts(
        target,
        total - count,
        [exits[0] - own[0], exits[1] - own[1]],
    );
    let block = draft.block_mut(from);
    let way = if block.exit == Exit::Jump {
        &mut block.taken
    } else {
        &mut block.next
    };
    *way = Destination::inside(copy);
    copy
}
