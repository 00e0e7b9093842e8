//! Defines `__hot_start` and `__hot_end` in `.symtab`, by which scripts find the hot code.

use std::ops::Range;

use object::elf::{self, SymbolInfo};
use object::{LittleEndian as LE, U16, U32, U64};

use crate::binary::{Section, Symbol};

const NAMES: &[u8] = b"__hot_start\0__hot_end\0";
const START: &[u8] = b"__hot_start\0";

/// Returns the two symbols, and their names for a string table that has `names_size` bytes so far.
///
/// `window` is the range of old code over which the hot code was written, if it was. Nothing is
/// returned if there is no hot code, or if the string table `input_names` shows that the program
/// has its own such symbols: it keeps those, because its code holds their values.
pub(super) fn hot_bounds(
    input_names: &[u8],
    sections: &[Section],
    window: Option<Range<u64>>,
    names_size: usize,
) -> (Vec<Symbol>, &'static [u8]) {
    // New sections have no `data`, which tells them from the input's sections of the same names.
    let hot = sections.iter().filter(|section| {
        section.data.is_empty() && matches!(section.name, b".text" | b".text.hot" | b".text.warm")
    });
    let span = hot
        .map(Section::range)
        .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    let Some(span) = window
        .or(span)
        .filter(|_| memchr::memmem::find(input_names, START).is_none())
    else {
        return (Vec::new(), &[]);
    };
    let bound = |name: usize, address| Symbol {
        st_name: U32::new(LE, (names_size + name) as u32),
        st_info: SymbolInfo::new(elf::STB_WEAK, elf::STT_NOTYPE),
        st_other: elf::SymbolOther(0),
        st_shndx: U16::new(LE, elf::SHN_ABS),
        st_value: U64::new(LE, address),
        st_size: U64::new(LE, 0),
    };
    (
        vec![bound(0, span.start), bound(START.len(), span.end)],
        NAMES,
    )
}
