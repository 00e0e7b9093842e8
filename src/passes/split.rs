//! Cuts a function into fragments.

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;

use super::Piece;
use crate::ir::{Body, Roles};
use crate::profile::Counts;
use crate::{Options, SplitStrategy};

/// Below this many bytes, the longer branches to a cold fragment cost more than it frees.
const SMALLEST_WORTHWHILE_SPLIT: u32 = 16;

/// `order` holds the blocks of one part, its entry first.
pub(super) fn split<'a>(
    arena: &'a Bump,
    body: &Body,
    order: &'a [u32],
    counts: Option<&Counts>,
    options: &Options,
    pieces: &mut ArenaVec<Piece<'a>>,
) {
    let block = |index: &u32| &body.blocks[*index as usize];
    let ran = |index: &u32| counts.is_some_and(|counts| counts.blocks[*index as usize] > 0);
    let whole = Piece {
        part: block(&order[0]).part,
        ordinal: 0,
        is_cold: counts.is_some() && !order.iter().any(ran),
        blocks: order,
    };
    let must_stay = |index: &u32| {
        *index == order[0]
            || (block(index).roles.contains(Roles::LANDING_PAD) && !options.split_landing_pads)
    };
    let divide = |stays: &dyn Fn(&u32) -> bool| {
        [true, false].map(|wanted| {
            ArenaVec::from_iter_in(
                order.iter().copied().filter(|it| stays(it) == wanted),
                arena,
            )
            .into_bump_slice()
        })
    };
    match options.split {
        Some(SplitStrategy::EveryBlock) => {
            let [first, rest] = divide(&must_stay);
            pieces.push(Piece {
                blocks: first,
                ..whole
            });
            pieces.extend((1..).zip(rest.chunks(1)).map(|(ordinal, blocks)| Piece {
                ordinal,
                is_cold: true,
                blocks,
                ..whole
            }));
        }
        Some(SplitStrategy::HotCold) if counts.is_some_and(|counts| counts.shows_flow(order)) => {
            let [hot, cold] = divide(&|index| ran(index) || must_stay(index));
            let cold_size: u32 = cold.iter().map(|index| block(index).size).sum();
            if cold.is_empty() || (cold_size < SMALLEST_WORTHWHILE_SPLIT && !options.split_all_cold)
            {
                pieces.push(whole);
            } else {
                pieces.extend([
                    Piece {
                        blocks: hot,
                        ..whole
                    },
                    Piece {
                        ordinal: 1,
                        is_cold: true,
                        blocks: cold,
                        ..whole
                    },
                ]);
            }
        }
        _ => pieces.push(whole),
    }
}
