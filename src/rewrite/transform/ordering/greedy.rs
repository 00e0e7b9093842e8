//! Orders basic blocks as in the bottom-up algorithm of Pettis and Hansen, "Profile Guided Code
//! Positioning" (1990).
//!
//! The edges are visited from the heaviest down. An edge becomes a fall-through if its source is
//! still the last block of one chain and its target the first block of another. The chains that
//! result are then ordered in one of three ways.

use std::cmp::Reverse;

use super::{LayoutEdge, LayoutNode, NONE, scramble, sort_by_density};

/// How the chains after the entry's are ordered.
#[derive(Clone, Copy)]
pub(crate) enum ChainOrder {
    /// By falling count per byte.
    Density,
    /// Each chain comes after one that branches to it, because a processor with no history predicts
    /// that a forward branch is not taken.
    ForwardBranches,
    /// At random, from this seed.
    Shuffled(u64),
}

/// Returns the indices of the blocks in their new order. Node 0 is the entry, and stays first.
pub(crate) fn order(
    nodes: &[LayoutNode],
    edges: &[LayoutEdge],
    chain_order: ChainOrder,
) -> Vec<u32> {
    let mut edges = edges.to_vec();
    edges.sort_by_key(|edge| Reverse(edge.count));
    let mut chains = build_chains(nodes, &edges);
    match chain_order {
        ChainOrder::Density => sort_by_density(&mut chains[1..], nodes),
        ChainOrder::Shuffled(seed) => {
            chains[1..].sort_by_key(|it| scramble(seed ^ u64::from(it[0])))
        }
        ChainOrder::ForwardBranches => chains = after_their_sources(chains, nodes.len(), edges),
    }
    chains.concat()
}

/// Returns the chains in the order of their first nodes, so the entry's comes first. `edges` must
/// be sorted with the heaviest first.
fn build_chains(nodes: &[LayoutNode], edges: &[LayoutEdge]) -> Vec<Vec<u32>> {
    let mut next = vec![NONE; nodes.len()];
    let mut is_first = vec![true; nodes.len()];
    // For a node at either end of a chain, the node at the other end. This shows whether an edge
    // would close a cycle.
    let mut other_end: Vec<u32> = (0..nodes.len() as u32).collect();
    for &LayoutEdge { from, to, count } in edges {
        let (tail, head) = (from as usize, to as usize);
        let mixes_in_cold = count == 0 && (nodes[tail].count > 0 || nodes[head].count > 0);
        if next[tail] == NONE
            && is_first[head]
            && to != 0
            && other_end[tail] != to
            && !mixes_in_cold
        {
            (next[tail], is_first[head]) = (to, false);
            let (first, last) = (other_end[tail], other_end[head]);
            (other_end[first as usize], other_end[last as usize]) = (last, first);
        }
    }
    let follow = |first| {
        std::iter::successors(Some(first), |&it| {
            Some(next[it as usize]).filter(|&it| it != NONE)
        })
    };
    let firsts = (0..nodes.len() as u32).filter(|&it| is_first[it as usize]);
    firsts.map(|first| follow(first).collect()).collect()
}

/// Orders the chains breadth-first from the entry's, along the edges that ran. Chains that no such
/// edge reaches come last. `edges` must be sorted with the heaviest first.
fn after_their_sources(
    mut chains: Vec<Vec<u32>>,
    nodes: usize,
    mut edges: Vec<LayoutEdge>,
) -> Vec<Vec<u32>> {
    let mut chain_of = vec![0; nodes];
    for (index, chain) in chains.iter().enumerate() {
        chain.iter().for_each(|&it| chain_of[it as usize] = index);
    }
    edges.retain(|edge| edge.count > 0);
    edges.sort_by_key(|edge| chain_of[edge.from as usize]);
    let mut ordered = vec![std::mem::take(&mut chains[0])];
    let mut done = 0;
    while let Some(source) = ordered.get(done).map(|chain| chain_of[chain[0] as usize]) {
        let leaving = &edges[edges.partition_point(|it| chain_of[it.from as usize] < source)..];
        for edge in leaving
            .iter()
            .take_while(|it| chain_of[it.from as usize] == source)
        {
            let chain = std::mem::take(&mut chains[chain_of[edge.to as usize]]);
            ordered.extend((!chain.is_empty()).then_some(chain));
        }
        done += 1;
    }
    ordered.append(&mut chains);
    ordered
}
