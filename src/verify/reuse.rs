//! New code that lies where old code was. The map claims such ranges, and a claim makes the old
//! code there count as overwritten, whatever the bytes are: nothing may lead to it any more.

use super::Subject;
use super::findings::{Findings, Place};
use crate::binary::{SymbolFacts, SymbolTable};

impl Subject<'_> {
    pub(super) fn check_reuse(&self, findings: &mut Findings) {
        for range in &self.sections.reused {
            let mut address = range.start;
            while address < range.end {
                match self.functions.containing(address) {
                    Some(stretch) if !stretch.has_stayed() => address = stretch.range.end,
                    _ => {
                        let problem = "new code lies over something that did not move";
                        findings.report(Place::unmoved(address), problem);
                        break;
                    }
                }
            }
            let length = address.min(range.end) - range.start;
            self.explained.insert_all(range.start, length as usize);
        }
        // Fixed-address code holds this address as a plain number, which no other check follows.
        let table = SymbolTable::read(self.input, object::elf::SHT_SYMTAB);
        for symbol in table.symbols {
            if self.sections.was_unwind_table(symbol.value())
                && table.name(symbol) == b"__EH_FRAME_BEGIN__"
                && self.registers_frames(&table)
            {
                self.check_registered(Place::bare(symbol.value()), symbol.value(), findings);
            }
        }
    }

    /// Only the start-up code of a static program hands its tables to the unwinder.
    fn registers_frames(&self, table: &SymbolTable) -> bool {
        let is_registrar = |it| table.name(it) == b"__register_frame_info";
        !self.input.is_position_independent()
            && self.input.dynamic_entries().next().is_none()
            && table.symbols.iter().any(is_registrar)
    }

    /// What leads into unwind tables that are no longer true must find an empty list.
    pub(super) fn check_registered(&self, place: Place, address: u64, findings: &mut Findings) {
        if self.output.read_i32(address) != Some(0) {
            let problem = format!("the old unwind tables are still read, at {address:#x}");
            findings.report(place, problem);
        }
    }
}
