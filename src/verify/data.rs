//! The addresses that data holds, and the search for any other change to the input's sections.

use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use object::read::elf::RelrIterator;

use super::findings::{Findings, Place};
use super::instructions::Twins;
use super::sections::Kept;
use super::{Subject, unsigned};
use crate::binary::{Symbol, SymbolFacts, build_id_note};

/// Bytes in which one unexplained change is reported.
const PIECE_SIZE: usize = 64 * 1024;

impl<'a> Subject<'a> {
    pub(super) fn check_stored_addresses(&self, findings: &mut Findings) {
        let (old, new) = (self.input.entry(), self.output.entry());
        if !self.sections.injected.contains(&new) {
            let place = Place {
                output: new,
                input: old,
            };
            self.check_pointer(place, "the entry point", old, new, findings);
        }
        findings.check_each(self.relocated.len(), |index, findings| {
            let pointer = self.relocated[index];
            if !pointer.is_in_code {
                self.check_slot(pointer.place, pointer.width.into(), findings);
            }
        });
        for kept in &self.sections.kept {
            let section = &kept.old;
            match section.kind {
                elf::SHT_RELA => self.check_relocations(kept, findings),
                elf::SHT_DYNSYM => self.check_symbols(kept, findings),
                elf::SHT_DYNAMIC => self.check_dynamic(kept, findings),
                elf::SHT_RELR => RelrIterator::<elf::FileHeader64<LE>>::new(LE, section.records())
                    .for_each(|place| self.check_slot(place, 8, findings)),
                _ if self.input.is_position_independent() => {}
                elf::SHT_INIT_ARRAY | elf::SHT_FINI_ARRAY | elf::SHT_PREINIT_ARRAY => {
                    self.check_slots(kept, findings);
                }
                _ if section.name.starts_with(b".got") => self.check_slots(kept, findings),
                _ => {}
            }
        }
    }

    fn check_slots(&self, kept: &Kept, findings: &mut Findings) {
        for place in kept.old.range().step_by(8) {
            self.check_slot(place, 8, findings);
        }
    }

    fn check_slot(&self, address: u64, width: usize, findings: &mut Findings) {
        if let Some(slot) = self.twins(Place::unmoved(address), width) {
            let may_start_up = self.sections.holds_constructor(address);
            self.check_stored(slot, "the pointer", may_start_up, findings);
        }
    }

    /// With `may_start_up`, it may lead to the start-up routine of an instrumented file.
    fn check_stored(&self, slot: Twins, what: &str, may_start_up: bool, findings: &mut Findings) {
        let (old, new) = (unsigned(slot.old), unsigned(slot.new));
        if old != new {
            self.explained.insert_all(slot.place.input, slot.old.len());
        }
        if !(may_start_up && self.sections.injected.contains(&new)) {
            let place = Place {
                input: old,
                ..slot.place
            };
            self.check_pointer(place, what, old, new, findings);
        }
    }

    fn check_relocations(&self, kept: &Kept, findings: &mut Findings) {
        let entries = kept.old.records::<Rela64<LE>>();
        findings.check_each(entries.len(), |index, findings| {
            let (entry, start) = (&entries[index], index * size_of::<Rela64<LE>>());
            let kind = entry.r_type(LE, false);
            if !matches!(kind, elf::R_X86_64_RELATIVE | elf::R_X86_64_IRELATIVE) {
                return;
            }
            let (place, addend) = (entry.r_offset.get(LE), kept.bytes().part(start + 16, 8));
            let may_start_up = self.sections.holds_constructor(place);
            self.check_stored(addend, "the relocation", may_start_up, findings);
            // Some linkers store the addend at the place as well.
            if addend.old != addend.new && self.output.read_u64(place) == Some(unsigned(addend.new))
            {
                self.explained.insert_all(place, 8);
            }
        });
    }

