//! `-hugify`: a start-up routine moves the hot code onto huge pages, which saves misses in the
//! instruction TLB.
//!
//! The routine works on whole huge pages. So the hot code starts on such a boundary, and the
//! executable segment must reach to the end of its last one. Cold code fills that room as far as it
//! can, and traps fill the rest.

use anyhow::Result;
use relace_linker::{Batch, BlockId, LinkGraph};

use super::StartUpHook;
use crate::binary::Input;
use crate::isa::Isa;
use crate::rewrite::emit::EmittedCode;
use crate::rewrite::plan::Plan;

/// Adds the routine. The hot code must have its final order, and start a huge page.
/// `None` if there is no hot code.
pub(super) fn add(
    input: &Input,
    plan: &Plan,
    code: &EmittedCode,
    graph: &mut LinkGraph,
) -> Result<Option<(StartUpHook, BlockId)>> {
    let isa = input.isa;
    let Some((first, size)) = pad(isa, code, graph) else {
        return Ok(None);
    };
    let hook = StartUpHook::find(input)?;
    let mut batch = Batch::default();
    let routine = batch.start_block(code.sections.injected, 16);
    let continues_at = hook
        .original
        .map(|address| code.targets(plan).code(address));
    isa.routines
        .use_huge_pages(first.into(), size, continues_at, &mut batch)?;
    Ok(Some((hook, graph.append(batch).block(routine))))
}

/// Makes the segment reach to the end of the hot code's last huge page. Returns the first block of
/// the hot code, if there is any, and the size of its huge pages.
pub(super) fn pad(isa: &Isa, code: &EmittedCode, graph: &mut LinkGraph) -> Option<(BlockId, u64)> {
    let sections = code.sections;
    let hot = || {
        sections
            .hot_and_warm()
            .into_iter()
            .flat_map(|it| graph.section_blocks(it))
    };
    let first = *hot().next()?;
    // Relaxation is still to come, so only bounds are known. The pages must cover the most that the
    // hot code can take, and the filler must make up for the least that all code can take.
    let size_of = |block| u64::from(graph.block_size(block));
    let most_hot = hot().fold(0, |end, &it| {
        end + graph.block_padding(it, end) + size_of(it)
    });
    let all = hot().chain(graph.section_blocks(sections.cold));
    let least_in_all: u64 = (all.map(|&it| u64::from(graph.least_block_size(it)))).sum();
    let size = most_hot.next_multiple_of(isa.huge_page_size);

    let mut batch = Batch::default();
    batch.start_block(sections.injected, 1);
    batch.extend(
        &isa.trap
            .repeat((size.saturating_sub(least_in_all) as usize).div_ceil(isa.trap.len())),
    );
    graph.append(batch);
    Some((first, size))
}
