//! Writes one fragment's bytes and edges.
//!
//! Most bytes are copied from the input, with an edge for each address that they hold. Only the
//! branches that close blocks are encoded anew. One that leaves the fragment is handed to the
//! linker, which may shorten it. One that stays inside is finished here and needs no edge, unless it
//! passes over something that may still shrink:
//!
//! ```text
//!     test  %rdi, %rdi
//!     jne   1f            # passes over the tail call, so it gets an edge, and keeps its size
//!     jmp   neighbour     # 5 bytes now, and 2 if `neighbour` ends up near
//! 1:  dec   %rdi
//!     jne   1b            # passes over nothing that shrinks, so it is final
//! ```
//!
//! Every offset here is as emitted. The linker translates those when it is asked for an address.

use std::ops::Range;

use relace_linker::EdgeKind;
use relace_linker::{Batch, Edge, LocalBlock, Target};

use super::sizing::{BlockPlacement, ClosingJump, conditional};
use super::{Span, Targets};
use crate::analysis::Redirect;
use crate::ir::{Block, Body, Decoded, Destination, Exit, Insertion, Referent, Site, SiteKind};
use crate::isa::{DirectBranch, Isa};
use crate::rewrite::transform::{CACHE_LINE, FragmentLayout};

/// Whether the calls and branches that leave a fragment can reach their targets unaided.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BranchReach {
    /// They reach all code.
    Everywhere,
    /// The linker must see each of them, as it may have to add a veneer.
    ThroughVeneers,
    /// The fragment is so large that they might not reach a veneer, so the linker must leave them be.
    TooLargeForVeneers,
}

pub(super) struct FragmentWriter<'a, 'data> {
    pub(super) isa: &'static Isa,
    pub(super) batch: &'a mut Batch<'data>,
    /// Which input code each stretch of the fragment stands for.
    pub(super) spans: &'a mut Vec<Span>,
    /// The offset of each branch or padding that the linker may shorten, in order.
    pub(super) relaxable: &'a mut Vec<u32>,
    pub(super) reach: BranchReach,
    /// All fragments of the unit.
    pub(super) pieces: &'a [FragmentLayout<'a>],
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
        self.relaxable.clear();
        for (position, &index) in piece.blocks.iter().enumerate() {
            let (block, slot) = (
                &self.body.blocks[index as usize],
                &self.slots[index as usize],
            );
            if slot.offset > self.batch.offset() {
                self.open_span(block.address, 0);
                let filler = slot.offset - self.batch.offset() - u32::from(slot.padding);
                self.isa.encoder.write_nops(filler, self.batch);
                (self.relaxable).extend((slot.padding > 0).then(|| self.batch.offset()));
                self.batch.push_padding(CACHE_LINE, slot.padding);
            }
            self.write_body(index, block, slot);
            if let Some((condition, closing)) = slot.branch {
                self.open_stand_in(block.end(), !self.is_guard(index, slot));
                self.write_branch(
                    conditional(self.body, block, condition),
                    closing,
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
                Some(closing) => {
                    let is_original =
                        block.exit == Exit::Jump && (block.size > 0 || slot.size == 0);
                    self.open_stand_in(self.stands_for(block, closing.to), is_original);
                    // A block that is only this jump must keep it, or its address would be another's.
                    let may_vanish = position + 1 == piece.blocks.len() && slot.size > 0;
                    self.write_branch(DirectBranch::Jump, closing, slot.piece, may_vanish);
                }
                None => {}
            }
        }
        self.link_spanning_branches(piece);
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
            (self.batch).add_edge(field.edge(instruction, first_copy.offset(*copy).into()));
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
            let field = match (site.kind, self.reach) {
                (SiteKind::Call, BranchReach::ThroughVeneers) => field.handed_over(EdgeKind::Call),
                _ => field,
            };
            (self.batch).add_edge(field.edge(shift.wrapping_add(site.offset), target));
        }
    }

    /// Appends a branch that closes a block of fragment number `piece`.
    fn write_branch(
        &mut self,
        branch: DirectBranch,
        closing: ClosingJump,
        piece: u32,
        may_vanish: bool,
    ) {
        let (encoder, start) = (self.isa.encoder, self.batch.offset());
        let (target, anchor, may_be_near) =
            match closing.to.block().map(|it| &self.slots[it as usize]) {
                Some(slot) if slot.piece == piece => {
                    let distance = i64::from(slot.offset) - i64::from(start);
                    return encoder.write_branch(branch, closing.size, distance, self.batch);
                }
                Some(slot) => {
                    // Each temperature has a section, and the linker shortens nothing between sections.
                    let [own, other] =
                        [piece, slot.piece].map(|it| self.pieces[it as usize].temperature);
                    (
                        self.first_block.offset(slot.piece).into(),
                        slot.offset,
                        own == other,
                    )
                }
                None => {
                    let target = self.targets.code(self.body.branch_target(closing.to));
                    (target, 0, !matches!(target, Target::Absolute(_)))
                }
            };
        encoder.write_branch(branch, closing.size, 0, self.batch);
        let mut field = encoder.branch_field(branch, closing.size);
        let is_worthwhile = match self.reach {
            BranchReach::Everywhere => may_be_near,
            BranchReach::ThroughVeneers => true,
            BranchReach::TooLargeForVeneers => false,
        };
        // The linker knows only the common branches, which are those with an inverse.
        let is_rare = matches!(
            branch,
            DirectBranch::Conditional {
                original: [_, ..],
                ..
            }
        );
        if is_worthwhile && !is_rare {
            field = field.handed_over(if may_vanish {
                EdgeKind::TailJump
            } else {
                EdgeKind::Branch
            });
            self.relaxable.push(start);
        }
        (self.batch).add_edge(field.edge(start, target).anchored(anchor));
    }

    /// Gives an edge to each branch within the fragment whose distance the linker may still change.
    fn link_spanning_branches(&mut self, piece: &FragmentLayout) {
        let (Some(&first), Some(&last)) = (self.relaxable.first(), piece.blocks.last()) else {
            return;
        };
        // No branch can pass over the jump that ends the fragment, which is often the only one.
        let last = &self.slots[last as usize];
        if last.jump.is_some()
            && first >= last.offset + last.size + last.branch.map_or(0, |it| it.1.size.into())
        {
            return;
        }
        for &index in piece.blocks {
            let (block, slot) = (
                &self.body.blocks[index as usize],
                &self.slots[index as usize],
            );
            let branch =
                (slot.branch).map(|(condition, it)| (conditional(self.body, block, condition), it));
            let mut start = slot.offset + slot.size;
            for (branch, closing) in branch
                .into_iter()
                .chain(slot.jump.map(|it| (DirectBranch::Jump, it)))
            {
                let target = closing.to.block().map(|it| &self.slots[it as usize]);
                let passed = |offset| self.relaxable.partition_point(|&it| it < offset);
                if let Some(target) = target.filter(|it| it.piece == slot.piece)
                    && passed(start) != passed(target.offset)
                {
                    let field = self.isa.encoder.branch_field(branch, closing.size);
                    let own = self.first_block.offset(slot.piece).into();
                    (self.batch).add_edge(field.edge(start, own).anchored(target.offset));
                }
                start += u32::from(closing.size);
            }
        }
    }
}
