//! The places where the input's kept relocations say that a number is an address.

use std::borrow::Cow;

use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use rayon::prelude::*;

use super::functions::Functions;
use super::sorted::{Addressed, ByteSet, Sorted};
use super::unsigned;
use crate::binary::{Elf, Section, SymbolFacts, SymbolTable};

/// Tables that go on describing the old code.
const DESCRIPTIVE: [&[u8]; 4] = [
    b".eh_frame",
    b".gcc_except_table",
    b".sframe",
    b".kcfi_traps",
];

#[derive(Clone, Copy)]
pub(super) struct Relocated {
    pub(super) place: u64,
    pub(super) target: u64,
    pub(super) width: u8,
    pub(super) is_in_code: bool,
}

impl Addressed for Relocated {
    #[inline]
    fn address(&self) -> u64 {
        self.place
    }
}

/// The kept relocations of each loaded section.
fn kept_tables<'a>(
    input: &'a Elf,
) -> impl Iterator<Item = (Cow<'a, [Rela64<LE>]>, &'a Section<'a>)> {
    input.sections.iter().filter_map(|table| {
        let section = input.sections.get(table.info as usize)?;
        let is_kept = !table.is_loaded() && section.is_loaded();
        let is_descriptive = DESCRIPTIVE.iter().any(|it| section.name.starts_with(it));
        (is_kept && !is_descriptive).then(|| Some((table.relocations()?, section)))?
    })
}

/// Where data holds distances. `None` if the input has kept no relocations to tell.
pub(super) fn distances<'a>(input: &'a Elf<'a>) -> Option<ByteSet<'a>> {
    kept_tables(input).next()?;
    let places = ByteSet::new(input);
    for (entries, _) in kept_tables(input).filter(|(_, section)| !section.is_executable()) {
        entries.par_iter().for_each(|entry| {
            let kind = entry.r_type(LE, false);
            if matches!(
                kind,
                elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 | elf::R_X86_64_PC64
            ) {
                places.insert(entry.r_offset.get(LE));
            }
        });
    }
    Some(places)
}

/// Absolute addresses of code, and distances from the GOT in instructions.
pub(super) fn read(input: &Elf, functions: &Functions, got: &[u64]) -> Sorted<Relocated> {
    let symbols = SymbolTable::read(input, elf::SHT_SYMTAB).symbols;
    let is_fixed = !input.is_position_independent();
    let mut found = Vec::new();
    let tables = kept_tables(input).filter(|(_, section)| is_fixed || section.is_executable());
    for (entries, section) in tables {
        let is_in_code = section.is_executable();
        let read = |entry: &Rela64<LE>| {
            let (place, addend) = (entry.r_offset.get(LE), entry.r_addend.get(LE));
            let (width, addend, is_from_got) = match entry.r_type(LE, false) {
                elf::R_X86_64_GOTOFF64 | elf::R_X86_64_PLTOFF64 if is_in_code => (8, addend, true),
                _ if !is_fixed => return None,
                elf::R_X86_64_64 => (8, addend, false),
                elf::R_X86_64_32 | elf::R_X86_64_32S => (4, addend, false),
                // The linker may have put the address in place of the load.
                elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX => {
                    (4, 0, false)
                }
                _ => return None,
            };
            let symbol = symbols.get(entry.r_sym(LE, false) as usize)?;
            let target = symbol.value().wrapping_add_signed(addend);
            let stored = unsigned(input.bytes_from(place).get(..usize::from(width))?);
            let is_true = if is_from_got {
                got.contains(&target.wrapping_sub(stored))
            } else {
                stored == target && functions.is_code(target)
            };
            is_true.then_some(Relocated {
                place,
                target,
                width,
                is_in_code,
            })
        };
        found.par_extend(entries.par_iter().filter_map(read));
    }
    found.par_sort_by_key(|it| it.place);
    Sorted::new(found)
}

/// GOT slots that the loader fills with an address in the file itself, and that address. Sorted.
pub(super) fn constant_slots(input: &Elf) -> Vec<(u64, u64)> {
    let got = input.section(".got").map_or(0..0, Section::range);
    let tables = input
        .sections
        .iter()
        .filter(|it| it.kind == elf::SHT_RELA && it.is_loaded());
    let mut slots: Vec<_> = (tables.flat_map(Section::records::<Rela64<LE>>))
        .filter(|entry| entry.r_type(LE, false) == elf::R_X86_64_RELATIVE)
        .map(|entry| (entry.r_offset.get(LE), entry.r_addend.get(LE) as u64))
        .filter(|slot| got.contains(&slot.0))
        .collect();
    slots.sort_unstable();
    slots
}
