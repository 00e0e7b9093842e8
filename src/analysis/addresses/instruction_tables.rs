//! Pins the functions that a program's own tables of instructions lead into, such as a table of
//! loads that may fault and of where to resume after each.
//!
//! An entry is an address, or a distance from the entry itself. The file may have no relocation for
//! either, so such a table is recognised by where it lies: in a section of its own, or where a
//! signal handler looks.

use std::ops::Range;

use super::AddressAnalysis;
use crate::analysis::marks::{Mark, Marks};
use crate::binary::Section;
use crate::ir::{FunctionId, MicroOp, Scalar};
use crate::isa::Lowerer;

/// So many bytes without an entry end a table.
const LONGEST_GAP: u64 = 32;
/// A section counts as a table if it has an entry for every so many bytes. Other data leads to
/// instructions only by chance, and far less often.
const WIDEST_ENTRY: usize = 32;

/// Whether the linker defines `__start_NAME` and `__stop_NAME` for `section`, as it does if the
/// name could be an identifier in C.
pub(super) fn has_start_stop_symbols(section: &Section) -> bool {
    let is_part_of_name = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    section.is_loaded() && section.size > 0 && section.name.iter().all(is_part_of_name)
}

impl AddressAnalysis<'_> {
    /// Tries each data section that has `__start_NAME` and `__stop_NAME` symbols as such a table.
    pub(super) fn pin_by_named_sections(&self, marks: &Marks) {
        let sections = self.input.file.sections.iter();
        for section in sections.filter(|it| has_start_stop_symbols(it) && !it.is_executable()) {
            let stored = section.address..section.address + section.data.len() as u64;
            let targets = self.leading_entries(stored);
            if targets.len() * WIDEST_ENTRY >= section.data.len() {
                self.pin_targets(&targets, marks);
            }
        }
    }

    /// Tries all data that the function `id` names as such a table. This is for a function that
    /// compares the address which a signal interrupted.
    pub(super) fn pin_by_tables_of(
        &self,
        lowerer: &mut dyn Lowerer,
        id: FunctionId,
        marks: &Marks,
    ) {
        let mut lowering = lowerer.start(self.input.code(id), self.input.functions[id].address);
        while let Some(instruction) = lowering.advance() {
            let named = instruction.ops.iter().filter_map(|op| match *op {
                MicroOp::Copy {
                    from: Scalar::Constant(number),
                    ..
                } => Some(number),
                MicroOp::Address { memory, .. } | MicroOp::Load { memory, .. } => {
                    Some(memory.displacement)
                }
                _ => None,
            });
            // In position-independent code, a variable's address may come from the GOT.
            let named = named.map(|it| self.stored.variable_behind(it).unwrap_or(it));
            for table in named.filter(|&it| !self.input.functions.is_code(it)) {
                self.pin_targets(&self.leading_entries(table..self.section_end(table)), marks);
            }
        }
    }

    /// The instructions that the entries at the start of `data` name.
    fn leading_entries(&self, data: Range<u64>) -> Vec<u64> {
        let (mut targets, mut last) = (Vec::new(), data.start);
        for place in data.step_by(4) {
            if place - last > LONGEST_GAP {
                break;
            }
            let distance = self.input.file.read_i32(place).filter(|&it| it != 0);
            let relative = distance.map(|it| place.wrapping_add_signed(it.into()));
            let absolute = self
                .stored
                .at(place)
                .find_map(|it| it.origin.code_address());
            // In a fixed-address file, the same four bytes may also be a whole address.
            let narrow = distance.filter(|_| !self.input.file.is_position_independent());
            let mut candidates =
                (absolute.into_iter().chain(relative)).chain(narrow.map(|it| it as u64));
            if let Some(target) = candidates.find(|&it| self.starts_instruction(it)) {
                targets.push(target);
                last = place;
            }
        }
        targets
    }

    /// Pins the functions that contain `targets`, if at least a quarter of those lie past a
    /// function's start. A table of whole functions is harmless, as its entries are ordinary
    /// function pointers.
    fn pin_targets(&self, targets: &[u64], marks: &Marks) {
        let is_inner = |it: &&u64| self.input.functions.starting_at(**it).is_none();
        if 4 * targets.iter().filter(is_inner).count() >= targets.len() {
            (targets.iter()).for_each(|&target| marks.add_at(target, Mark::POSITION_OBSERVED));
        }
    }
}
