//! Orders the basic blocks of a function. The algorithms are in `ordering/`; this file turns a
//! draft into the plain graph that they take.

use bumpalo::collections::Vec as ArenaVec;

use crate::ir::{BlockIndex, Exit};
use crate::rewrite::config::BlockOrder;
use crate::rewrite::transform::Draft;
use crate::rewrite::transform::ordering::greedy::{self, ChainOrder};
use crate::rewrite::transform::ordering::{LayoutEdge, LayoutNode, ext_tsp};

/// The live blocks of each function of the unit, in their new order with the entry first. `sizes`
/// are by block.
pub(crate) fn order_blocks<'a>(
    draft: &Draft<'a>,
    sizes: &[u32],
    order: BlockOrder,
) -> impl Iterator<Item = &'a mut [BlockIndex]> + use<'a> {
    let blocks = draft.arena.alloc_slice_copy(draft.live_blocks());
    let lifted = draft.body.parts.last().map_or(0, |it| it.blocks.end.0);
    if draft.body.blocks.len() > lifted as usize {
        // Blocks that passes added take the place of the code that they stand for. At one address,
        // those that are only inserted code come before the one that was split off there.
        blocks.sort_by_key(|&it| {
            (
                draft.block(it).part,
                draft.block(it).address,
                it.0 >= lifted && draft.block(it).size > 0,
            )
        });
    }
    let mut orders = ArenaVec::with_capacity_in(draft.body.parts.len(), draft.arena);
    for blocks in blocks.chunk_by_mut(|&a, &b| draft.block(a).part == draft.block(b).part) {
        // With two blocks there is only one order, as the entry stays first.
        let has_flow = blocks.len() > 2
            && draft
                .counts
                .as_ref()
                .is_some_and(|it| it.shows_flow(blocks));
        match order {
            BlockOrder::Input => {}
            BlockOrder::Reverse => blocks[1..].reverse(),
            _ if has_flow => order_by_counts(draft, sizes, blocks, order),
            _ => {}
        }
        orders.push(blocks);
    }
    orders.into_iter()
}

fn order_by_counts(draft: &Draft, sizes: &[u32], blocks: &mut [BlockIndex], order: BlockOrder) {
    let (nodes, edges) = flow_graph(draft, sizes, blocks);
    let chained = |chains| greedy::order(nodes, &edges, chains);
    let positions = match order {
        BlockOrder::Greedy => chained(ChainOrder::Density),
        BlockOrder::BranchPredictor => chained(ChainOrder::ForwardBranches),
        BlockOrder::ShuffledChains => chained(ChainOrder::Shuffled(draft.block(blocks[0]).address)),
        _ => ext_tsp::order(nodes, &edges),
    };
    let before = draft.arena.alloc_slice_copy(blocks);
    blocks
        .iter_mut()
        .zip(positions)
        .for_each(|(block, position)| *block = before[position as usize]);
}

/// The weighted graph of `blocks`, whose nodes are positions in that list. Edges to other functions
/// of the unit are left out.
fn flow_graph<'a>(
    draft: &Draft<'a>,
    sizes: &[u32],
    blocks: &[BlockIndex],
) -> (&'a [LayoutNode], ArenaVec<'a, LayoutEdge>) {
    let first = blocks[0].0;
    let span = blocks.iter().max().map_or(0, |last| last.0 - first + 1);
    let nodes_by_block = draft.arena.alloc_slice_fill_copy(span as usize, None);
    for (node, &block) in (0u32..).zip(blocks) {
        nodes_by_block[(block.0 - first) as usize] = Some(node);
    }
    let node_of = |block: BlockIndex| *nodes_by_block.get(block.0.wrapping_sub(first) as usize)?;
    let nodes = draft
        .arena
        .alloc_slice_fill_iter(blocks.iter().map(|&index| {
            let branch_size = 2 * u32::from(matches!(draft.block(index).exit, Exit::Branch(_)));
            LayoutNode {
                size: (sizes[index] + branch_size).max(1),
                count: draft.count(index),
            }
        }));
    let mut edges = ArenaVec::with_capacity_in(2 * blocks.len(), draft.arena);
    for (from, &index) in (0..).zip(blocks) {
        let direct = draft.exits(index).edges(&draft.block(index));
        for (destination, count) in direct.into_iter().rev() {
            edges.extend(destination.block().and_then(node_of).map(|to| LayoutEdge {
                from,
                to,
                count,
            }));
        }
    }
    let indirect = draft.counts.iter().flat_map(|it| &it.indirect);
    edges.extend(indirect.filter_map(|&(from, to, count)| {
        Some(LayoutEdge {
            from: node_of(from)?,
            to: node_of(to)?,
            count,
        })
    }));
    (nodes, edges)
}
