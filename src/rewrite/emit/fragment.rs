//! Writes one fragment's bytes and edges.

use std::ops::Range;

use relace_linker::{Batch, Edge, LocalBlock, SymbolId, Target};

use super::Span;
use super::sizing::{BlockPlacement, ClosingJump, conditional};
use crate::analysis::Redirect;
use crate::ir::{Block, Body, Decoded, Destination, Exit, Insertion, Referent, Site};
use crate::isa::{AddressField, BranchTarget, DirectBranch, Isa};
use crate::rewrite::plan::{EntryId, Plan};
use crate::rewrite::transform::FragmentLayout;

/// Turns input addresses into link targets.
#[derive(Clone, Copy)]
pub(crate) struct Targets<'a> {
    pub(super) plan: &'a Plan<'a>,
    /// The symbol of the first entry; the others follow.
    pub(super) first_symbol: SymbolId,
}

impl Targets<'_> {
    pub(super) fn symbol(&self, entry: EntryId) -> SymbolId {
        self.first_symbol.offset(entry.0)
    }

    pub(crate) fn code(&self, address: u64) -> Target {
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

pub(super) struct FragmentWriter<'a, 'data> {
    pub(super) isa: &'static Isa,
    pub(super) batch: &'a mut Batch<'data>,
    /// Which input code each stretch of the fragment stands for.
    pub(super) spans: &'a mut Vec<Span>,
    pub(super) targets: Targets<'a>,
    pub(super) body: &'a Body<'a>,
    pub(super) slots: &'a [BlockPlacement],
    /// The linker block of the unit's first piece; the others follow.
    pub(super) first_block: LocalBlock,
    /// The unit's instructions that name a copy of a table, and the linker block of the first copy.
    pub(super) redirects: (&'a [Redirect], LocalBlock),
}

impl<'a> FragmentWriter<'a, '_> {
    /// Fills the open block.
    pub(super) fn write(&mut self, piece: &FragmentLayout) {
        self.spans.clear();
        for (position, &index) in piece.blocks.iter().enumerate() {
            let (block, slot) = (
                &self.body.blocks[index as usize],
                &self.slots[index as usize],
            );
            if slot.offset > self.batch.offset() {
                self.open_span(block.address, 0);
                (self.isa.encoder).write_nops(slot.offset - self.batch.offset(), self.batch);
            }
            self.write_body(index, block, slot);
            if let Some((condition, leap)) = slot.branch {
                self.open_stand_in(block.end(), !self.is_guard(index, slot));
                self.leap(
                    conditional(self.body, block, condition),
                    leap,
                    slot.piece,
                    false,
                );
            }
            match slot.jump {
                Some(ClosingJump {
                    to: Destination::NOWHERE,
                    ..
                }) => {
                    self.open_span(block.end().saturating_sub(1).max(block.address), 0);
                    self.batch.extend(self.isa.trap);
                }
                Some(leap) => {
                    let is_original =
                        block.exit == Exit::Jump && (block.size > 0 || slot.size == 0);
                    self.open_stand_in(self.stands_for(block, leap.to), is_original);
                    // A block that is only this jump must keep it, or its address would be another's.
                    let may_vanish = position + 1 == piece.blocks.len() && slot.size > 0;
                    self.leap(DirectBranch::Jump, leap, slot.piece, may_vanish);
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
            stands_in: false,
        });
    }

    /// Opens a span of our own code, which may do the work of the instruction at `input`.
    fn open_stand_in(&mut self, input: u64, stands_in: bool) {
        self.spans.push(Span {
            input,
            offset: self.batch.offset(),
            copied: 0,
            stack_depth: 0,
            stands_in,
        });
    }

    fn insertions(
        &self,
        index: u32,
        slot: &BlockPlacement,
    ) -> impl Iterator<Item = &'a Insertion<'a>> + use<'a> {
        let all = self.body.insertions.get(slot.first_insertion as usize..);
        all.unwrap_or_default()
            .iter()
            .take_while(move |it| it.block == index)
    }

    /// Whether a block's branch is none of the input's, but tests what inserted code has compared.
    fn is_guard(&self, index: u32, slot: &BlockPlacement) -> bool {
        let block = &self.body.blocks[index as usize];
        let mut sites = self.body.part_of(block).code.sites_at(block.end());
        self.insertions(index, slot).any(|it| it.replaces.is_none())
            && !sites.any(|it| it.is_direct())
    }

    fn target(&self, aim: Referent) -> (Target, u32) {
        match aim {
            Referent::Fixed(target) => (target, 0),
            Referent::Code(address) => (self.targets.code(address), 0),
            Referent::Pointer(address) => (self.targets.pointer(address), 0),
            Referent::Block(index) => {
                let slot = &self.slots[index as usize];
                (self.first_block.offset(slot.piece).into(), slot.offset)
            }
        }
    }

    /// The input address whose unwind rules hold at the jump that closes `block`.
    fn stands_for(&self, block: &Block, to: Destination) -> u64 {
        let target = to.block().map(|index| &self.body.blocks[index as usize]);
        match target.filter(|target| target.part == block.part && block.exit == Exit::Fall) {
            Some(target) => target.address,
            None => block.end(),
        }
    }

    /// The block's own bytes, with the code that is inserted among them.
    fn write_body(&mut self, index: u32, block: &Block, slot: &BlockPlacement) {
        let (mut start, mut sites) = (block.address, self.body.sites(block));
        let code = &self.body.part_of(block).code;
        for insertion in self.insertions(index, slot) {
            let before = |address| {
                sites.partition_point(|site| code.address + u64::from(site.offset) < address)
            };
            self.copy(
                code,
                start..insertion.address,
                &sites[..before(insertion.address)],
            );
            start = insertion.address + u64::from(insertion.replaces.unwrap_or(0));
            sites = &sites[before(start)..];
            self.insert(insertion);
        }
        self.copy(code, start..block.end(), sites);
    }

    fn insert(&mut self, insertion: &Insertion) {
        let (start, snippet) = (self.batch.offset(), insertion.snippet);
        for &(offset, stack_depth) in [(0, 0)].iter().chain(snippet.depths) {
            if usize::from(offset) < snippet.bytes.len() {
                self.spans.push(Span {
                    input: insertion.address,
                    offset: start + u32::from(offset),
                    copied: 0,
                    stack_depth,
                    stands_in: insertion.replaces.is_some(),
                });
            }
        }
        self.batch.extend(snippet.bytes);
        for field in snippet.fields {
            let (target, offset) = self.target(field.aim);
            self.batch.add_edge(
                Edge::new(
                    start + u32::from(field.offset),
                    field.kind,
                    target,
                    field.addend,
                )
                .anchored(offset),
            );
        }
    }

    fn copy(&mut self, code: &Decoded, range: Range<u64>, sites: &[Site]) {
        if range.is_empty() {
            return;
        }
        let offsets = (range.start - code.address) as usize..(range.end - code.address) as usize;
        let shift = self.batch.offset().wrapping_sub(offsets.start as u32);
        self.open_span(range.start, offsets.len() as u32);
        self.batch.extend(&code.bytes[offsets]);
        let (redirects, first_copy) = self.redirects;
        let position = |address| redirects.partition_point(|redirect| redirect.address < address);
        let redirects = &redirects[position(range.start)..position(range.end)];
        for Redirect {
            address,
            copy,
            field,
        } in redirects
        {
            let instruction = shift.wrapping_add((address - code.address) as u32);
            self.add_edge(instruction, *field, first_copy.offset(*copy).into());
        }
        for site in sites {
            let address = site.target(code.address);
            let is_redirected = || {
                redirects
                    .iter()
                    .any(|it| it.address == code.address + u64::from(site.offset))
            };
            let target = match site.aim(address) {
                Some(Referent::Pointer(_)) if is_redirected() => continue,
                Some(aim) => self.target(aim).0,
                None => continue,
            };
            let field =
                (self.isa.encoder).site_field(site, &code.bytes[site.offset as usize..], address);
            self.add_edge(shift.wrapping_add(site.offset), field, target);
        }
    }

    /// Makes `field` of the instruction at offset `instruction` name `target`.
    fn add_edge(&mut self, instruction: u32, field: AddressField, target: Target) {
        let offset = instruction + u32::from(field.offset);
        (self.batch).add_edge(Edge::new(offset, field.kind, target, field.addend));
    }

    fn leap(&mut self, branch: DirectBranch, leap: ClosingJump, piece: u32, may_vanish: bool) {
        let linked = |target, anchor| match target {
            Target::Absolute(_) => BranchTarget::Fixed(target, anchor),
            _ if may_vanish => BranchTarget::Tail(target, anchor),
            _ => BranchTarget::Fixed(target, anchor),
        };
        let to = match leap.to.block().map(|index| &self.slots[index as usize]) {
            Some(slot) if slot.piece == piece => {
                BranchTarget::Near(i64::from(slot.offset) - i64::from(self.batch.offset()))
            }
            Some(slot) => linked(self.first_block.offset(slot.piece).into(), slot.offset),
            None => linked(
                self.targets
                    .code(self.body.address_of(leap.to).unwrap_or_default()),
                0,
            ),
        };
        (self.isa.encoder).write_branch(branch, leap.size, to, self.batch);
    }
}
