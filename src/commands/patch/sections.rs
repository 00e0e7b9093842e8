//! The sections that hold the patch in the link graph, and the routines that we add to them.

use anyhow::Result;
use relace_linker::{
    Batch, BlockId, Label, LinkGraph, Loaded, Protection, Section, SectionId, Target,
};

use crate::rewrite::emit::RoutineUnwind;
use crate::rewrite::place::ExtraTableEntries;

/// A position in the link graph, which is how code is named before it has an address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct BlockPosition {
    pub(super) block: BlockId,
    pub(super) offset: u32,
}

impl BlockPosition {
    pub(super) fn start_of(block: BlockId) -> Self {
        Self { block, offset: 0 }
    }

    /// Returns where `target` is defined, if that is in a block of `graph`.
    pub(super) fn locate(target: impl Into<Target>, graph: &LinkGraph) -> Option<Self> {
        let (block, offset) = graph.locate(target)?;
        Some(Self { block, offset })
    }

    /// The position at another `offset` of the same block.
    pub(super) fn at(self, offset: u32) -> Self {
        Self { offset, ..self }
    }

    /// Defines a new symbol here, so that an edge can name this position.
    pub(super) fn to_target(self, graph: &mut LinkGraph) -> Target {
        let symbol = graph.add_symbols(1);
        graph.define(symbol, self.block, self.offset);
        symbol.into()
    }
}

/// The objects' sections are merged into these. Their names differ from all of the binary's.
pub(super) struct PatchSections {
    pub(super) code: SectionId,
    pub(super) data: SectionId,
    pub(super) zeros: SectionId,
    /// Read-only data. Until [`Self::add_constants`] this is a link-only section, which is not
    /// placed in the output.
    constants: SectionId,
    /// The records of the objects' `.eh_frame`. It is link-only, as they join the output's own
    /// table.
    frames: SectionId,
}

impl PatchSections {
    /// Moves all the objects' blocks into the patch's sections. `graph` must hold nothing else yet.
    pub(super) fn gather(loaded: &Loaded, graph: &mut LinkGraph) -> Result<Self> {
        let loaders: Vec<SectionId> = graph.sections().collect();
        let mut add = |name, protection| graph.add_section(Section::new(name, protection));
        let sections = Self {
            data: add(".patch.data", Protection::ReadWrite),
            zeros: add(".patch.bss", Protection::ReadWrite),
            code: add(".patch.text", Protection::ReadExecute),
            constants: graph.add_section(Section::new("constants", Protection::Read).link_only()),
            frames: graph.add_section(Section::new("frames", Protection::Read).link_only()),
        };
        let mut moves = Vec::new();
        for from in loaders {
            let to = match graph.section(from).protection() {
                _ if from == loaded.frame_section() => sections.frames,
                _ if graph.section(from).name() == ".bss" => sections.zeros,
                Protection::ReadExecute => sections.code,
                Protection::ReadWrite => sections.data,
                Protection::Read => sections.constants,
            };
            moves.extend(graph.section_blocks(from).iter().map(|&block| (block, to)));
        }
        graph.move_blocks(&moves)?;
        Ok(sections)
    }

    /// Gives the read-only data its real section. This must come after the rewriter has added its
    /// sections of code, so that all read-only data shares a segment.
    pub(super) fn add_constants(&mut self, graph: &mut LinkGraph) -> Result<()> {
        let to = graph.add_section(Section::new(".patch.rodata", Protection::Read));
        let blocks = graph.section_blocks(std::mem::replace(&mut self.constants, to));
        Ok(graph.move_blocks(&Vec::from_iter(blocks.iter().map(|&block| (block, to))))?)
    }

    /// All the blocks that can have edges.
    pub(super) fn blocks(&self, graph: &LinkGraph) -> impl Iterator<Item = BlockId> {
        let all = [self.code, self.data, self.constants, self.frames];
        all.into_iter()
            .flat_map(|it| graph.section_blocks(it))
            .copied()
    }
}

impl ExtraTableEntries {
    /// Starts what the patch adds to the rewrite's tables, with the objects' unwind records and
    /// symbols.
    pub(super) fn new(sections: &PatchSections, loaded: &Loaded, graph: &LinkGraph) -> Self {
        let mut frames = graph.section_blocks(sections.frames).to_vec();
        // The last block is the zero word that terminates `.eh_frame`.
        frames.pop();
        let mut labels = loaded.names(graph).labels().to_vec();
        labels.retain(|it| it.size > 0 && !it.name.contains('@'));
        Self {
            frames,
            labels,
            ..Self::default()
        }
    }

    /// Adds a generated routine, with a symbol and unwind information. `write` fills the open
    /// block, and returns its call frame instructions.
    pub(super) fn add_routine(
        &mut self,
        name: String,
        sections: &PatchSections,
        graph: &mut LinkGraph,
        write: impl FnOnce(&mut Batch) -> Result<Vec<u8>>,
    ) -> Result<BlockId> {
        let mut batch = Batch::default();
        let block = batch.start_block(sections.code, 16);
        let program = write(&mut batch)?;
        let block = graph.append(batch).block(block);
        self.routine_unwinds.push(RoutineUnwind { block, program });
        (self.labels).push(Label::new(block, 0, graph.block_size(block).into(), name));
        Ok(block)
    }
}
