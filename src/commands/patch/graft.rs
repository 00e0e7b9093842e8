//! The patch's sections, and the routines that it adds.

use anyhow::Result;
use relace_linker::{
    Batch, BlockId, Label, LinkGraph, Loaded, Protection, Section, SectionId, Target,
};

use crate::rewrite::emit::RoutineUnwind;
use crate::rewrite::place::Graft;

/// A block, and an offset in it.
pub(super) type Place = (BlockId, u32);

/// All of the objects' sections go into these, whose names the binary does not have.
pub(super) struct Sections {
    pub(super) code: SectionId,
    pub(super) data: SectionId,
    pub(super) zeros: SectionId,
    /// Link-only, until the constants can come after all code.
    constants: SectionId,
    frames: SectionId,
}

impl Sections {
    /// Every section of `graph` must be the loader's.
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

    /// Comes after the rewriter has added its sections, so that all constants share a segment.
    pub(super) fn add_constants(&mut self, graph: &mut LinkGraph) -> Result<()> {
        let to = graph.add_section(Section::new(".patch.rodata", Protection::Read));
        let blocks = graph.section_blocks(std::mem::replace(&mut self.constants, to));
        Ok(graph.move_blocks(&Vec::from_iter(blocks.iter().map(|&block| (block, to))))?)
    }

    pub(super) fn blocks(&self, graph: &LinkGraph) -> impl Iterator<Item = BlockId> {
        let all = [self.code, self.data, self.constants, self.frames];
        all.into_iter()
            .flat_map(|it| graph.section_blocks(it))
            .copied()
    }
}

impl Graft {
    pub(super) fn new(sections: &Sections, loaded: &Loaded, graph: &LinkGraph) -> Self {
        let mut frames = graph.section_blocks(sections.frames).to_vec();
        // The terminator.
        frames.pop();
        let mut labels = loaded.names(graph).labels().to_vec();
        labels.retain(|it| it.size > 0 && !it.name.contains('@'));
        Self {
            frames,
            labels,
            ..Self::default()
        }
    }

    /// Adds a routine of our own. `write` fills the open block, and returns its unwind program.
    pub(super) fn add_routine(
        &mut self,
        name: String,
        sections: &Sections,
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

/// A target for a place inside a block.
pub(super) fn anchor((block, offset): Place, graph: &mut LinkGraph) -> Target {
    let symbol = graph.add_symbols(1);
    graph.define(symbol, block, offset);
    symbol.into()
}
