//! Whether the kept relocations account for every stored address.
//!
//! A section that needs no relocations has no table of them, and neither has one whose table a tool
//! removed. So each section without a table is searched for what would have needed one.

use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use rayon::prelude::*;

use crate::binary::{Input, Section};
use crate::isa::RelocationKind;

/// `tables` has the relocations of each section that has any. `is_descriptive` tells the sections
/// that need none, because they are rebuilt or only describe the code.
pub(super) fn are_complete(
    input: &Input,
    tables: &[(&Section, &[Rela64<LE>])],
    is_descriptive: impl Fn(&Section) -> bool,
) -> bool {
    let has_table = |section: &Section| tables.iter().any(|it| std::ptr::eq(it.0, section));
    let holds_program = |section: &Section| {
        use elf::{SHT_FINI_ARRAY, SHT_INIT_ARRAY, SHT_PREINIT_ARRAY, SHT_PROGBITS};
        section.is_loaded()
            && matches!(
                section.kind,
                SHT_PROGBITS | SHT_INIT_ARRAY | SHT_FINI_ARRAY | SHT_PREINIT_ARRAY
            )
            && !(section.is_plt()
                || section.name.starts_with(b".got")
                || section.name == b".interp")
    };
    let sections = input.file.sections.iter();
    let unrelocated: Vec<&Section> = sections
        .filter(|it| holds_program(it) && !is_descriptive(it) && !has_table(it))
        .collect();
    let mut of_code = tables
        .iter()
        .filter(|it| it.0.is_executable() && !it.1.is_empty())
        .peekable();
    of_code.peek().is_some()
        && !unrelocated
            .iter()
            .any(|section| holds_absolute_address(input, section))
        && !of_code.any(|(code, entries)| names_table_in(input, code, entries, &unrelocated))
}

/// Whether a section without relocations seems to hold a code address. In a position-independent
/// file such an address would have a dynamic relocation, so it cannot be hidden.
fn holds_absolute_address(input: &Input, section: &Section) -> bool {
    let functions = &input.functions;
    if input.file.is_position_independent() {
        false
    } else if section.is_executable() {
        // Here nearly any four bytes could be an operand, so only the start of a function counts.
        let mut numbers = section
            .data
            .array_windows()
            .map(|&it| u64::from(u32::from_le_bytes(it)));
        numbers.any(|it| functions.starting_at(it).is_some())
    } else {
        // A packed structure may hold one at any offset.
        let mut words = section
            .data
            .array_windows()
            .map(|&it| u64::from_le_bytes(it));
        words.any(|it| functions.is_code(it))
    }
}

/// Whether a function in `code` names a place in one of the `unrelocated` sections that holds a
/// distance back into the code, as the first entry of a jump table or of a table of functions does.
/// `entries` are the relocations of `code`.
fn names_table_in(
    input: &Input,
    code: &Section,
    entries: &[Rela64<LE>],
    unrelocated: &[&Section],
) -> bool {
    let unrelocated: Vec<_> = unrelocated
        .iter()
        .filter(|it| !it.is_executable())
        .map(|it| it.range())
        .collect();
    let names_table = |entry: &Rela64<LE>| {
        (input.file.relocation_kind(entry) == RelocationKind::Distance32).then_some(())?;
        let symbol = input.symbols.symbols.get(entry.r_sym(LE, false) as usize)?;
        let bias = input.isa.relocations.operand_bias.into();
        let table = (symbol.st_value.get(LE))
            .wrapping_add_signed(entry.r_addend.get(LE).wrapping_add(bias));
        unrelocated
            .iter()
            .any(|it| it.contains(&table))
            .then_some(())?;
        let target = table.wrapping_add_signed(input.file.read_i32(table)?.into());
        let user = input.functions.containing(entry.r_offset.get(LE));
        let is_own = code.range().contains(&target) && input.functions.containing(target) == user;
        (is_own || input.functions.starting_at(target).is_some()).then_some(())
    };
    !unrelocated.is_empty() && entries.par_iter().any(|entry| names_table(entry).is_some())
}
