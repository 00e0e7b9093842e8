//! Builds the blocks of input sections, CIEs and FDEs, in parallel.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf;
use object::read::elf::SectionHeader;
use rayon::prelude::*;

use super::eh_frame::CIE_POINTER;
use super::file::{TASK_SIZE, text};
use super::indirection::IndirectionUse;
use super::layout::ObjectLayout;
use super::outputs::OutputSections;
use super::relocate::Relocator;
use super::resolve::{Resolution, collect_in_order};
use crate::{Batch, Edge, EdgeKind, LinkError, LinkGraph};

/// Consecutive blocks of one object.
struct BlockTask {
    object: usize,
    /// The index of the `.eh_frame` section that they are records of, or `None` for whole input
    /// sections.
    table: Option<usize>,
    range: Range<usize>,
}

/// Adds the blocks and their edges. Returns the edges that still need a GOT entry or a stub.
pub(super) fn append<'data>(
    resolution: &Resolution<'data>,
    layouts: &[ObjectLayout<'data>],
    outputs: &OutputSections,
    graph: &mut LinkGraph<'data>,
) -> Result<Vec<IndirectionUse>, LinkError> {
    let mut tasks = Vec::new();
    for (object, layout) in layouts.iter().enumerate() {
        let tables = layout.frames.iter().enumerate();
        let tables = tables.map(|(index, (_, table))| (Some(index), table.records.len()));
        for (table, count) in [(None, layout.sections.len())].into_iter().chain(tables) {
            let ranges = (0..count)
                .step_by(TASK_SIZE)
                .map(|start| start..count.min(start + TASK_SIZE));
            tasks.extend(ranges.map(|range| BlockTask {
                object,
                table,
                range,
            }));
        }
    }
    let cpu = graph.arch.objects;
    let results = collect_in_order(tasks.into_par_iter().map(|task| {
        let mut relocator = Relocator::new(resolution, task.object, layouts, outputs, cpu);
        match task.table {
            None => add_sections(&mut relocator, task.range)?,
            Some(table) => add_eh_frame_records(&mut relocator, table, task.range)?,
        }
        Ok((relocator.batch, relocator.uses))
    }))?;

    let count = results
        .iter()
        .map(|(batch, _)| batch.blocks.len())
        .sum::<usize>();
    // The extra eighth is for GOT entries and stubs. Without it, adding those would reallocate both
    // vectors.
    let room = count + count / 8;
    graph.blocks.reserve(room);
    graph.addresses.reserve(room);
    let mut all_uses = Vec::new();
    for (batch, uses) in results {
        graph.append(batch);
        all_uses.extend(uses);
    }
    Ok(all_uses)
}

fn add_sections(
    relocator: &mut Relocator<'_, '_>,
    positions: Range<usize>,
) -> Result<(), LinkError> {
    let (object, layout) = (relocator.object, relocator.layout);
    let first = layout
        .dependents
        .partition_point(|&(owner, _)| (owner as usize) < positions.start);
    let mut dependents = layout.dependents[first..].iter().peekable();
    for position in positions {
        let (index, output) = layout.sections[position];
        let header = &object.sections[index as usize];
        let refuse = |problem| {
            object.error(format!(
                "section {} {problem}",
                text(object.section_name(index as usize))
            ))
        };
        let size = u32::try_from(header.sh_size(LE)).map_err(|_| refuse("is larger than 4 GiB"))?;
        let alignment = alignment(header.sh_addralign(LE))
            .ok_or_else(|| refuse("has an impossible alignment"))?;
        // Each piece of `.init` or `.fini` falls through into the next, so no padding may lie
        // between them.
        let alignment = if relocator.outputs.init_fini.contains(&output) {
            1
        } else {
            alignment
        };
        let bytes = object.data(index as usize)?;
        let batch: &mut Batch<'_> = &mut relocator.batch;
        if header.sh_type(LE) == elf::SHT_NOBITS {
            batch.zero_block(output, alignment, size);
        } else {
            batch.borrow_block(output, alignment, bytes);
        }
        relocator.add(
            layout.block_at(position as u32),
            bytes,
            0,
            &object.relocations(index as usize)?,
        )?;
        while let Some(&(_, dependent)) =
            dependents.next_if(|&&(owner, _)| owner as usize == position)
        {
            let target = layout.block_at(dependent).into();
            relocator
                .batch
                .add_edge(Edge::new(0, EdgeKind::KeepAlive, target, 0));
        }
    }
    Ok(())
}

/// Converts an ELF alignment, in which 0 means 1. `None` unless it is a power of two that fits.
pub(super) fn alignment(value: u64) -> Option<u32> {
    u32::try_from(value.max(1))
        .ok()
        .filter(|it| it.is_power_of_two())
}

fn add_eh_frame_records(
    relocator: &mut Relocator<'_, '_>,
    table: usize,
    records: Range<usize>,
) -> Result<(), LinkError> {
    let layout = relocator.layout;
    let (first, table) = &layout.frames[table];
    let widen = |range: &Range<u32>| range.start as usize..range.end as usize;
    for index in records {
        let record = &table.records[index];
        let bytes = &table.bytes[widen(&record.bytes)];
        // The alignment is 1, because an unwinder would take zeros between records for the end of
        // the section.
        relocator
            .batch
            .borrow_block(relocator.outputs.frames, 1, bytes);
        let relocations = &table.relocations[widen(&record.relocations)];
        relocator.add(
            layout.block_at(first + index as u32),
            bytes,
            record.bytes.start,
            relocations,
        )?;
        if let Some((cie, _)) = record.cie_and_code {
            let cie = layout.block_at(first + cie).into();
            relocator
                .batch
                .add_edge(Edge::new(CIE_POINTER, EdgeKind::NegativeDelta32, cie, 0));
        }
    }
    Ok(())
}
