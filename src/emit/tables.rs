//! Writes a new body's own copies of jump tables.

use relace_linker::{Batch, EdgeKind, LocalBlock, Target};

use super::sizing::Slot;
use crate::analysis::Table;
use crate::input::Input;
use crate::ir::{Body, Roles};

/// Fills the open block. Entries that are not recognised keep their old targets.
pub(super) fn write_copy(
    input: &Input,
    table: &Table,
    body: &Body,
    slots: &[Slot],
    first_block: LocalBlock,
    batch: &mut Batch,
) {
    let kind = match (table.is_relative, table.width) {
        (true, 4) => EdgeKind::Delta32,
        (true, _) => EdgeKind::Delta64,
        (false, _) => EdgeKind::Pointer64,
    };
    for (place, target) in table.entries(&input.file) {
        let from_start = if table.is_relative {
            (place - table.address) as i64
        } else {
            0
        };
        let is_recognised = |index: &u32| {
            let block = &body.blocks[*index as usize];
            block.address == target && block.roles.contains(Roles::TABLE_TARGET)
        };
        match body
            .block_at(target)
            .filter(is_recognised)
            .map(|index| slots[index as usize])
        {
            Some(slot) => batch.push_field(
                kind,
                first_block.offset(slot.piece).into(),
                i64::from(slot.offset) + from_start,
            ),
            None if table.is_relative && input.file.load_at(target).is_none() => {
                batch.extend(&[0; 8][..table.width.into()])
            }
            None => batch.push_field(kind, Target::Absolute(target), from_start),
        }
    }
}
