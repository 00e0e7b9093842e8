//! Finds functions. Unwind entries give the extents; symbols name them and fill the holes.

use std::ops::Range;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::part_names::names_a_split_part;
use super::{ABSENT, Function, Functions, Traits, unframed};
use crate::binary::{EhFrame, Elf, Section, SymbolFacts, SymbolTable};
use crate::support::ranges::range_at;

/// Offsets within the code must fit a 32-bit displacement.
const CODE_SPAN_LIMIT: u64 = 1 << 31;

/// A symbol in the code.
#[derive(Clone, Copy)]
struct Mark {
    address: u64,
    size: u64,
    symbol: u32,
    is_function: bool,
}

pub(crate) fn discover(file: &Elf, symbols: &SymbolTable, frames: &EhFrame) -> Result<Functions> {
    let mut sections: Vec<&Section> = file
        .sections
        .iter()
        .filter(|it| holds_functions(it))
        .collect();
    sections.sort_by_key(|section| section.address);
    let code: Vec<_> = sections.iter().map(|section| section.range()).collect();
    if let (Some(first), Some(last)) = (code.first(), code.last()) {
        ensure!(
            last.end - first.start < CODE_SPAN_LIMIT,
            "its code spans more than 2 GiB"
        );
    }
    let (marks, framed) = rayon::join(|| marks(symbols, &code), || from_frames(frames, &code));
    let (mut list, inner_symbols) = merge(file, framed, &marks, &code);
    let mut gaps = find_gaps(file, &list, &code);
    // With a symbol table, what it leaves nameless is more likely data than code.
    if file.section_of_kind(object::elf::SHT_SYMTAB).is_none() && !gaps.is_empty() {
        let found = unframed::find(file, &list, &gaps);
        list.extend(
            found
                .into_iter()
                .map(|range| function(without_padding(file, range), ABSENT)),
        );
        list.sort_by_key(|function| function.address);
        gaps = find_gaps(file, &list, &code);
    }
    list.par_iter_mut().for_each(|function| {
        let section = range_at(&code, function.address).map_or(1, |it| sections[it].alignment);
        function.alignment_log = (function.address | section).trailing_zeros() as u8;
        let is_sized = function
            .symbol()
            .is_some_and(|index| symbols.symbols[index].size() > 0);
        function
            .traits
            .set(Traits::GUESSED, !is_sized && function.frame().is_none());
        let name = function
            .symbol()
            .map(|index| symbols.name(&symbols.symbols[index]));
        function
            .traits
            .set(Traits::SPLIT_PART, name.is_some_and(names_a_split_part));
    });
    Ok(Functions::new(list, code, gaps, inner_symbols))
}

/// PLTs come in too many layouts to decode, and nothing in them needs to change.
fn holds_functions(section: &Section) -> bool {
    section.is_executable() && !section.data.is_empty() && !section.is_plt()
}

/// Sorted by address; at one address, the best name for a function comes first.
fn marks(symbols: &SymbolTable, code: &[Range<u64>]) -> Vec<Mark> {
    let mut marks: Vec<Mark> = (symbols.symbols.par_iter().enumerate())
        .filter(|(_, symbol)| symbol.names_an_address() && range_at(code, symbol.value()).is_some())
        .map(|(index, symbol)| Mark {
            address: symbol.value(),
            size: symbol.size(),
            symbol: index as u32,
            is_function: symbol.is_function(),
        })
        .collect();
    marks.par_sort_unstable_by_key(|mark| {
        let is_local = symbols.symbols[mark.symbol as usize].is_local();
        (
            mark.address,
            !mark.is_function,
            !mark.size,
            is_local,
            mark.symbol,
        )
    });
    marks
}

/// Trims an extent that was only guessed from where the next thing starts.
fn without_padding(file: &Elf, range: Range<u64>) -> Range<u64> {
    range.start..range.start + file.isa.decoder.code_length(file.bytes_in(range)) as u64
}

fn function(range: Range<u64>, frame: u32) -> Function {
    let size = (range.end - range.start) as u32;
    Function {
        address: range.start,
        size,
        frame,
        symbol: ABSENT,
        traits: Traits::empty(),
        alignment_log: 0,
    }
}

fn from_frames(frames: &EhFrame, code: &[Range<u64>]) -> Vec<Function> {
    let mut list: Vec<Function> = Vec::with_capacity(frames.entries.len());
    for (index, frame) in frames.entries.iter().enumerate() {
        let Some(section) = range_at(code, frame.address) else {
            continue;
        };
        let end = frame.end().min(code[section].end);
        match list.last_mut() {
            Some(last) if last.end() > frame.address => {
                last.size = last.size.max((end - last.address) as u32);
                last.traits |= Traits::CONFLICTING_FRAMES;
            }
            _ => list.push(function(frame.address..end, index as u32)),
        }
    }
    list
}

/// Names the framed functions and adds those that only a symbol shows.
fn merge(
    file: &Elf,
    framed: Vec<Function>,
    marks: &[Mark],
    code: &[Range<u64>],
) -> (Vec<Function>, Vec<u64>) {
    let mut list: Vec<Function> = Vec::with_capacity(framed.len() + 16);
    let mut inner_symbols = Vec::new();
    let mut framed = framed.into_iter().peekable();
    let mut groups = marks
        .chunk_by(|a, b| a.address == b.address)
        .map(|it| it[0])
        .peekable();
    while let Some(mark) = groups.next() {
        list.extend(std::iter::from_fn(|| {
            framed.next_if(|it| it.address <= mark.address)
        }));
        if let Some(last) = list.last_mut().filter(|last| last.end() > mark.address) {
            if last.address == mark.address {
                last.symbol = mark.symbol;
            } else if mark.is_function {
                inner_symbols.push(mark.address);
            }
        } else if mark.is_function {
            let section_end = range_at(code, mark.address).map_or(mark.address, |it| code[it].end);
            let limit = framed
                .peek()
                .map_or(section_end, |next| next.address.min(section_end));
            let range = match mark.size {
                0 => without_padding(
                    file,
                    mark.address..groups.peek().map_or(limit, |next| next.address.min(limit)),
                ),
                size => mark.address..mark.address.saturating_add(size).min(limit),
            };
            let found = function(range, ABSENT);
            list.push(Function {
                symbol: mark.symbol,
                ..found
            });
        }
    }
    list.extend(framed);
    (list, inner_symbols)
}

fn find_gaps(file: &Elf, list: &[Function], code: &[Range<u64>]) -> Vec<Range<u64>> {
    let of_section = |section: &Range<u64>| {
        let first = list.partition_point(|it| it.address < section.start);
        let inside = &list[first..list.partition_point(|it| it.address < section.end)];
        (0..inside.len() + 1)
            .into_par_iter()
            .map(|index| {
                let start = index
                    .checked_sub(1)
                    .map_or(section.start, |it| inside[it].end());
                start..inside.get(index).map_or(section.end, |next| next.address)
            })
            .filter(|gap| !file.isa.is_padding(file.bytes_in(gap.clone())))
            .collect::<Vec<_>>()
    };
    code.iter().flat_map(of_section).collect()
}
