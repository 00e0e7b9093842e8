//! Moves blocks between sections, for a client that packs them into ranges of its own choice.

use super::LinkGraph;
use crate::{BlockId, LinkError, SectionId};

impl LinkGraph<'_> {
    /// The padding that goes before a block if the one before it ends at `address`.
    #[inline]
    pub fn block_padding(&self, block: BlockId, address: u64) -> u64 {
        self.blocks[block.index()].alignment.padding_at(address)
    }

    /// Takes each block from its section and puts it at the end of the one given, in this order.
    /// Neither may be placed. Edges and symbols follow their blocks.
    pub fn move_blocks(&mut self, moves: &[(BlockId, SectionId)]) -> Result<(), LinkError> {
        let mut leaves = vec![false; self.blocks.len()];
        let mut loses = vec![false; self.sections.len()];
        for &(block, to) in moves {
            let from = self.blocks[block.index()].section;
            let is_placed = |section: &SectionId| self.sections[section.index()].placed;
            if let Some(section) = [from, to].into_iter().find(is_placed) {
                return Err(LinkError::AlreadyPlaced(self.section_name(section)));
            }
            if std::mem::replace(&mut leaves[block.index()], true) || self.is_pruned(block) {
                return Err(LinkError::Malformed("a block moves twice, or is pruned"));
            }
            loses[from.index()] = true;
        }
        for (record, _) in self.sections.iter_mut().zip(loses).filter(|it| it.1) {
            record.blocks.retain(|block| !leaves[block.index()]);
        }
        for &(id, to) in moves {
            let (block, record) = (&mut self.blocks[id.index()], &mut self.sections[to.index()]);
            block.section = to;
            record.blocks.push(id);
            record.alignment = record.alignment.max(block.alignment.bytes());
        }
        Ok(())
    }
}
