//! Writes a new body's own copies of jump tables.

use bumpalo::Bump;
use relace_linker::{Batch, EdgeKind, LocalBlock, Target};

use super::sizing::BlockPlacement;
use crate::analysis::{Findings, JumpTable};
use crate::binary::Input;
use crate::ir::{Body, Insertion};
use crate::isa::Isa;

/// Fills the open block. Entries that are not recognised keep their old targets.
pub(super) fn write_copy(
    input: &Input,
    table: &JumpTable,
    body: &Body,
    slots: &[BlockPlacement],
    first_block: LocalBlock,
    batch: &mut Batch,
) {
    for (place, target) in table.entries(&input.file) {
        let (kind, addend) = table.entry_field(place);
        match slot_of(body, slots, target) {
            Some(slot) => batch.push_anchored_field(
                kind,
                first_block.offset(slot.piece).into(),
                slot.offset,
                addend,
            ),
            None if table.is_relative && input.file.load_at(target).is_none() => {
                batch.extend(&[0; 8][..table.width.into()])
            }
            None => batch.push_field(kind, Target::Absolute(target), addend),
        }
    }
}

/// Fills the open block with a copy whose entries count from the old table, as guarded loads need.
pub(super) fn write_guarded_copy(
    input: &Input,
    table: &JumpTable,
    body: &Body,
    slots: &[BlockPlacement],
    first_block: LocalBlock,
    batch: &mut Batch,
) {
    for (_, target) in table.entries(&input.file) {
        match slot_of(body, slots, target) {
            Some(slot) => batch.push_anchored_field(
                EdgeKind::Pointer32Signed,
                first_block.offset(slot.piece).into(),
                slot.offset,
                -(table.address as i64),
            ),
            None => batch.extend(&(target.wrapping_sub(table.address) as u32).to_le_bytes()),
        }
    }
}

/// Where the block at `target` goes, if a table is known to lead there.
fn slot_of(body: &Body, slots: &[BlockPlacement], target: u64) -> Option<BlockPlacement> {
    Some(slots[body.table_target_at(target)? as usize])
}

/// Puts the guarded form in the place of each load that has one, in every copy of its block.
/// `first_copy` is the linker block of the unit's first guarded copy of a table.
pub(super) fn insert_guards<'a>(
    isa: &Isa,
    arena: &'a Bump,
    findings: &Findings,
    first_copy: LocalBlock,
    body: &mut Body<'a>,
) {
    let (guards, sorted) = (&findings.guards, body.insertions.len());
    for index in 0..if guards.is_empty() {
        0
    } else {
        body.blocks.len() as u32
    } {
        let block = body.blocks[index as usize];
        let later = guards[guards.partition_point(|it| it.0 < block.address)..].iter();
        for &(address, copy) in later.take_while(|it| block.is_live() && it.0 < block.end()) {
            let earlier = &body.insertions[..sorted];
            let here =
                &earlier[earlier.partition_point(|it| (it.block, it.address) < (index, address))..];
            let mut here = here
                .iter()
                .take_while(|it| (it.block, it.address) == (index, address));
            // A load that a pass has replaced reads the old table, which is right too.
            if here.any(|it| it.replaces.is_some()) {
                continue;
            }
            let table = &findings.guarded_copies[copy as usize];
            let load = (
                &body.bytes(&block)[(address - block.address) as usize..],
                address,
            );
            let guarded = isa.encoder.guarded_read(
                arena,
                load,
                (table.address, table.length),
                first_copy.offset(copy).into(),
            );
            body.insertions
                .extend(guarded.map(|(snippet, length)| Insertion {
                    block: index,
                    address,
                    replaces: Some(length),
                    snippet,
                }));
        }
    }
    if body.insertions.len() > sorted {
        body.insertions.sort_by_key(|it| (it.block, it.address));
    }
}