    fn check_symbols(&self, kept: &Kept, findings: &mut Findings) {
        let (old, new) = (kept.old.records::<Symbol>(), kept.new.records::<Symbol>());
        findings.check_each(old.len(), |index, findings| {
            let (old, new) = (&old[index], &new[index]);
            let record = (kept.bytes()).part(index * size_of::<Symbol>(), size_of::<Symbol>());
            let Some(old_section) = old.section() else {
                return;
            };
            if old.names_an_address() && self.functions.is_code(old.value()) {
                self.check_stored(record.part(8, 8), "the dynamic symbol", false, findings);
            }
            let section = new.section().and_then(|it| self.output.sections.get(it));
            let is_in_section = if self.map.is_point(old.value(), new.value()) {
                self.explained.insert_all(record.place.input + 16, 8);
                section.is_some_and(|it| {
                    it.range().contains(&new.value()) && new.size() <= it.range().end - new.value()
                })
            } else if let Some(home) = self.sections.kept_at(old_section) {
                if home.is_displaced() {
                    self.explained.insert_all(record.place.input + 8, 8);
                }
                section.is_some_and(|it| it.address == home.new.address)
            } else {
                // Strip can leave a symbol with the index of a section that is gone.
                section.is_some() || old_section >= self.input.sections.len()
            };
            // A symbol with a wrong value has been reported as such.
            if !is_in_section && (old.value() == new.value() || self.map.has_point(old.value())) {
                let place = Place {
                    input: old.value(),
                    ..record.place
                };
                findings.report(place, "the dynamic symbol lies outside its section");
            }
            self.explained.insert_all(record.place.input + 6, 2);
        });
    }

    /// A library with no `DT_INIT` gets one, for the start-up routine, in place of a spare entry.
    fn explain_added_hook(&self) {
        let mut entries = self.output.dynamic_entries();
        let Some((address, _, routine)) = entries.find(|entry| entry.1 == elf::DT_INIT) else {
            return;
        };
        let has_tag =
            |value: u64, tag: elf::DynamicTag| self.input.read_u64(value - 8) == Some(tag.0 as u64);
        let is_spare = has_tag(address, elf::DT_RELACOUNT)
            || has_tag(address, elf::DT_SYMENT)
            || (has_tag(address, elf::DT_NULL) && has_tag(address + 16, elf::DT_NULL));
        let had_one = (self.input.dynamic_entries()).any(|entry| entry.1 == elf::DT_INIT);
        if is_spare && !had_one && self.sections.injected.contains(&routine) {
            self.explained.insert_all(address - 8, 16);
        }
    }

    fn check_dynamic(&self, kept: &Kept, findings: &mut Findings) {
        self.explain_added_hook();
        for (address, tag, old) in self.input.dynamic_entries() {
            let slot = kept.bytes().part((address - kept.old.address) as usize, 8);
            let table = (self.sections.kept.iter()).find(|it| it.old.address == old);
            if matches!(tag, elf::DT_INIT | elf::DT_FINI) {
                self.check_stored(slot, "the dynamic entry", tag == elf::DT_INIT, findings);
            } else if let Some(table) = table.filter(|_| names_a_table(tag)) {
                let (new, expected) = (unsigned(slot.new), table.new.address);
                if new != expected {
                    let name = table.new.name.escape_ascii();
                    let problem =
                        format!("the dynamic entry holds {new:#x}, but {name} is at {expected:#x}");
                    findings.report(Place::bare(slot.place.output), problem);
                }
                self.explained.insert_all(address, 8);
            }
        }
    }

    /// Comes last, when every other check has said which changes it accounts for.
    pub(super) fn find_unexplained_changes(&self, findings: &mut Findings) {
        if let Some((index, note)) = build_id_note(&self.input.sections) {
            let section = &self.input.sections[index];
            let address = section.address + note.offset as u64;
            let length = note.content.len() * usize::from(section.is_loaded());
            self.explained.insert_all(address, length);
        }
        for kept in &self.sections.kept {
            let (bytes, size) = (kept.bytes(), kept.old.data.len());
            findings.check_each(size.div_ceil(PIECE_SIZE), |index, findings| {
                let start = index * PIECE_SIZE;
                let piece = bytes.part(start, PIECE_SIZE.min(size - start));
                // Traps in code that can still run were reported by whatever leads there.
                let allows_traps = self.functions.is_code(kept.old.address);
                if let Some(offset) = self.first_unexplained(piece, allows_traps) {
                    let (old, new) = (piece.old[offset], piece.new[offset]);
                    let name = kept.old.name.escape_ascii();
                    let problem = format!("a byte of {name} changed from {old:#04x} to {new:#04x}");
                    findings.report(piece.place.plus(offset as u64), problem);
                }
            });
        }
    }
}

fn names_a_table(tag: elf::DynamicTag) -> bool {
    matches!(
        tag,
        elf::DT_HASH
            | elf::DT_GNU_HASH
            | elf::DT_SYMTAB
            | elf::DT_STRTAB
            | elf::DT_VERSYM
            | elf::DT_VERDEF
            | elf::DT_VERNEED
            | elf::DT_RELA
            | elf::DT_JMPREL
            | elf::DT_RELR
    )
}
