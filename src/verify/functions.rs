//! The input's functions, as far as its symbols and unwind entries say.

use std::ops::Range;

use rayon::prelude::*;

use super::map::Map;
use super::sorted::{Addressed, Sorted};
use crate::binary::{Elf, Symbol, SymbolFacts, SymbolTable, made_up_name};

/// A function, or the stretch between two.
pub(super) struct Stretch {
    pub(super) range: Range<u64>,
    pub(super) is_function: bool,
    /// Some of it is in the address map.
    pub(super) has_moved: bool,
}

impl Stretch {
    /// Nothing is known of how a function that stayed is entered, so all of it counts as live.
    pub(super) fn has_stayed(&self) -> bool {
        self.is_function && !self.has_moved
    }
}

impl Addressed for Stretch {
    #[inline]
    fn address(&self) -> u64 {
        self.range.start
    }
}

pub(super) struct Functions<'a> {
    /// They cover the executable sections other than PLTs.
    pub(super) stretches: Sorted<Stretch>,
    /// Where unwind entries end, sorted. One symbol may span several.
    frame_ends: Vec<u64>,
    table: SymbolTable<'a>,
    /// Function symbols, by address.
    symbols: Vec<&'a Symbol>,
}

impl<'a> Functions<'a> {
    /// `frames` are the ranges of the input's unwind entries.
    pub(super) fn find(input: &Elf<'a>, frames: &[Range<u64>], map: &Map) -> Self {
        let table = SymbolTable::naming(input);
        let mut symbols: Vec<&Symbol> = (table.symbols.par_iter())
            .filter(|symbol| symbol.is_function() && symbol.names_an_address())
            .collect();
        symbols.par_sort_by_key(|symbol| symbol.value());
        let named = symbols
            .iter()
            .map(|it| it.value()..it.value().saturating_add(it.size()));
        let mut extents: Vec<_> = named.chain(frames.iter().cloned()).collect();
        extents.par_sort_by_key(|extent| extent.start);

        let mut sections: Vec<_> = (input.sections.iter())
            .filter(|it| it.is_executable() && !it.data.is_empty() && !it.is_plt())
            .map(|section| section.range())
            .collect();
        sections.sort_by_key(|section| section.start);
        let mut stretches = Vec::new();
        for section in sections {
            let first = extents.partition_point(|extent| extent.start < section.start);
            cut(section, &extents[first..], &mut stretches);
        }
        stretches.par_iter_mut().for_each(|stretch| {
            let mut records = (map.points.within(stretch.range.clone()))
                .chain(map.runs.within(stretch.range.clone()));
            stretch.has_moved = records.next().is_some();
        });
        let mut frame_ends: Vec<u64> = frames.iter().map(|frame| frame.end).collect();
        frame_ends.sort_unstable();
        Self {
            frame_ends,
            stretches: Sorted::new(stretches),
            table,
            symbols,
        }
    }

    #[inline]
    pub(super) fn containing(&self, address: u64) -> Option<&Stretch> {
        let (stretch, _) = self.stretches.around(address);
        stretch.filter(|stretch| address < stretch.range.end)
    }

    #[inline]
    pub(super) fn is_code(&self, address: u64) -> bool {
        self.containing(address).is_some()
    }

    pub(super) fn starts_stretch(&self, address: u64) -> bool {
        self.stretches.at(address).next().is_some()
    }

    pub(super) fn ends_frame(&self, address: u64) -> bool {
        self.frame_ends.binary_search(&address).is_ok()
    }

    pub(super) fn name_at(&self, address: u64) -> Option<String> {
        let start = self.containing(address)?.range.start;
        let first = self.symbols.partition_point(|it| it.value() < start);
        Some(match self.symbols.get(first) {
            Some(symbol) if symbol.value() <= address => {
                String::from_utf8_lossy(self.table.name(symbol)).into()
            }
            _ => made_up_name(start),
        })
    }
}

/// Cuts a section at the sorted `extents`. Those that overlap become one function.
fn cut(section: Range<u64>, extents: &[Range<u64>], stretches: &mut Vec<Stretch>) {
    let mut add = |range: Range<u64>, is_function| {
        stretches.extend((!range.is_empty()).then_some(Stretch {
            range,
            is_function,
            has_moved: false,
        }));
    };
    let mut current = section.start..section.start;
    for extent in extents.iter().take_while(|it| it.start < section.end) {
        if extent.start >= current.end {
            add(current.clone(), true);
            add(current.end..extent.start, false);
            current = extent.start..extent.start;
        }
        current.end = current.end.max(extent.end.min(section.end));
    }
    add(current.clone(), true);
    add(current.end..section.end, false);
}
