//! Gives sections and blocks their addresses.
//!
//! This takes two steps. *Arranging* a section lays its blocks end to end, which gives its size.
//! The client's [`Placement`] then chooses its address, and all its blocks are shifted together.
//! That is sound because a section is as aligned as any of its blocks, so the padding inside it
//! does not depend on where it goes.

use crate::graph::shrinkage::CutRule;
use crate::graph::{PRUNED, SizeState};
use crate::{LinkError, LinkGraph, Placement, SectionId, SectionRequest};

/// Arranges every section that still needs an address, and returns those sections, sorted.
pub(crate) fn arrange_unplaced(graph: &mut LinkGraph<'_>) -> Result<Vec<SectionId>, LinkError> {
    let mut pending = Vec::new();
    for id in graph.sections() {
        let record = &mut graph.sections[id.index()];
        if !record.placed && !record.section.is_link_only() {
            record.start = record.section.fixed_address.unwrap_or(0);
            record.size_state = SizeState::Open;
            arrange(graph, id)?;
            pending.push(id);
        }
    }
    Ok(pending)
}

/// Forbids hooks to resize blocks from now on, and arranges again the sections in which one did.
/// Returns whether there were any.
pub(crate) fn freeze_sizes(
    graph: &mut LinkGraph<'_>,
    sections: &[SectionId],
) -> Result<bool, LinkError> {
    let mut changed = false;
    for &id in sections {
        let state = &mut graph.sections[id.index()].size_state;
        if std::mem::replace(state, SizeState::Final) == SizeState::Changed {
            arrange(graph, id)?;
            changed = true;
        }
    }
    Ok(changed)
}

/// Lays the blocks of each section end to end from its start.
pub(crate) fn arrange_all(
    graph: &mut LinkGraph<'_>,
    sections: &[SectionId],
) -> Result<(), LinkError> {
    sections.iter().try_for_each(|&id| arrange(graph, id))
}

/// Lays a section's blocks end to end. This also brings their [cuts](crate::graph::shrinkage) up to
/// date: the running totals, and the sizes that depend only on where a cut lies.
fn arrange(graph: &mut LinkGraph<'_>, section: SectionId) -> Result<(), LinkError> {
    let record = &mut graph.sections[section.index()];
    // With 128 bits no sum can overflow, so one check at the end is enough.
    let mut end = u128::from(record.start);
    for (position, &id) in record.blocks.iter().enumerate() {
        let block = &graph.blocks[id.index()];
        end += u128::from(block.alignment.padding_at(end as u64));
        let address = end as u64;
        graph.addresses[id.index()] = address;
        let mut removed = 0;
        for cut in graph.shrinkage.of_mut(id) {
            let here = address.wrapping_add((cut.start - removed).into());
            cut.size = match cut.rule {
                CutRule::Branch => cut.size,
                CutRule::ToNextBlock(size) => {
                    let next = &graph.blocks[record.blocks[position + 1].index()];
                    if next.alignment.padding_at(here) == 0 {
                        0
                    } else {
                        size
                    }
                }
                CutRule::Align(exponent) => {
                    let padding = here.wrapping_neg() & ((1 << exponent) - 1);
                    u8::try_from(padding)
                        .ok()
                        .filter(|&it| it <= cut.emitted_size)
                        .unwrap_or(0)
                }
            };
            removed += u32::from(cut.emitted_size - cut.size);
            cut.removed = removed;
        }
        end += u128::from(block.emitted_size - removed);
    }
    if end >= u128::from(PRUNED) {
        return Err(LinkError::AddressSpace(graph.section_name(section)));
    }
    record.size = end as u64 - record.start;
    Ok(())
}

/// Moves arranged sections to where `placement` wants them.
pub(crate) fn assign_addresses(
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

/// Moves a section and all its blocks so that it begins at `start`.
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

/// Fails if two placed sections overlap. Fixed sections are exempt, as a client may use them for
/// bytes that are never loaded.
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
