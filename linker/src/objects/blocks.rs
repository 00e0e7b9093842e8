//! Turns input sections into blocks. Ids are given out first, so that workers need no symbol to
//! name a block of another task.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf;
use object::read::elf::SectionHeader;
use rayon::prelude::*;

use super::file::{Object, TASK_SIZE, has_flag, text};
use super::frames::{CIE_POINTER, FrameTable};
use super::indirection::Use;
use super::outputs::{Destination, Outputs};
use super::relocate::Relocator;
use super::resolve::{Resolution, in_order};
use crate::{Batch, BlockId, Edge, EdgeKind, LinkError, LinkGraph, SectionId};

const NOT_LOADED: u32 = u32::MAX;
/// Until the section of that name is created.
const UNDECIDED: SectionId = SectionId(u32::MAX);

/// An object's blocks: one for each loaded section, then one for each unwind entry.
#[derive(Default)]
pub(super) struct Layout<'data> {
    pub(super) first_block: u32,
    /// For each input section, its position among the blocks.
    positions: Vec<u32>,
    /// For each of those blocks, its input section and where that goes.
    pub(super) sections: Vec<(u32, SectionId)>,
    /// Each table, with the position of its first entry.
    pub(super) frames: Vec<(u32, FrameTable<'data>)>,
    /// Sorted pairs of positions: the second block is live if the first is.
    dependents: Vec<(u32, u32)>,
    /// Positions of the blocks that asked never to be stripped.
    pub(super) retained: Vec<u32>,
    /// Positions of the blocks that go to a section of their own name.
    enumerable: Vec<u32>,
    count: u32,
}

impl<'data> Layout<'data> {
    fn plan(object: &Object<'data>, outputs: &Outputs) -> Result<Self, LinkError> {
        let mut layout = Self {
            positions: vec![NOT_LOADED; object.sections.len()],
            ..Self::default()
        };
        let (mut frames, mut linked) = (Vec::new(), Vec::new());
        for (index, header) in object.sections.iter().enumerate() {
            let position = layout.sections.len() as u32;
            let section = match outputs.destination(object, index)? {
                Destination::Nowhere => continue,
                Destination::Frames => {
                    frames.push(index);
                    continue;
                }
                Destination::Section(section) => section,
                Destination::Enumerable(..) => {
                    layout.enumerable.push(position);
                    UNDECIDED
                }
            };
            if has_flag(header, elf::SHF_LINK_ORDER) {
                let owner = header.sh_link(LE) as usize;
                if object.is_discarded.get(owner) == Some(&true) {
                    layout.enumerable.pop_if(|last| *last == position);
                    continue;
                }
                linked.push((owner, position));
            }
            if has_flag(header, elf::SHF_GNU_RETAIN) {
                layout.retained.push(position);
            }
            layout.positions[index] = position;
            layout.sections.push((index as u32, section));
        }
        for (owner, position) in linked {
            layout
                .dependents
                .extend(layout.position(owner).map(|owner| (owner, position)));
        }
        layout.count = layout.sections.len() as u32;
        for section in frames {
            layout.add_frames(FrameTable::split(object, section, |code| {
                layout.position(code).is_some()
            })?);
        }
        layout.dependents.sort_unstable();
        Ok(layout)
    }

    fn add_frames(&mut self, table: FrameTable<'data>) {
        for (entry, position) in table.entries.iter().zip(self.count..) {
            if let Some((_, code)) = entry.describes {
                self.dependents
                    .push((self.positions[code as usize], position));
            }
        }
        let first = self.count;
        self.count += table.entries.len() as u32;
        self.frames.push((first, table));
    }

    #[inline]
    fn position(&self, section: usize) -> Option<u32> {
        self.positions
            .get(section)
            .copied()
            .filter(|&it| it != NOT_LOADED)
    }

    #[inline]
    pub(super) fn block_at(&self, position: u32) -> BlockId {
        BlockId(self.first_block + position)
    }

    /// The block of an input section, if that is loaded.
    #[inline]
    pub(super) fn block(&self, section: usize) -> Option<BlockId> {
        self.position(section)
            .map(|position| self.block_at(position))
    }

    pub(super) fn blocks(&self) -> Range<u32> {
        self.first_block..self.first_block + self.count
    }

