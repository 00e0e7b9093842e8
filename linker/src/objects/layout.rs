//! Decides which input sections become blocks, and gives out the blocks' ids before any is built.
//!
//! With the ids known, a worker can aim an edge straight at a block that another worker is
//! building, and needs no symbol for it. An object's blocks have consecutive ids. A block's
//! *position* is its id less that of the object's first block.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf;
use object::read::elf::SectionHeader;
use rayon::prelude::*;

use super::eh_frame::EhFrameSection;
use super::file::{ObjectFile, has_flag, text};
use super::outputs::{OutputSections, SectionDestination};
use super::resolve::collect_in_order;
use crate::{BlockId, LinkError, LinkGraph, SectionId};

const NOT_LOADED: u32 = u32::MAX;
/// Stands for an enumerable output section, which cannot be created while objects are planned in
/// parallel.
const UNDECIDED: SectionId = SectionId(u32::MAX);

/// An object's blocks: one for each loaded section, then one for each CIE and FDE.
#[derive(Default)]
pub(super) struct ObjectLayout<'data> {
    pub(super) first_block: u32,
    /// For each input section, its position among the blocks.
    positions: Vec<u32>,
    /// For each block of a loaded section, the input section and the output section.
    pub(super) sections: Vec<(u32, SectionId)>,
    /// Each `.eh_frame` section, with the position of its first record.
    pub(super) frames: Vec<(u32, EhFrameSection<'data>)>,
    /// Sorted pairs of positions: the second block is live if the first is. That holds for an FDE
    /// and its function, and for an `SHF_LINK_ORDER` section and the section that it names.
    pub(super) dependents: Vec<(u32, u32)>,
    /// Positions of the sections with `SHF_GNU_RETAIN`, which are never stripped.
    pub(super) retained: Vec<u32>,
    /// Positions of the blocks that go to a section of their own name.
    enumerable: Vec<u32>,
    count: u32,
}

impl<'data> ObjectLayout<'data> {
    fn plan(object: &ObjectFile<'data>, outputs: &OutputSections) -> Result<Self, LinkError> {
        let mut layout = Self {
            positions: vec![NOT_LOADED; object.sections.len()],
            ..Self::default()
        };
        let (mut frames, mut linked) = (Vec::new(), Vec::new());
        for (index, header) in object.sections.iter().enumerate() {
            let position = layout.sections.len() as u32;
            let section = match outputs.destination(object, index)? {
                SectionDestination::Nowhere => continue,
                SectionDestination::Frames => {
                    frames.push(index);
                    continue;
                }
                SectionDestination::Section(section) => section,
                SectionDestination::Enumerable(..) => {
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
            layout.add_frames(EhFrameSection::split(object, section, |code| {
                layout.position(code).is_some()
            })?);
        }
        layout.dependents.sort_unstable();
        Ok(layout)
    }

    fn add_frames(&mut self, table: EhFrameSection<'data>) {
        for (record, position) in table.records.iter().zip(self.count..) {
            if let Some((_, code)) = record.cie_and_code {
                self.dependents
                    .push((self.positions[code as usize], position));
            }
        }
        let first = self.count;
        self.count += table.records.len() as u32;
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
                table.records[(position - first) as usize].bytes.start,
            ),
            None => (self.sections[position as usize].0 as usize, 0),
        }
    }
}

/// Decides each object's blocks and their ids. No other block may join the graph before they do.
pub(super) fn assign_block_ids<'data>(
    objects: &[ObjectFile<'data>],
    outputs: &mut OutputSections,
    graph: &mut LinkGraph<'_>,
) -> Result<Vec<ObjectLayout<'data>>, LinkError> {
    let mut layouts = collect_in_order(
        objects
            .par_iter()
            .map(|object| ObjectLayout::plan(object, outputs)),
    )?;
    let mut next = graph.blocks.len() as u32;
    for (layout, object) in layouts.iter_mut().zip(objects) {
        layout.first_block = next;
        next = next
            .checked_add(layout.count)
            .ok_or(LinkError::Malformed("too many blocks"))?;
        for &position in &layout.enumerable {
            let (index, section) = &mut layout.sections[position as usize];
            if let SectionDestination::Enumerable(name, protection) =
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
