//! Finds which code the file's own DWARF describes. That is often only a part of the code, as when
//! a few of a program's libraries were built with `-g`. Knowing which part lets the rewrite treat
//! the rest as code without debug information.

use std::ops::Range;

use gimli::{Dwarf, EndianSlice, LittleEndian, Reader as _, SectionId};
use hashbrown::HashSet;
use object::elf::SHF_COMPRESSED;
use rayon::prelude::*;

use super::{Elf, Function, Section};

/// The address ranges that the compilation units cover.
pub(crate) struct DescribedCode {
    /// Sorted and disjoint.
    ranges: Vec<Range<u64>>,
}

impl DescribedCode {
    /// Reads the ranges of the compilation units. If that cannot be done quickly and reliably, all
    /// code counts as described.
    pub(crate) fn find(file: &Elf) -> Self {
        let everything = || std::iter::once(0..u64::MAX).collect();
        let mut ranges = match file.has_debug_sections() {
            true => unit_ranges(file).unwrap_or_else(everything),
            false => Vec::new(),
        };
        ranges.par_sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            if joins {
                last.end = last.end.max(next.end);
            }
            joins
        });
        Self { ranges }
    }

    /// Whether DWARF describes any part of `function`.
    pub(crate) fn covers(&self, function: &Function) -> bool {
        let next = self.ranges.partition_point(|it| it.end <= function.address);
        self.ranges
            .get(next)
            .is_some_and(|it| it.start < function.end())
    }
}

/// The address ranges of all compilation units. Returns `None` if the units are compressed or
/// damaged, or if `.debug_frame` or a line program may describe further code.
fn unit_ranges(file: &Elf) -> Option<Vec<Range<u64>>> {
    let is_compressed = |it: &Section| it.has(SHF_COMPRESSED) || it.name.starts_with(b".zdebug");
    if file.sections.iter().any(is_compressed) || file.section(".debug_frame").is_some() {
        return None;
    }
    let bytes = |id: SectionId| {
        EndianSlice::new(
            file.section(id.name()).map_or(&[][..], |it| it.data),
            LittleEndian,
        )
    };
    let dwarf = Dwarf::load(|id| Ok::<_, ()>(bytes(id))).ok()?;
    let (mut headers, mut rest) = (Vec::new(), dwarf.units());
    while let Some(header) = rest.next().ok()? {
        headers.push(header);
    }
    let units = headers.into_par_iter().map(|header| {
        // Before DWARF 3, a compilation unit cannot say that its code has several ranges.
        let unit = dwarf
            .unit(header)
            .ok()
            .filter(|it| it.header.version() >= 3)?;
        let (mut list, mut ranges) = (dwarf.unit_ranges(&unit).ok()?, Vec::new());
        while let Some(range) = list.next().ok()? {
            ranges.push(range.begin..range.end);
        }
        Some((unit.line_program.map(|it| it.header().offset().0), ranges))
    });
    let (programs, ranges): (Vec<_>, Vec<_>) = units.collect::<Option<_>>()?;

    // Assemblers can write a line program that no compilation unit refers to.
    let programs: HashSet<usize> = programs.into_iter().flatten().collect();
    let (all, mut rest) = (bytes(SectionId::DebugLine), bytes(SectionId::DebugLine));
    while !rest.is_empty() {
        programs.get(&(all.len() - rest.len()))?;
        let (length, _) = rest.read_initial_length().ok()?;
        rest.skip(length).ok()?;
    }
    Some(ranges.concat())
}
