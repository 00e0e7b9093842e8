//! Reuses address ranges whose input bytes the output does not need, to keep the file small.
//!
//! There are two sources of such ranges. Sections that make way for the program headers leave a gap
//! (see `program_header_plan`). And under `-use-old-text` the input's `.eh_frame` and
//! `.eh_frame_hdr` are given up, because they describe code that is overwritten. Only under that
//! option do new read-only tables go into these ranges, each table as a whole and from the top
//! down:
//!
//! ```text
//! input   | .eh_frame_hdr | .eh_frame                     |
//! output  | zeros :   cut   : zeros | new .eh_frame_hdr   |
//! ```
//!
//! What no table takes is zeros, so a static program that registers its old `.eh_frame` at start-up
//! finds an empty list. If enough whole pages are unused, they are *cut* out of the file, which
//! splits their segment in two.

use std::cmp::Reverse;
use std::ops::Range;

use object::elf;
use relace_linker::{LinkError, Placement, Protection, SectionRequest, Sequential};

use super::program_header_plan::ProgramHeaderPlan;
use super::sections::{UNUSED_SECTION, loaded};
use crate::binary::{Elf, Section};
use crate::rewrite::place::reuse::OldTables;
use crate::support::ranges::without;

/// Cutting out fewer bytes than this is not worth another program header.
pub(super) const SMALLEST_CUT: u64 = 16 << 10;

/// A range of the input's addresses whose bytes are not carried over.
pub(super) struct VacatedRange {
    /// The indices of the input's sections that lay in the range. For the gap behind the program
    /// headers this is empty, and starts at the section that follows the gap.
    pub(super) replaces: Range<usize>,
    pub(super) range: Range<u64>,
    /// The part that can still take new tables. It shrinks from the top.
    free: Range<u64>,
    /// Whether a section of zeros covers what no table took.
    is_padded: bool,
    /// The output's sections in the range, by address. [`Self::claim`] fills this in.
    pub(super) sections: Vec<Section<'static>>,
}

impl VacatedRange {
    /// The gap behind the program headers, if there is one, and then a range for each run of
    /// adjacent `tables`.
    pub(super) fn find(
        file: &Elf,
        header_plan: &ProgramHeaderPlan,
        tables: Option<&OldTables>,
    ) -> Vec<Self> {
        let is_next = |it: &Section| it.is_loaded() && it.address >= header_plan.kept_from;
        let next = file.sections.iter().position(is_next);
        let behind_headers = next
            .filter(|_| !header_plan.vacated.is_empty())
            .map(|index| Self {
                replaces: index..index,
                range: header_plan.vacated.clone(),
                // The gap takes new tables only if the old tables are given up too.
                free: tables.map_or(header_plan.vacated.end, |_| header_plan.vacated.start)
                    ..header_plan.vacated.end,
                is_padded: header_plan.is_padded,
                sections: Vec::new(),
            });
        let Some(tables) = tables else {
            return behind_headers.into_iter().collect();
        };
        let mut stay = tables.sections.clone();
        stay.retain(|&index| !header_plan.displaced().any(|it| it.index == index));
        let are_adjacent = |&low: &usize, &high: &usize| {
            let (end, next) = (file.sections[low].range().end, &file.sections[high]);
            let between =
                |it: &Section| !it.data.is_empty() && (end..next.address).contains(&it.address);
            let load = file.load_at(end - 1);
            file.sections[low + 1..high]
                .iter()
                .all(|it| !it.is_loaded())
                && end <= next.address
                && load.is_some_and(|it| it.stored().contains(&next.address))
                && !file.sections.iter().any(between)
        };
        let range_of_run = |run: &[usize]| {
            let (first, last) = (run[0], run[run.len() - 1]);
            let range = file.sections[first].address..file.sections[last].range().end;
            Self {
                replaces: first..last + 1,
                free: tables.registered_end.clamp(range.start, range.end)..range.end,
                range,
                is_padded: true,
                sections: Vec::new(),
            }
        };
        // The ranges are tried from last to first, so the gap behind the headers is the last
        // choice.
        let vacated_ranges = stay.chunk_by(are_adjacent).map(range_of_run);
        behind_headers.into_iter().chain(vacated_ranges).collect()
    }

    /// Whole pages that no table took, and that can be left out of the file by cutting their
    /// segment in two. Later segments then move down by whole pages, so none may need more
    /// alignment than that.
    pub(super) fn unused_pages(&self, file: &Elf) -> Option<Range<u64>> {
        let load = file.load_at(self.range.start)?;
        let start = self
            .free
            .start
            .max(load.address + 1)
            .next_multiple_of(file.isa.page_size);
        let end =
            self.free.end.min(load.stored().end - 1) / file.isa.page_size * file.isa.page_size;
        let can_cut = !self.replaces.is_empty()
            && !load.is_writable()
            && load.file_size == load.memory_size
            && file
                .loads
                .iter()
                .all(|it| it.alignment <= file.isa.page_size);
        (can_cut && start + SMALLEST_CUT <= end).then_some(start..end)
    }

    /// Moves those of `tables` that were placed in this range to `self.sections`. Sections of zeros
    /// cover the rest, except for `cut`, so that tools which rebuild a file from its sections keep
    /// the segment whole.
    pub(super) fn claim(&mut self, tables: &mut Vec<Section<'static>>, cut: &[Range<u64>]) {
        let is_inside = |it: &mut Section| self.range.contains(&it.address);
        self.sections = tables.extract_if(.., is_inside).collect();
        if self.is_padded {
            let unused = without(self.range.start..self.free.end, cut);
            self.sections.extend(unused.map(|range| Section {
                address: range.start,
                size: range.end - range.start,
                ..loaded(UNUSED_SECTION, elf::SHT_PROGBITS, 1)
            }));
        }
        self.sections.sort_by_key(|section| section.address);
    }

    /// Allocates from the top of the free part, and returns the address.
    fn take(&mut self, request: &SectionRequest) -> Option<u64> {
        let address = self.free.end.checked_sub(request.size)? & !(request.alignment - 1);
        (address >= self.free.start).then(|| {
            self.free.end = address;
            address
        })
    }
}

/// The linker's placement for the new tables. Read-only ones try the vacated ranges, largest table
/// first. The others, and those that do not fit, are placed by `rest`, in the new segment.
pub(super) struct VacatedRangesFirst<'a> {
    pub(super) vacated_ranges: &'a mut [VacatedRange],
    pub(super) rest: Sequential,
}

impl Placement for VacatedRangesFirst<'_> {
    fn place(&mut self, requests: &[SectionRequest]) -> Result<Vec<u64>, LinkError> {
        let mut order: Vec<usize> = (0..requests.len()).collect();
        order.retain(|&it| requests[it].size > 0 && requests[it].protection == Protection::Read);
        order.sort_by_key(|&it| Reverse(requests[it].size));
        let mut addresses = vec![None; requests.len()];
        for index in order {
            addresses[index] =
                (self.vacated_ranges.iter_mut().rev()).find_map(|it| it.take(&requests[index]));
        }
        let others = requests.iter().zip(&addresses).filter(|it| it.1.is_none());
        let others: Vec<SectionRequest> = others.map(|it| *it.0).collect();
        let mut others = self.rest.place(&others)?.into_iter();
        let all = addresses.into_iter().map(|it| it.or_else(|| others.next()));
        Ok(all.flatten().collect())
    }
}
