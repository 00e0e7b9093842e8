//! Gives sections and blocks their addresses.
//!
//! A section is as aligned as any of its blocks, so the padding inside it does not depend on
//! where it goes. Its blocks are arranged once, and then shifted together.

use crate::graph::block::Tail;
use crate::graph::{PRUNED, Sizes};
use crate::{LinkError, LinkGraph, Placement, SectionId, SectionRequest};

/// Arranges every section that still needs an address, and returns those sections.
pub(crate) fn measure(graph: &mut LinkGraph<'_>) -> Result<Vec<SectionId>, LinkError> {
    let mut pending = Vec::new();
    for id in graph.sections() {
        let record = &mut graph.sections[id.index()];
        if !record.placed && !record.section.is_link_only() {
            record.start = record.section.fixed_address.unwrap_or(0);
            record.sizes = Sizes::Open;
            arrange(graph, id)?;
            pending.push(id);
        }
    }
    Ok(pending)
}

/// Ends the time in which passes may resize blocks. Returns whether any section changed.
pub(crate) fn settle_sizes(
    graph: &mut LinkGraph<'_>,
    sections: &[SectionId],
) -> Result<bool, LinkError> {
    let mut changed = false;
    for &id in sections {
        let sizes = &mut graph.sections[id.index()].sizes;
        if std::mem::replace(sizes, Sizes::Final) == Sizes::Changed {
            arrange(graph, id)?;
            changed = true;
        }
    }
    Ok(changed)
}

/// Lays a section's blocks end to end from its start.
///
/// Whether a jump to the next block can go depends only on where the jump lies, so that is
/// settled here and needs no iteration.
pub(crate) fn arrange(graph: &mut LinkGraph<'_>, section: SectionId) -> Result<(), LinkError> {
    let record = &mut graph.sections[section.index()];
    // Wide enough that one check at the end covers every sum.
    let mut end = u128::from(record.start);
    for (position, id) in record.blocks.iter().enumerate() {
        let mut block = graph.blocks[id.index()];
        end += u128::from(block.alignment.padding_at(end as u64));
        let address = end as u64;
        graph.addresses[id.index()] = address;
        if matches!(block.tail, Tail::ShortToNext | Tail::Deleted) {
            let next = &graph.blocks[record.blocks[position + 1].index()];
            let jump = address.wrapping_add(block.body_size().into());
            block.tail = match next.alignment.padding_at(jump) {
                0 => Tail::Deleted,
                _ => Tail::ShortToNext,
            };
            graph.blocks[id.index()].tail = block.tail;
        }
        end += u128::from(block.size());
    }
    if end >= u128::from(PRUNED) {
        return Err(LinkError::AddressSpace(graph.section_name(section)));
    }
    record.size = end as u64 - record.start;
    Ok(())
}

/// Moves arranged sections to where `placement` wants them.
pub(crate) fn assign(
    graph: &mut LinkGraph<'_>,
    sections: &[SectionId],
    placement: &mut dyn Placement,
) -> Result<(), LinkError> {
    let requests: Vec<_> = sections
        .iter()
        .map(|&section| (section, &graph.sections[section.index()]))
        .filter(|(_, record)| record.section.fixed_address.is_none())
        .map(|(section, record)| SectionRequest {
            section,
            size: record.size,
            alignment: record.alignment,
            protection: record.section.protection(),
        })
        .collect();
    let addresses = placement.place(&requests)?;
    if addresses.len() != requests.len() {
        let (given, wanted) = (addresses.len(), requests.len());
        return Err(LinkError::Placement(format!(
            "{given} addresses for {wanted} sections"
        )));
    }
    for (request, address) in requests.iter().zip(addresses) {
        shift(graph, request, address)?;
    }
    for section in sections {
        graph.sections[section.index()].placed = true;
    }
    check_overlap(graph)
}

fn shift(graph: &mut LinkGraph<'_>, request: &SectionRequest, start: u64) -> Result<(), LinkError> {
    if !start.is_multiple_of(request.alignment) {
        let (name, alignment) = (graph.section(request.section).name(), request.alignment);
        return Err(LinkError::Placement(format!(
            "section {name} at {start:#x} is not aligned to {alignment}"
        )));
    }
    if start.saturating_add(request.size) >= PRUNED {
        return Err(LinkError::AddressSpace(graph.section_name(request.section)));
    }
    let record = &mut graph.sections[request.section.index()];
    if record.start != start {
        for block in &record.blocks {
            let address = &mut graph.addresses[block.index()];
            *address = *address - record.start + start;
        }
        record.start = start;
    }
    Ok(())
}

/// Fixed sections are exempt: a client may use them for bytes that are never loaded.
fn check_overlap(graph: &LinkGraph<'_>) -> Result<(), LinkError> {
    let mut chosen: Vec<_> = graph
        .sections
        .iter()
        .filter(|record| record.placed && record.size != 0)
        .filter(|record| record.section.fixed_address.is_none())
        .collect();
    chosen.sort_by_key(|record| record.start);
    let mut neighbours = chosen.array_windows();
    match neighbours.find(|[low, high]| low.start + low.size > high.start) {
        None => Ok(()),
        Some([low, high]) => Err(LinkError::Placement(format!(
            "sections {} and {} overlap",
            low.section.name(),
            high.section.name()
        ))),
    }
}
