//! Orders the blocks of a function.

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;

use crate::BlockOrder;
use crate::ir::{Body, Exit};
use crate::layout::{Edge, Node, ext_tsp};
use crate::profile::Counts;

/// The live blocks of a part, with its entry first.
pub(super) fn order_blocks<'a>(
    arena: &'a Bump,
    body: &Body,
    part: u32,
    counts: Option<&Counts>,
    order: BlockOrder,
) -> &'a mut [u32] {
    let range = body.parts[part as usize].blocks.clone();
    let mut blocks = ArenaVec::with_capacity_in(range.len(), arena);
    blocks.extend(range.filter(|&block| body.blocks[block as usize].is_live()));
    let blocks = blocks.into_bump_slice_mut();
    match (order, counts) {
        (BlockOrder::Reverse, _) => blocks[1..].reverse(),
        (BlockOrder::ExtTsp, Some(counts)) if blocks.len() > 2 && counts.shows_flow(blocks) => {
            return by_ext_tsp(arena, body, blocks, counts);
        }
        _ => {}
    }
    blocks
}

fn by_ext_tsp<'a>(arena: &'a Bump, body: &Body, blocks: &[u32], counts: &Counts) -> &'a mut [u32] {
    let range = &body.part_of(&body.blocks[blocks[0] as usize]).blocks;
    let nodes_by_block = arena.alloc_slice_fill_copy(range.len(), None);
    for (node, &block) in (0u32..).zip(blocks) {
        nodes_by_block[(block - range.start) as usize] = Some(node);
    }
    let node_of = |block: u32| *nodes_by_block.get(block.wrapping_sub(range.start) as usize)?;
    let nodes = arena.alloc_slice_fill_iter(blocks.iter().map(|&index| {
        let block = &body.blocks[index as usize];
        let branch_size = if matches!(block.exit, Exit::Branch(_)) {
            2
        } else {
            0
        };
        Node {
            size: (block.size + branch_size).max(1),
            count: counts.blocks[index as usize],
        }
    }));
    let mut edges = ArenaVec::with_capacity_in(2 * blocks.len(), arena);
    for (from, &index) in (0..).zip(blocks) {
        let (block, [taken, next]) = (&body.blocks[index as usize], counts.exits[index as usize]);
        for (destination, count) in [(block.next, next), (block.taken, taken)] {
            edges.extend(
                destination
                    .block()
                    .and_then(node_of)
                    .map(|to| Edge { from, to, count }),
            );
        }
    }
    let indirect = counts.indirect.iter();
    edges.extend(indirect.filter_map(|&(from, to, count)| {
        Some(Edge {
            from: node_of(from)?,
            to: node_of(to)?,
            count,
        })
    }));
    arena.alloc_slice_fill_iter(
        ext_tsp::order(nodes, &edges)
            .into_iter()
            .map(|node| blocks[node as usize]),
    )
}
