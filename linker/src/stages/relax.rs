//! Shrinks the jumps that end blocks.
//!
//! Shrinking one jump can lengthen another, because alignment padding takes up the slack. So
//! every jump within a section starts short, and one that does not reach becomes long for good.
//! Each round is linear, but a chain of jumps that push each other out of reach could take a
//! round apiece. After `EXACT_ROUNDS`, only jumps that reach in any layout stay short.

use rayon::prelude::*;

use super::fixup::is_tail_jump;
use super::place::arrange;
use crate::graph::block::{SHORT_JUMP, Tail};
use crate::{BlockId, Edge, LinkError, LinkGraph, SectionId};

const EXACT_ROUNDS: usize = 8;

/// A well-formed tail jump whose target lies in its own section.
#[derive(Clone, Copy)]
struct Jump {
    block: BlockId,
    target: BlockId,
    offset: u32,
}

/// Relaxes the given sections, which are placed. Returns whether any size may have changed.
pub(crate) fn shrink_tail_jumps(
    graph: &mut LinkGraph<'_>,
    sections: &[SectionId],
) -> Result<bool, LinkError> {
    let mut jumps = find_jumps(graph, sections);
    if jumps.is_empty() {
        return Ok(false);
    }
    let sections = sections_of(graph, &jumps);
    shorten_all(graph, &sections, &jumps);
    arrange_all(graph, &sections)?;

    for _ in 0..EXACT_ROUNDS {
        let changed = lengthen_unless(graph, &mut jumps, reaches);
        if changed.is_empty() {
            return Ok(true);
        }
        arrange_all(graph, &changed)?;
    }
    let worst = worst_offsets(graph, &sections);
    let changed = lengthen_unless(graph, &mut jumps, |graph, jump| {
        let body = u64::from(graph.blocks[jump.block.index()].body_size());
        let end = worst[jump.block.index()] + body + u64::from(SHORT_JUMP);
        let target = worst[jump.target.index()] + u64::from(jump.offset);
        i8::try_from(target.wrapping_sub(end) as i64).is_ok()
    });
    arrange_all(graph, &changed)?;
    Ok(true)
}

fn find_jumps(graph: &LinkGraph<'_>, sections: &[SectionId]) -> Vec<Jump> {
    let batches = graph.batches.par_iter();
    let jumps = batches.flat_map(|batch| {
        batch.tail_jumps.par_iter().filter_map(|&(local, edge)| {
            let block = BlockId(batch.first_block + local.0);
            let section = graph.blocks[block.index()].section;
            sections.binary_search(&section).ok()?;
            relaxable(graph, block, batch.edge(batch.edges[edge as usize]))
        })
    });
    jumps.collect()
}

/// A jump that is turned down stays long, and the fixup reports anything wrong with it.
fn relaxable(graph: &LinkGraph<'_>, block: BlockId, edge: Edge) -> Option<Jump> {
    let (target, offset) = graph.locate(edge.target)?;
    let offset = u32::try_from(edge.addend.checked_add(offset.into())?).ok()?;
    let (from, to) = (&graph.blocks[block.index()], &graph.blocks[target.index()]);
    let suitable = from.section == to.section
        // Outside the target's body, an offset would escape the bound of `worst_offsets`.
        && offset <= to.body_size()
        && !graph.is_pruned(block)
        && !graph.is_pruned(target)
        && is_tail_jump(graph, from, edge.offset);
    suitable.then_some(Jump {
        block,
        target,
        offset,
    })
}

fn shorten_all(graph: &mut LinkGraph<'_>, sections: &[SectionId], jumps: &[Jump]) {
    // The id of the following block plus one, so that untouched pages of zeros mean "none".
    let mut following = vec![0_u32; graph.blocks.len()];
    for &section in sections {
        for [block, next] in graph.section_blocks(section).array_windows() {
            following[block.index()] = next.0 + 1;
        }
    }
    for jump in jumps {
        let block = &mut graph.blocks[jump.block.index()];
        let to_next = jump.offset == 0 && following[jump.block.index()] == jump.target.0 + 1;
        block.tail = if to_next && block.body_size() != 0 {
            Tail::ShortToNext
        } else {
            Tail::Short
        };
    }
}

fn reaches(graph: &LinkGraph<'_>, jump: &Jump) -> bool {
    let end = graph.addresses[jump.block.index()] + u64::from(graph.block_size(jump.block));
    let target = graph.addresses[jump.target.index()] + u64::from(jump.offset);
    i8::try_from(target.wrapping_sub(end) as i64).is_ok()
}

/// Makes the jumps that fail the test long, and forgets them. Returns their sections.
fn lengthen_unless(
    graph: &mut LinkGraph<'_>,
    jumps: &mut Vec<Jump>,
    stays_short: impl Fn(&LinkGraph<'_>, &Jump) -> bool + Sync,
) -> Vec<SectionId> {
    let failing = jumps.par_iter().filter(|jump| !stays_short(graph, jump));
    let long: Vec<Jump> = failing.copied().collect();
    for jump in &long {
        graph.blocks[jump.block.index()].tail = Tail::Long;
    }
    if !long.is_empty() {
        jumps.retain(|jump| graph.blocks[jump.block.index()].tail != Tail::Long);
    }
    sections_of(graph, &long)
}

/// Each block's offset in its section if every jump were long and all padding at its greatest.
/// No real layout puts two blocks further apart.
fn worst_offsets(graph: &LinkGraph<'_>, sections: &[SectionId]) -> Vec<u64> {
    let mut offsets = vec![0; graph.blocks.len()];
    for &section in sections {
        let mut end = 0;
        for id in graph.section_blocks(section) {
            let block = &graph.blocks[id.index()];
            offsets[id.index()] = end + block.alignment.worst_padding();
            end = offsets[id.index()] + u64::from(block.emitted_size);
        }
    }
    offsets
}

fn sections_of(graph: &LinkGraph<'_>, jumps: &[Jump]) -> Vec<SectionId> {
    let mut has_jump = vec![false; graph.sections.len()];
    for jump in jumps {
        has_jump[graph.blocks[jump.block.index()].section.index()] = true;
    }
    let sections = graph.sections();
    sections.filter(|id| has_jump[id.index()]).collect()
}

fn arrange_all(graph: &mut LinkGraph<'_>, sections: &[SectionId]) -> Result<(), LinkError> {
    sections.iter().try_for_each(|&id| arrange(graph, id))
}
