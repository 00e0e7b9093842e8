//! Dead stripping: drops the blocks that no chain of edges reaches from a root.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rayon::prelude::*;

use crate::graph::PRUNED;
use crate::{BlockId, LinkError, LinkGraph, Target};

/// With fewer blocks than this waiting to be visited, the search goes on in one thread. A long
/// chain of calls keeps the frontier tiny, and would otherwise pay for a parallel step at every
/// link.
const PARALLEL_FRONTIER: usize = 1024;

/// Takes dead blocks out of their sections, and marks them as pruned in the address table.
pub(crate) fn dead_strip(graph: &mut LinkGraph<'_>, roots: &[Target]) -> Result<(), LinkError> {
    let roots = root_blocks(graph, roots)?;
    let live = mark(graph, roots.clone());
    graph.roots = Some(roots);
    for record in &mut graph.sections {
        record.blocks.retain(|block| {
            let is_live = live[block.index()].load(Relaxed);
            if !is_live {
                graph.addresses[block.index()] = PRUNED;
            }
            is_live
        });
    }
    Ok(())
}

/// The blocks of `roots`, and all blocks of the sections that are fixed or already placed.
pub(crate) fn root_blocks(
    graph: &LinkGraph<'_>,
    roots: &[Target],
) -> Result<Vec<BlockId>, LinkError> {
    let mut blocks = Vec::new();
    for &root in roots {
        match graph.locate(root) {
            Some((block, _)) => blocks.push(block),
            None if graph.target_address(root).is_ok() => {}
            None => return Err(LinkError::Malformed("a root is not defined")),
        }
    }
    for record in &graph.sections {
        // Dropping one of these blocks would move the others.
        if record.placed || record.section.fixed_address.is_some() {
            blocks.extend(&record.blocks);
        }
    }
    Ok(blocks)
}

/// For each block, whether one of `frontier` reaches it.
pub(crate) fn mark(graph: &LinkGraph<'_>, mut frontier: Vec<BlockId>) -> Vec<AtomicBool> {
    let live: Vec<_> = graph.blocks.iter().map(|_| false.into()).collect();
    let is_new = |block: &BlockId| {
        let flag: &AtomicBool = &live[block.index()];
        !flag.load(Relaxed) && !flag.swap(true, Relaxed)
    };
    let newly_reached = |block| {
        let edges = graph.edges(block);
        let targets = edges.filter_map(|edge| graph.locate(edge.target));
        targets.map(|(block, _)| block).filter(is_new)
    };

    frontier.retain(is_new);

    loop {
        if frontier.len() >= PARALLEL_FRONTIER {
            let blocks = frontier.into_par_iter();
            frontier = blocks.flat_map_iter(newly_reached).collect();
        } else if let Some(block) = frontier.pop() {
            frontier.extend(newly_reached(block));
        } else {
            return live;
        }
    }
}
