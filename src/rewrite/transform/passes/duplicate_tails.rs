//! Tail duplication: replaces a jump to a short block by a copy of the block.
//!
//! ```text
//! A: ...; jmp T                        A: ...; pop %rbx; ret
//! B: ...                    becomes    B: ...
//! T: pop %rbx; ret                     T: pop %rbx; ret
//! ```
//!
//! This is done only for jumps that ran, and only where the copy needs no jump of its own. A jump
//! back to a loop's test is the same change, but belongs to [`super::invert_loops`], so that it can
//! be chosen apart.

use bumpalo::collections::Vec as ArenaVec;

use crate::ir::{Block, BlockIndex, Destination, Exit, ExitCounts};
use crate::rewrite::transform::draft::scale_count;
use crate::rewrite::transform::{Draft, FragmentLayout};

/// The longest block that is copied.
const SIZE_LIMIT: u32 = 32;

/// Returns how many copies were made.
pub(crate) fn duplicate_tails<'a>(
    draft: &mut Draft<'a>,
    fragments: &mut [FragmentLayout<'a>],
) -> u64 {
    copy_targets(draft, fragments, |target, is_earlier| {
        !is_earlier || !matches!(target.exit, Exit::Branch(_))
    })
}

/// Copies the target of each jump that a copy would save, and returns how many there were.
/// `is_wanted` chooses among the targets, and is told whether one comes earlier in the same
/// fragment.
pub(super) fn copy_targets<'a>(
    draft: &mut Draft<'a>,
    fragments: &mut [FragmentLayout<'a>],
    is_wanted: impl Fn(&Block, bool) -> bool,
) -> u64 {
    let before = draft.body.blocks.len();
    // A copy would lack the code that was inserted into its original, so such blocks are not
    // copied.
    let has_insertion = draft.arena.alloc_slice_fill_copy(before, false);
    draft
        .body
        .insertions
        .iter()
        .for_each(|it| has_insertion[it.block] = true);
    // For each block that has been passed, the number of its fragment.
    let seen_in = draft.arena.alloc_slice_fill_copy(before, usize::MAX);
    for (number, fragment) in fragments.iter_mut().enumerate() {
        let mut blocks = ArenaVec::with_capacity_in(fragment.blocks.len(), draft.arena);
        for (position, &index) in fragment.blocks.iter().enumerate() {
            blocks.push(index);
            seen_in[index] = number;
            if let Some(target) =
                target_worth_copying(draft, index, fragment.blocks.get(position + 1).copied())
                && !has_insertion[target]
                && is_wanted(&draft.block(target), seen_in[target] == number)
            {
                blocks.push(copy_block(draft, index, target));
            }
        }
        fragment.blocks = blocks.into_bump_slice();
    }
    (draft.body.blocks.len() - before) as u64
}

/// The block that block `index` would jump to, if a copy of it between `index` and `following`
/// would need no jump of its own.
fn target_worth_copying(
    draft: &Draft,
    index: BlockIndex,
    following: Option<BlockIndex>,
) -> Option<BlockIndex> {
    let block = draft.block(index);
    let to = match block.exit {
        Exit::Fall if draft.exits(index).next > 0 => block.next.block()?,
        Exit::Jump if draft.exits(index).taken > 0 => block.taken.block()?,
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

/// Makes `from` lead to a new copy of `target`, which takes its share of the counts. Returns the
/// copy.
fn copy_block(draft: &mut Draft, from: BlockIndex, target: BlockIndex) -> BlockIndex {
    let (total, exits) = (draft.count(target), draft.exits(target));
    let count = draft.count(from).min(total);
    let own = exits.map(|it| scale_count(it, count, total));
    let copy = draft.add_block(draft.block(target), count, own);
    let (taken, next) = (exits.taken - own.taken, exits.next - own.next);
    draft.set_counts(target, total - count, ExitCounts { taken, next });
    let block = draft.block_mut(from);
    let way = if block.exit == Exit::Jump {
        &mut block.taken
    } else {
        &mut block.next
    };
    *way = Destination::inside(copy);
    copy
}
