//! Shrinks branches and padding, wherever in a block they lie.
//!
//! A client emits each branch in its longest form, and each stretch of padding at its greatest
//! length, with an edge that says so. This stage picks the final sizes and records them as
//! [cuts](crate::graph::shrinkage). Nothing grows past its emitted size, so a field of fixed width
//! that reached its target within a block still does.
//!
//! Shrinking one branch can lengthen another, because alignment padding takes up the slack. So
//! every branch within a section starts in its shortest form, and one that does not reach climbs to
//! a longer form for good. Each round is linear, but a chain of branches that push each other out
//! of reach could take a round apiece. After [`EXACT_ROUNDS`], each branch therefore takes a form
//! that reaches in any layout.
//!
//! The size of padding, and whether a jump to the next block can go, depend only on where they lie.
//! [`arrange_all`] settles those as it goes, so they need no rounds.

use rayon::prelude::*;

use super::place::arrange_all;
use crate::arch::BranchForm;
use crate::graph::shrinkage::{Cut, CutRule, Shrinkage};
use crate::{BlockId, Edge, EdgeKind, LinkError, LinkGraph, SectionId};

/// For this many rounds, branches are judged by their real distances, and then by the worst case.
const EXACT_ROUNDS: usize = 8;

/// Where a branch leads within its own section, and the forms that it may take.
#[derive(Clone, Copy)]
struct BranchRoute {
    target: BlockId,
    /// The offset in `target`, as it was emitted.
    anchor: u32,
    forms: &'static [BranchForm],
    /// Whether the branch may go altogether, if its target comes next.
    may_vanish: bool,
}

/// A branch that is shorter than it was emitted, so far.
#[derive(Clone, Copy)]
struct ShortBranch {
    /// An index into the graph's cuts.
    cut: u32,
    route: BranchRoute,
}

/// Relaxes `sections`, which are sorted by id and have provisional addresses. Each call starts
/// afresh from the emitted sizes. Returns whether any size may have changed.
pub(crate) fn relax(graph: &mut LinkGraph<'_>, sections: &[SectionId]) -> Result<bool, LinkError> {
    let Some(mut branches) = start_shortest(graph, sections) else {
        return Ok(false);
    };
    mark_jumps_to_next_block(graph, sections, &branches);
    arrange_all(graph, sections)?;
    for round in 0..=EXACT_ROUNDS {
        let changed = if round < EXACT_ROUNDS {
            lengthen(graph, &mut branches, |graph, block, offset| {
                let relaxed = graph.relaxed_offset(block, offset);
                graph.addresses[block.index()] + u64::from(relaxed)
            })
        } else {
            let worst = worst_offsets(graph, sections);
            lengthen(graph, &mut branches, |_, block, offset| {
                worst[block.index()] + u64::from(offset)
            })
        };
        if changed.is_empty() {
            break;
        }
        arrange_all(graph, &changed)?;
    }
    // A cut that removes nothing would only slow down every later search for an anchor.
    let mut cuts = std::mem::take(&mut graph.shrinkage).cuts;
    cuts.retain(|cut| cut.size < cut.emitted_size);
    cuts.shrink_to_fit();
    graph.shrinkage = Shrinkage::new(cuts);
    Ok(true)
}

/// Replaces the cuts of `sections` with one for each edge that may shrink, at its least size, and
/// returns the branches among them. `None` if the sections neither had nor get any cut.
fn start_shortest(graph: &mut LinkGraph<'_>, sections: &[SectionId]) -> Option<Vec<ShortBranch>> {
    let is_pending = |block| sections.binary_search(&graph.block_section(block)).is_ok();
    let candidates = graph.batches.par_iter().flat_map_iter(|batch| {
        batch.relaxable.iter().filter_map(|&(local, edge)| {
            let block = BlockId(batch.first_block + local.0);
            (is_pending(block) && !graph.is_pruned(block)).then_some(())?;
            shortest_cut(graph, block, batch.edge(batch.edges[edge as usize]))
        })
    });
    let mut all: Vec<(Cut, Option<BranchRoute>)> = candidates.collect();
    let earlier = &graph.shrinkage.cuts;
    if all.is_empty() && !earlier.iter().any(|cut| is_pending(cut.block)) {
        return None;
    }
    // Sections of an earlier layout keep their cuts.
    let settled = earlier.iter().filter(|cut| !is_pending(cut.block));
    all.extend(settled.map(|&cut| (cut, None)));
    all.par_sort_by_key(|(cut, _)| (cut.block, cut.start));
    // Cuts must not overlap, so of two edges on the same bytes only the first is relaxed.
    all.dedup_by(|(later, _), (cut, _)| later.block == cut.block && later.start < cut.end());
    let routes = (0..).zip(&all);
    let branches = routes.filter_map(|(cut, &(_, route))| Some(ShortBranch { cut, route: route? }));
    let branches = branches.collect();
    graph.shrinkage = Shrinkage::new(all.iter().map(|&(cut, _)| cut).collect());
    Some(branches)
}

