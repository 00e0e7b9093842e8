//! Writes one fragment's bytes and edges.

use relace_linker::{Batch, Edge, EdgeKind, LocalBlock, SymbolId, Target};

use super::Span;
use super::sizing::{Leap, Slot, transfer};
use crate::ir::{Block, Body, Destination, Exit, Form, Site, SiteKind};
use crate::passes::Piece;
use crate::plan::{EntryId, Plan};
use crate::x86::{self, Transfer};

/// Turns input addresses into link targets.
#[derive(Clone, Copy)]
pub(super) struct Targets<'a> {
    pub(super) plan: &'a Plan<'a>,
    /// The symbol of the first entry; the others follow.
    pub(super) first_symbol: SymbolId,
}

impl Targets<'_> {
    pub(super) fn symbol(&self, entry: EntryId) -> SymbolId {
        self.first_symbol.offset(entry.0)
    }

    fn code(&self, address: u64) -> Target {
        self.plan
            .moved_code(address)
            .map_or(Target::Absolute(address), |it| self.symbol(it).into())
    }

    fn pointer(&self, address: u64) -> Target {
        self.plan
            .moved_pointer(address)
            .map_or(Target::Absolute(address), |it| self.symbol(it).into())
    }
}

/// How the field of `site` is computed from the address that it names: the kind, and the addend.
/// `instruction` starts with its bytes, and `target` is what it names in the input.
#[inline]
pub(super) fn field_rule(site: &Site, instruction: &[u8], target: u64) -> (EdgeKind, i64) {
    match site.kind {
        SiteKind::Field(Form::Absolute32) if target >> 31 == 0 => (EdgeKind::Pointer32Signed, 0),
        SiteKind::Field(Form::Absolute32) => (EdgeKind::Pointer32, 0),
        SiteKind::Field(Form::Absolute64) => (EdgeKind::Pointer64, 0),
        SiteKind::Field(Form::FromGot) => {
            let stored = instruction[site.field.into()..]
                .first_chunk()
                .copied()
                .map_or(0, u64::from_le_bytes);
            (EdgeKind::Pointer64, stored.wrapping_sub(target) as i64)
        }
        _ => (
            EdgeKind::Delta32,
            i64::from(site.field) - i64::from(site.length),
        ),
    }
}

pub(super) struct FragmentWriter<'a, 'data> {
    pub(super) batch: &'a mut Batch<'data>,
    /// Which input code each stretch of the fragment stands for.
    pub(super) spans: &'a mut Vec<Span>,
    pub(super) targets: Targets<'a>,
    pub(super) body: &'a Body<'a>,
    pub(super) slots: &'a [Slot],
    /// The linker block of the unit's first piece; the others follow.
    pub(super) first_block: LocalBlock,
}

impl FragmentWriter<'_, '_> {
    /// Fills the open block.
    pub(super) fn write(&mut self, piece: &Piece) {
        self.spans.clear();
        if self.slots[piece.blocks[0] as usize].offset > 0 {
            self.open_span(self.body.blocks[piece.blocks[0] as usize].address, 0);
            self.batch.extend(&[x86::NO_OPERATION]);
        }
        for (position, &index) in piece.blocks.iter().enumerate() {
            let (block, slot) = (
                &self.body.blocks[index as usize],
                &self.slots[index as usize],
            );
            self.copy(block);
            if let Some((condition, leap)) = slot.branch {
                self.open_span(block.end(), 0);
                self.leap(
                    transfer(self.body, block, condition),
                    leap,
                    slot.piece,
                    false,
                );
            }
            match slot.jump {
                Some(Leap {
                    to: Destination::NOWHERE,
                    ..
                }) => {
                    self.open_span(block.end().saturating_sub(1).max(block.address), 0);
                    self.batch.extend(&[x86::TRAP]);
                }
                Some(leap) => {
                    self.open_span(self.stands_for(block, leap.to), 0);
                    // A block that is only this jump must keep it, or its address would be another's.
                    let may_vanish = position + 1 == piece.blocks.len() && slot.size > 0;
                    self.leap(Transfer::Jump, leap, slot.piece, may_vanish);
                }
                None => {}
            }
        }
    }

    fn open_span(&mut self, input: u64, copied: u32) {
        self.spans.push(Span {
            input,
            offset: self.batch.offset(),
            copied,
            stack_depth: 0,
        });
    }

    /// The input address whose unwind rules hold at the jump that closes `block`.
    fn stands_for(&self, block: &Block, to: Destination) -> u64 {
        let target = to.block().map(|index| &self.body.blocks[index as usize]);
        match target.filter(|target| target.part == block.part && block.exit == Exit::Fall) {
            Some(target) => target.address,
            None => block.end(),
        }
    }

    fn copy(&mut self, block: &Block) {
        if block.size == 0 {
            return;
        }
        let code = &self.body.part_of(block).code;
        let shift = self
            .batch
            .offset()
            .wrapping_sub((block.address - code.address) as u32);
        self.open_span(block.address, block.size);
        self.batch.extend(self.body.bytes(block));
        for site in self.body.sites(block) {
            let address = site.target(code.address);
            let target = match site.kind {
                SiteKind::Call => self.targets.code(address),
                SiteKind::Address | SiteKind::Field(_) => self.targets.pointer(address),
                SiteKind::Access | SiteKind::Anchor => Target::Absolute(address),
                _ => continue,
            };
            let (kind, addend) = field_rule(site, &code.bytes[site.offset as usize..], address);
            let field = shift.wrapping_add(site.offset) + u32::from(site.field);
            self.batch.add_edge(Edge::new(field, kind, target, addend));
        }
    }

    fn leap(&mut self, transfer: Transfer, leap: Leap, piece: u32, may_vanish: bool) {
        let end = self.batch.offset() + u32::from(leap.size);
        transfer.write_opcode(leap.is_short, |bytes| self.batch.extend(bytes));
        let (target, offset) = match leap.to.block().map(|index| &self.slots[index as usize]) {
            Some(slot) if slot.piece == piece => {
                let displacement = slot.offset.wrapping_sub(end).to_le_bytes();
                return self.batch.extend(if leap.is_short {
                    &displacement[..1]
                } else {
                    &displacement
                });
            }
            Some(slot) => (
                self.first_block.offset(slot.piece).into(),
                i64::from(slot.offset),
            ),
            None => (
                self.targets
                    .code(self.body.address_of(leap.to).unwrap_or_default()),
                0,
            ),
        };
        if may_vanish && !matches!(target, Target::Absolute(_)) {
            self.batch.push_field(EdgeKind::TailJump, target, offset);
        } else {
            self.batch.push_field(EdgeKind::Delta32, target, offset - 4);
        }
    }
}
