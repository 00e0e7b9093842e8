//! `__hot_start` and `__hot_end`, by which scripts find the hot code in `.symtab`.

use std::ops::Range;

use object::elf::{self, SymbolInfo};
use object::{LittleEndian as LE, U16, U32, U64};

use crate::binary::{Section, Symbol};

const NAMES: &[u8] = b"__hot_start\0__hot_end\0";
const START: &[u8] = b"__hot_start\0";

/// The two symbols, and their names, which follow `names_size` bytes of other names.
///
/// `window` is where the hot code lies among the old, if it does.
/// A program that has its own among `input_names` keeps them, as its code holds their values.
pub(super) fn hot_marks(
    input_names: &[u8],
    sections: &[Section],
    window: Option<Range<u64>>,
    names_size: usize,
) -> (Vec<Symbol>, &'static [u8]) {
    // Only the sections of the input have bytes yet.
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
    let mark = |name: usize, address| Symbol {
        st_name: U32::new(LE, (names_size + name) as u32),
        st_info: SymbolInfo::new(elf::STB_WEAK, elf::STT_NOTYPE),
        st_other: elf::SymbolOther(0),
        st_shndx: U16::new(LE, elf::SHN_ABS),
        st_value: U64::new(LE, address),
        st_size: U64::new(LE, 0),
    };
    (
        vec![mark(0, span.start), mark(START.len(), span.end)],
        NAMES,
    )
}
