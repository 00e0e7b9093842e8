//! Finds the functions that have neither an unwind entry nor a symbol, from what leads to them.

use std::collections::BTreeSet;
use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use rayon::prelude::*;

use super::functions::{Function, range_at};
use super::{Elf, Section};
use crate::ir::{SiteKind, bits};
use crate::x86::{self, Evidence};

/// Control flow is followed this far from each start, which keeps the search linear.
const WINDOW: u64 = 64 * 1024;

/// The extents of the functions that start in `gaps`, in order. `known` are those around them.
pub(super) fn find(file: &Elf, known: &[Function], gaps: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut pending = named_by_loader(file);
    pending.par_extend(
        known
            .par_iter()
            .flat_map_iter(|function| calls_into(file, function, gaps)),
    );
    let mut starts = BTreeSet::new();
    while let Some(start) = pending.pop() {
        if let Some(gap) = range_at(gaps, start).filter(|_| starts.insert(start)) {
            let bytes = file.bytes_in(start..gaps[gap].end.min(start + WINDOW));
            x86::calls_from(bytes, start, 0, |target| pending.push(target));
        }
    }
    let extent = |&start: &u64| {
        let gap_end = range_at(gaps, start).map_or(start, |gap| gaps[gap].end);
        start
            ..starts
                .range(start + 1..)
                .next()
                .map_or(gap_end, |&next| next.min(gap_end))
    };
    starts.iter().map(extent).collect()
}

/// The entry point, and what runs at start-up and at exit.
fn named_by_loader(file: &Elf) -> Vec<u64> {
    let hooks = file
        .dynamic_entries()
        .filter(|(_, tag, _)| matches!(*tag, elf::DT_INIT | elf::DT_FINI));
    let mut starts: Vec<u64> = hooks
        .map(|(.., address)| address)
        .chain([file.entry()])
        .collect();
    let is_array = |section: &&Section| {
        matches!(
            section.kind,
            elf::SHT_INIT_ARRAY | elf::SHT_FINI_ARRAY | elf::SHT_PREINIT_ARRAY
        )
    };
    let arrays: Vec<&Section> = file.sections.iter().filter(is_array).take(8).collect();
    starts.extend(
        arrays
            .iter()
            .flat_map(|array| array.data.as_chunks().0)
            .copied()
            .map(u64::from_le_bytes),
    );
    let tables = file
        .sections
        .iter()
        .filter(|section| section.kind == elf::SHT_RELA && section.is_loaded());
    for entry in tables.flat_map(Section::records::<Rela64<LE>>) {
        let is_in_array = || {
            arrays
                .iter()
                .any(|array| array.range().contains(&entry.r_offset.get(LE)))
        };
        match entry.r_type(LE, false) {
            elf::R_X86_64_RELATIVE if !is_in_array() => {}
            elf::R_X86_64_RELATIVE | elf::R_X86_64_IRELATIVE => {
                starts.push(entry.r_addend.get(LE) as u64)
            }
            _ => {}
        }
    }
    starts
}

/// Where the function's calls and tail calls lead into `gaps`. It is decoded only if some might.
fn calls_into(file: &Elf, function: &Function, gaps: &[Range<u64>]) -> Vec<u64> {
    let bytes = file.bytes_in(function.range());
    let mut might = false;
    x86::possible_calls(bytes, function.address, |target| {
        might |= range_at(gaps, target).is_some()
    });
    let mut sites = Vec::new();
    let evidence = Evidence {
        fields: &[],
        suspects: 0..0,
    };
    if !might
        || !x86::scan(
            bytes,
            function.address,
            &evidence,
            &mut sites,
            &mut vec![0; bits::words_for(bytes.len())],
        )
    {
        return Vec::new();
    }
    let calls = sites
        .iter()
        .filter(|site| matches!(site.kind, SiteKind::Call | SiteKind::Jump) && site.is_wide());
    calls
        .map(|site| site.target(function.address))
        .filter(|&target| target != function.end() && range_at(gaps, target).is_some())
        .collect()
}
