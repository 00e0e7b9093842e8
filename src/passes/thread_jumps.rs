//! Steers edges past blocks that are only a jump.

use bumpalo::Bump;

use crate::ir::{Block, Body, Destination, Exit, Roles};
use crate::profile::Counts;

/// Jumps can form a loop, so only this many are followed.
const LONGEST_CHAIN: usize = 4;

/// Returns how many executed jumps that saves.
pub(crate) fn thread_jumps(arena: &Bump, body: &mut Body, counts: &mut Counts) -> u64 {
    let is_only_jump =
        |block: &Block| block.size == 0 && block.exit == Exit::Jump && !block.is_entry();
    let is_wanted = arena.alloc_slice_fill_copy(body.blocks.len(), false);
    let mut saved = 0u64;
    for index in 0..body.blocks.len() {
        let block = body.blocks[index];
        if !block.is_live() {
            continue;
        }
        let [taken, next] = [(0, block.taken), (1, block.next)].map(
            |(exit, mut destination): (usize, Destination)| {
                // What enters such a block is moved to the end of its chain, so it has none of its own.
                let count = if is_only_jump(&block) {
                    0
                } else {
                    counts.exits[index][exit]
                };
                for _ in 0..LONGEST_CHAIN {
                    let Some(passed) = destination
                        .block()
                        .map(|it| it as usize)
                        .filter(|&it| is_only_jump(&body.blocks[it]))
                    else {
                        break;
                    };
                    counts.blocks[passed] = counts.blocks[passed].saturating_sub(count);
                    counts.exits[passed][0] = counts.exits[passed][0].saturating_sub(count);
                    saved = saved.saturating_add(count);
                    destination = body.blocks[passed].taken;
                }
                destination
                    .block()
                    .into_iter()
                    .for_each(|it| is_wanted[it as usize] = true);
                destination
            },
        );
        (body.blocks[index].taken, body.blocks[index].next) = (taken, next);
    }
    for (block, _) in body
        .blocks
        .iter_mut()
        .zip(is_wanted)
        .filter(|(block, is_wanted)| is_only_jump(block) && !**is_wanted)
    {
        block.roles.remove(Roles::LIVE);
    }
    saved
}