/// The cut for a relaxable edge at its least size, with its route if it is a branch. `None` if the
/// edge must keep its emitted size, or is malformed, which the fixup will report.
fn shortest_cut(
    graph: &LinkGraph<'_>,
    block: BlockId,
    edge: Edge,
) -> Option<(Cut, Option<BranchRoute>)> {
    let cut = |start, emitted_size, size, rule| Cut {
        block,
        start,
        removed: 0,
        emitted_size,
        size,
        rule,
    };
    if edge.kind == EdgeKind::Align {
        let padding = graph.padding_of(block, edge)?;
        let rule = CutRule::Align(padding.exponent);
        return Some((cut(edge.offset, padding.length, 0, rule), None));
    }
    let (target, anchor) = graph.branch_target(edge)?;
    // The client may move sections apart when they are placed again, so only a distance within one
    // section can be relied on.
    if graph.block_section(target) != graph.block_section(block) || graph.is_pruned(target) {
        return None;
    }
    let branch = graph.find_branch(block, edge).ok()?;
    let (start, length) = (branch.extent.start, branch.extent.len() as u8);
    let route = BranchRoute {
        target,
        anchor,
        forms: branch.forms,
        // A block that is only this jump keeps it, or two blocks would share an address.
        may_vanish: edge.kind == EdgeKind::TailJump && anchor == 0 && start != 0,
    };
    let shortest = branch.forms.first()?.size;
    Some((cut(start, length, shortest, CutRule::Branch), Some(route)))
}

/// Finds the tail jumps whose target is the next block of their section, which `arrange_all` may
/// delete.
fn mark_jumps_to_next_block(
    graph: &mut LinkGraph<'_>,
    sections: &[SectionId],
    branches: &[ShortBranch],
) {
    // The id of the following block plus one, so that untouched pages of zeros mean "none".
    let mut following = vec![0_u32; graph.blocks.len()];
    for &section in sections {
        for [block, next] in graph.section_blocks(section).array_windows() {
            following[block.index()] = next.0 + 1;
        }
    }
    for ShortBranch { cut, route } in branches {
        let cut = &mut graph.shrinkage.cuts[*cut as usize];
        if route.may_vanish && following[cut.block.index()] == route.target.0 + 1 {
            cut.rule = CutRule::ToNextBlock(cut.size);
        }
    }
}

/// Gives a longer form to each branch that does not reach when anchors lie where `position` says.
/// Drops from `branches` those that are back at their emitted size, and returns the sections that
/// changed.
fn lengthen(
    graph: &mut LinkGraph<'_>,
    branches: &mut Vec<ShortBranch>,
    position: impl Fn(&LinkGraph<'_>, BlockId, u32) -> u64 + Sync,
) -> Vec<SectionId> {
    let longer_size = |&ShortBranch { cut: index, route }: &ShortBranch| {
        let cut = &graph.shrinkage.cuts[index as usize];
        let from = position(graph, cut.block, cut.start);
        let distance = position(graph, route.target, route.anchor).wrapping_sub(from) as i64;
        let mut forms = route.forms.iter().filter(|form| form.size >= cut.size);
        let present = forms.next()?;
        (!present.reach.contains(&distance)).then(|| {
            let reaching = forms.find(|form| form.reach.contains(&distance));
            (index, reaching.map_or(cut.emitted_size, |form| form.size))
        })
    };
    let longer: Vec<(u32, u8)> = branches.par_iter().filter_map(longer_size).collect();
    let mut has_changed = vec![false; graph.sections.len()];
    for (index, size) in longer {
        let cut = &mut graph.shrinkage.cuts[index as usize];
        (cut.size, cut.rule) = (size, CutRule::Branch);
        has_changed[graph.blocks[cut.block.index()].section.index()] = true;
    }
    let cuts = &graph.shrinkage.cuts;
    branches.retain(|it| cuts[it.cut as usize].size < cuts[it.cut as usize].emitted_size);
    graph
        .sections()
        .filter(|id| has_changed[id.index()])
        .collect()
}

/// Each block's offset in its section if nothing shrank and all padding were at its greatest.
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