    /// The input section that a block came from, and the block's offset there.
    pub(super) fn origin(&self, block: BlockId) -> (usize, u32) {
        let position = block.0 - self.first_block;
        match self.frames.iter().rfind(|&&(first, _)| first <= position) {
            Some((first, table)) => (
                table.section,
                table.entries[(position - first) as usize].bytes.start,
            ),
            None => (self.sections[position as usize].0 as usize, 0),
        }
    }
}

/// Decides each object's blocks and their ids. No other block may join the graph before `append`.
pub(super) fn number<'data>(
    objects: &[Object<'data>],
    outputs: &mut Outputs,
    graph: &mut LinkGraph<'_>,
) -> Result<Vec<Layout<'data>>, LinkError> {
    let mut layouts = in_order(
        objects
            .par_iter()
            .map(|object| Layout::plan(object, outputs)),
    )?;
    let mut next = graph.blocks.len() as u32;
    for (layout, object) in layouts.iter_mut().zip(objects) {
        layout.first_block = next;
        next = next
            .checked_add(layout.count)
            .ok_or(LinkError::Malformed("too many blocks"))?;
        for &position in &layout.enumerable {
            let (index, section) = &mut layout.sections[position as usize];
            if let Destination::Enumerable(name, protection) =
                outputs.destination(object, *index as usize)?
            {
                let conflict = || {
                    object.error(format!(
                        "section {} is code in one object and data in another",
                        text(name)
                    ))
                };
                *section = outputs
                    .enumerable(name, protection, graph)
                    .ok_or_else(conflict)?;
            }
        }
    }
    Ok(layouts)
}

/// Consecutive blocks of one object.
struct Task {
    object: usize,
    /// The unwind table that they are entries of, if any.
    table: Option<usize>,
    range: Range<usize>,
}

/// Adds the blocks and their edges. Returns the edges that still need a GOT entry or a stub.
pub(super) fn append<'data>(
    resolution: &Resolution<'data>,
    layouts: &[Layout<'data>],
    outputs: &Outputs,
    graph: &mut LinkGraph<'data>,
) -> Result<Vec<Use>, LinkError> {
    let mut tasks = Vec::new();
    for (object, layout) in layouts.iter().enumerate() {
        let tables = layout.frames.iter().enumerate();
        let tables = tables.map(|(index, (_, table))| (Some(index), table.entries.len()));
        for (table, count) in [(None, layout.sections.len())].into_iter().chain(tables) {
            let ranges = (0..count)
                .step_by(TASK_SIZE)
                .map(|start| start..count.min(start + TASK_SIZE));
            tasks.extend(ranges.map(|range| Task {
                object,
                table,
                range,
            }));
        }
    }
    let results = in_order(tasks.into_par_iter().map(|task| {
        let mut relocator = Relocator::new(resolution, task.object, layouts, outputs);
        match task.table {
            None => add_sections(&mut relocator, task.range)?,
            Some(table) => add_entries(&mut relocator, table, task.range)?,
        }
        Ok((relocator.batch, relocator.uses))
    }))?;

    let count = results
        .iter()
        .map(|(batch, _)| batch.blocks.len())
        .sum::<usize>();
    // With room for the GOT and the stubs, whose arrival would otherwise copy the tables.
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
        // Each fragment runs into the next, so no padding may lie between.
        let alignment = if relocator.outputs.fragments.contains(&output) {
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
            object.relocations(index as usize)?,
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

/// An alignment of ELF as the graph takes it.
pub(super) fn alignment(value: u64) -> Option<u32> {
    u32::try_from(value.max(1))
        .ok()
        .filter(|it| it.is_power_of_two())
}

fn add_entries(
    relocator: &mut Relocator<'_, '_>,
    table: usize,
    entries: Range<usize>,
) -> Result<(), LinkError> {
    let layout = relocator.layout;
    let (first, table) = &layout.frames[table];
    let widen = |range: &Range<u32>| range.start as usize..range.end as usize;
    for index in entries {
        let entry = &table.entries[index];
        let bytes = &table.bytes[widen(&entry.bytes)];
        // Padding between entries would read as the end of the table.
        relocator
            .batch
            .borrow_block(relocator.outputs.frames, 1, bytes);
        let relocations = &table.relocations[widen(&entry.relocations)];
        relocator.add(
            layout.block_at(first + index as u32),
            bytes,
            entry.bytes.start,
            relocations,
        )?;
        if let Some((cie, _)) = entry.describes {
            let cie = layout.block_at(first + cie).into();
            relocator
                .batch
                .add_edge(Edge::new(CIE_POINTER, EdgeKind::NegativeDelta32, cie, 0));
        }
    }
    Ok(())
}
