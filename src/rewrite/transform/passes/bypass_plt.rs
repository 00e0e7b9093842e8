//! Takes the detours out of calls: past the PLT, and past GOT slots that can hold only one function.
//!
//! A call through a PLT entry's slot works with lazy binding too, as the slot leads back into the
//! entry until it is bound.

use bumpalo::Bump;
use object::LittleEndian as LE;
use object::elf::{self, Rela64};

use crate::binary::{Input, Section};
use crate::ir::{Destination, Exit, SiteKind, Snippet};
use crate::isa::{CallOrJump, RelocationKind};
use crate::rewrite::transform::Draft;

pub(crate) struct Detours<'a> {
    input: &'a Input<'a>,
    stubs: Vec<&'a Section<'a>>,
    /// GOT slots that the loader fills with a function of this file, and that function. Sorted.
    constant_slots: Vec<(u64, u64)>,
}

impl<'a> Detours<'a> {
    pub(crate) fn find(input: &'a Input<'a>) -> Self {
        let file = &input.file;
        let got = file.section(".got").map_or(0..0, Section::range);
        let loaded = file.sections.iter().filter(|it| it.is_loaded());
        let relocations = loaded.clone().filter(|it| it.kind == elf::SHT_RELA);
        let mut constant_slots: Vec<_> = (relocations.flat_map(Section::records::<Rela64<LE>>))
            .filter(|it| {
                got.contains(&it.r_offset.get(LE))
                    && input.file.relocation_kind(it) == RelocationKind::Relative
            })
            .map(|it| (it.r_offset.get(LE), it.r_addend.get(LE) as u64))
            .filter(|&(_, target)| input.functions.starting_at(target).is_some())
            .collect();
        constant_slots.sort_unstable();
        let stubs = loaded.filter(|it| it.is_plt()).collect();
        Self {
            input,
            stubs,
            constant_slots,
        }
    }

    /// The way to `target` through its slot, if it is a PLT entry.
    pub(super) fn past_stub<'arena>(
        &self,
        arena: &'arena Bump,
        transfer: CallOrJump,
        target: u64,
    ) -> Option<Snippet<'arena>> {
        self.stubs.iter().find(|it| it.range().contains(&target))?;
        let slot = self
            .input
            .isa
            .decoder
            .slot_of_stub(self.input.file.bytes_from(target), target)?;
        Some(
            self.input
                .isa
                .opt_in_passes?
                .transfer_through(arena, transfer, slot),
        )
    }

    /// The direct form of the indirect call or jump at `address`, if its slot is constant.
    pub(super) fn past_slot<'arena>(
        &self,
        arena: &'arena Bump,
        transfer: CallOrJump,
        address: u64,
    ) -> Option<Snippet<'arena>> {
        let slot = self
            .input
            .isa
            .decoder
            .slot_of(self.input.file.bytes_from(address), address)?;
        let index = self
            .constant_slots
            .binary_search_by_key(&slot, |it| it.0)
            .ok()?;
        Some(
            self.input
                .isa
                .encoder
                .transfer_to(arena, transfer, self.constant_slots[index].1),
        )
    }
}

/// Returns how many calls and tail calls changed.
pub(crate) fn bypass_plt(draft: &mut Draft, detours: &Detours) -> u64 {
    let (arena, before) = (draft.arena, draft.body.insertions.len());
    for &index in draft.live() {
        let block = draft.block(index);
        if !draft.may_matter(index) {
            continue;
        }
        for site in draft.body.sites(&block) {
            let (address, target) = draft.locate(index, site);
            let shortcut = match site.kind {
                SiteKind::Call => detours.past_stub(arena, CallOrJump::Call, target),
                SiteKind::IndirectCall => detours.past_slot(arena, CallOrJump::Call, address),
                SiteKind::IndirectJump => detours.past_slot(arena, CallOrJump::Jump, address),
                _ => None,
            };
            if let Some(shortcut) = shortcut {
                draft.replace(index, address, site.length, shortcut);
            }
        }
        if block.exit == Exit::Jump
            && let Some(target) = draft.body.address_of(block.taken)
            && let Some(shortcut) = detours.past_stub(arena, CallOrJump::Jump, target)
        {
            draft.replace(index, block.end(), 0, shortcut);
            draft.block_mut(index).exit = Exit::Indirect;
            draft.block_mut(index).taken = Destination::NOWHERE;
        }
    }
    (draft.body.insertions.len() - before) as u64
}
