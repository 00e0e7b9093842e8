//! Divides the input's code into spans, each a function or the gap between two, going only by
//! symbols and FDEs.

use std::ops::Range;

use object::elf;
use rayon::prelude::*;

use super::elf_view::{ElfView, StoredSymbol, StoredSymbolFields, SymbolTableView};
use super::map::ClaimedMap;
use super::sorted::{AddressOrdered, OrderedByAddress};
use crate::formats::output_names::made_up_name;

/// A function, or the gap between two.
pub(super) struct InputCodeSpan {
    pub(super) range: Range<u64>,
    pub(super) is_function: bool,
    /// The address map has a record for some part of the span.
    pub(super) has_moved: bool,
}

impl InputCodeSpan {
    /// Whether this is a function that did not move. The map says nothing of how such a function is
    /// entered, so all of its code counts as able to run.
    pub(super) fn has_stayed(&self) -> bool {
        self.is_function && !self.has_moved
    }
}

impl OrderedByAddress for InputCodeSpan {
    #[inline]
    fn address(&self) -> u64 {
        self.range.start
    }
}

pub(super) struct InputCodeSpans<'a> {
    /// The spans cover all executable sections other than PLTs.
    pub(super) spans: AddressOrdered<InputCodeSpan>,
    /// Where FDEs end, sorted. One symbol may cover several FDEs.
    fde_ends: Vec<u64>,
    table: SymbolTableView<'a>,
    /// Function symbols, by address.
    symbols: Vec<&'a StoredSymbol>,
}

impl<'a> InputCodeSpans<'a> {
    /// `fdes` are the ranges of code that the input's FDEs cover.
    pub(super) fn find(input: &ElfView<'a>, fdes: &[Range<u64>], map: &ClaimedMap) -> Self {
        let mut table = input.symbol_table(elf::SHT_SYMTAB);
        if table.symbols.is_empty() {
            table = input.symbol_table(elf::SHT_DYNSYM);
        }
        let mut symbols: Vec<&StoredSymbol> = (table.symbols.par_iter())
            .filter(|symbol| matches!(symbol.st_info.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC))
            .filter(|symbol| symbol.names_an_address())
            .collect();
        symbols.par_sort_by_key(|symbol| symbol.value());
        let named = symbols
            .iter()
            .map(|it| it.value()..it.value().saturating_add(it.size()));
        let mut extents: Vec<_> = named.chain(fdes.iter().cloned()).collect();
        extents.par_sort_by_key(|extent| extent.start);

        let mut sections: Vec<_> = (input.sections.iter())
            .filter(|it| it.is_executable() && !it.data.is_empty())
            .filter(|it| !it.name.starts_with(b".plt") && it.name != b".iplt")
            .map(|section| section.range())
            .collect();
        sections.sort_by_key(|section| section.start);
        let mut spans = Vec::new();
        for section in sections {
            let first = extents.partition_point(|extent| extent.start < section.start);
            cut(section, &extents[first..], &mut spans);
        }
        spans.par_iter_mut().for_each(|span| {
            let mut records =
                (map.points.within(span.range.clone())).chain(map.runs.within(span.range.clone()));
            span.has_moved = records.next().is_some();
        });
        let mut fde_ends: Vec<u64> = fdes.iter().map(|fde| fde.end).collect();
        fde_ends.sort_unstable();
        Self {
            fde_ends,
            spans: AddressOrdered::new(spans),
            table,
            symbols,
        }
    }

    #[inline]
    pub(super) fn containing(&self, address: u64) -> Option<&InputCodeSpan> {
        let (span, _) = self.spans.around(address);
        span.filter(|span| address < span.range.end)
    }

    #[inline]
    pub(super) fn is_code(&self, address: u64) -> bool {
        self.containing(address).is_some()
    }

    pub(super) fn starts_span(&self, address: u64) -> bool {
        self.spans.at(address).next().is_some()
    }

    pub(super) fn ends_fde(&self, address: u64) -> bool {
        self.fde_ends.binary_search(&address).is_ok()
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

/// Cuts a section into spans at the sorted `extents` of functions. Extents that overlap become one
/// function.
fn cut(section: Range<u64>, extents: &[Range<u64>], spans: &mut Vec<InputCodeSpan>) {
    let mut add = |range: Range<u64>, is_function| {
        spans.extend((!range.is_empty()).then_some(InputCodeSpan {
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
