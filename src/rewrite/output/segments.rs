//! Builds the output's program headers, and translates output addresses to file offsets.

use std::ops::Range;

use anyhow::Result;
use object::elf::{self, ProgramFlags, ProgramType};

use super::offsets::{self, OffsetShifts};
use super::program_header_plan::{ProgramHeaderLocation, ProgramHeaderPlan};
use crate::binary::{Elf, Section, Segment, headers_size};

/// A shorter gap between segments is not worth leaving as a hole in the file.
const SMALLEST_HOLE: u64 = 64 << 10;

pub(super) struct OutputSegments {
    pub(super) headers: Vec<Segment>,
    /// The file offset of the program headers (`e_phoff`).
    pub(super) table_offset: u64,
    /// The `PT_LOAD` headers, by address.
    loads: Vec<Segment>,
    shifts: OffsetShifts,
}

/// A new section that needs a program header of its own, such as `PT_GNU_EH_FRAME` or `PT_NOTE`.
pub(super) struct SectionWithSegment<'a> {
    pub(super) kind: ProgramType,
    pub(super) section: &'a Section<'a>,
}

fn permissions(section: &Section) -> ProgramFlags {
    let allow = |flag, permission: ProgramFlags| if section.has(flag) { permission.0 } else { 0 };
    ProgramFlags(
        elf::PF_R.0 | allow(elf::SHF_WRITE, elf::PF_W) | allow(elf::SHF_EXECINSTR, elf::PF_X),
    )
}

/// A program header that covers exactly `section`.
fn program_header(kind: ProgramType, section: &Section, offset: u64) -> Segment {
    Segment {
        kind,
        flags: permissions(section),
        offset,
        address: section.address,
        physical_address: section.address,
        file_size: if section.kind == elf::SHT_NOBITS {
            0
        } else {
            section.size
        },
        memory_size: section.size,
        alignment: section.alignment,
    }
}

/// The segment that loads `sections`, as yet without an offset.
fn load_of(sections: &[Section], page_size: u64) -> Segment {
    let mut load = Segment {
        alignment: sections[0].alignment.max(page_size),
        ..program_header(elf::PT_LOAD, &sections[0], 0)
    };
    for section in sections {
        load.memory_size = section.range().end - load.address;
        if section.kind != elf::SHT_NOBITS {
            load.file_size = load.memory_size;
        }
    }
    load
}

impl OutputSegments {
    /// Starts from the input's program headers, and adds a `PT_LOAD` for each run of `added`
    /// sections that have the same permissions.
    ///
    /// `added` are the sections above the input's memory, by address; each change of permissions
    /// among them must fall on a new page. The pages of `cut` are left out of the file.
    /// `header_section` is the section that covers the program headers, if they get a segment of
    /// their own.
    pub(super) fn build(
        file: &Elf,
        header_plan: &ProgramHeaderPlan,
        cut: Option<Range<u64>>,
        added: &[Section],
        with_segment: &[SectionWithSegment],
        header_section: Option<&Section>,
    ) -> Result<Self> {
        let page_size = file.isa.page_size;
        let (mut headers, mut shifts) = (file.segments.clone(), OffsetShifts::default());
        // With less than page alignment, as `ld -N` gives, strip may move a segment to an offset at
        // which it cannot be mapped.
        let is_mappable = |it: &Segment| it.address.abs_diff(it.offset).is_multiple_of(page_size);
        for load in headers
            .iter_mut()
            .filter(|it| it.kind == elf::PT_LOAD && is_mappable(it))
        {
            load.alignment = load.alignment.max(page_size);
        }
        let first = file.loads[0];
        // The first segment may have to grow to hold the program headers.
        if header_plan.kept_from > first.stored().end {
            shifts.store_bytes(
                &mut headers,
                first.address,
                header_plan.kept_from - first.address,
                page_size,
            );
        }
        if header_plan.location == ProgramHeaderLocation::AddedPage {
            add_page(&mut headers, &mut shifts, first.address, page_size);
        }
        if let Some(pages) = cut {
            cut_out(&mut headers, &mut shifts, pages);
        }
        // Linux before 6.7 clears memory only after the last segment of a program interpreter. The
        // input's `.bss` is no longer last, so its zeros are stored.
        if file.may_be_interpreter() {
            for load in file.loads.iter().filter(|it| it.file_size < it.memory_size) {
                shifts.store_bytes(&mut headers, load.address, load.memory_size, page_size);
            }
        }
        let runs = added.chunk_by(|a, b| permissions(a) == permissions(b));
        let mut new_loads: Vec<Segment> = runs.map(|run| load_of(run, page_size)).collect();
        if let Some((table, before)) = header_section.zip(added.last()) {
            let address = before.range().end;
            new_loads.push(load_of(
                &[Section {
                    address,
                    size: table.range().end - address,
                    ..*table
                }],
                page_size,
            ));
        }
        match header_section {
            None => offsets::place(&mut headers, &mut shifts, &mut new_loads, page_size),
            Some(_) => offsets::place_with_header_segment(&headers, &mut new_loads, page_size)?,
        }
        // ELF requires the `PT_LOAD` headers to be in order of address.
        let last_load = headers.iter().rposition(|it| it.kind == elf::PT_LOAD);
        let position = last_load.map_or(0, |it| it + 1);
        headers.splice(position..position, new_loads);
        let loads = headers.iter().filter(|header| header.kind == elf::PT_LOAD);
        let mut segments = Self {
            loads: loads.copied().collect(),
            table_offset: headers_size(0),
            headers,
            shifts,
        };
        // Headers such as `PT_INTERP` and `PT_NOTE` follow their sections.
        for moved in header_plan.displaced() {
            let (old, offset) = (
                file.sections[moved.index].address,
                segments.offset_of(moved.address),
            );
            let originals = file.segments.iter().filter(|it| it.kind != elf::PT_LOAD);
            let copies = segments
                .headers
                .iter_mut()
                .filter(|it| it.kind != elf::PT_LOAD);
            for (_, header) in originals
                .zip(copies)
                .filter(|(it, _)| it.address == old && it.file_size > 0)
            {
                (header.address, header.physical_address, header.offset) =
                    (moved.address, moved.address, offset);
            }
        }
        // A file may have many `PT_NOTE` headers, but only one of each of the other kinds.
        for &SectionWithSegment { kind, section } in with_segment {
            let header = program_header(kind, section, segments.offset_of(section.address));
            match segments
                .headers
                .iter_mut()
                .find(|it| it.kind == kind && kind != elf::PT_NOTE)
            {
                Some(existing) => *existing = header,
                None => segments.headers.push(header),
            }
        }
        if let Some(table) = header_section {
            segments.table_offset = segments.offset_of(table.address);
        }
        let (first, offset) = (segments.loads[0], segments.table_offset);
        let address = (first.address + offset).wrapping_sub(first.offset);
        let size = headers_size(segments.headers.len()) - headers_size(0);
        for header in segments
            .headers
            .iter_mut()
            .filter(|it| it.kind == elf::PT_PHDR)
        {
            *header = Segment {
                offset,
                address,
                physical_address: address,
                file_size: size,
                memory_size: size,
                ..*header
            };
        }
        Ok(segments)
    }

    /// The offset past the last loaded byte.
    pub(super) fn file_end(&self) -> u64 {
        offsets::file_end(&self.loads)
    }

    /// The long ranges of file offsets that lie between segments, in order. They need no disk
    /// space.
    pub(super) fn holes(&self) -> Vec<Range<u64>> {
        let mut stored = self.loads.clone();
        stored.retain(|load| load.file_size > 0);
        stored.sort_by_key(|load| load.offset);
        let gaps = stored
            .windows(2)
            .map(|it| it[0].offset + it[0].file_size..it[1].offset);
        gaps.filter(|gap| gap.start + SMALLEST_HOLE <= gap.end)
            .collect()
    }

    /// The last segment that starts at or before `address`, or the first if there is none.
    fn load_at(&self, address: u64) -> &Segment {
        &self.loads[self
            .loads
            .partition_point(|load| load.address <= address)
            .saturating_sub(1)]
    }

    /// The file offset of an output address. One in `.bss` gives the end of its segment's stored
    /// bytes.
    pub(super) fn offset_of(&self, address: u64) -> u64 {
        let load = self.load_at(address);
        load.offset + address.saturating_sub(load.address).min(load.file_size)
    }

    /// The output's file offset for the byte that the input has at `offset`.
    pub(super) fn new_offset(&self, offset: u64) -> u64 {
        self.shifts.apply(offset)
    }

    /// Whether the file holds the byte at `address`, which it does not for `.bss`.
    pub(super) fn is_stored(&self, address: u64) -> bool {
        self.load_at(address).stored().contains(&address)
    }
}

/// Splits a segment around the addresses `pages`, which touch neither of its ends, and leaves them
/// out of the file.
fn cut_out(headers: &mut Vec<Segment>, shifts: &mut OffsetShifts, pages: Range<u64>) {
    let holds = |it: &Segment| it.kind == elf::PT_LOAD && it.stored().contains(&pages.start);
    let Some(index) = headers.iter().position(holds) else {
        return;
    };
    let whole = headers[index];
    let (kept, skipped) = (pages.start - whole.address, pages.end - whole.address);
    (headers[index].file_size, headers[index].memory_size) = (kept, kept);
    let rest = Segment {
        offset: whole.offset + skipped,
        address: pages.end,
        physical_address: whole.physical_address.wrapping_add(skipped),
        file_size: whole.file_size - skipped,
        memory_size: whole.memory_size - skipped,
        ..whole
    };
    headers.insert(index + 1, rest);
    shifts.add(headers, rest.offset, kept as i64 - skipped as i64);
}

/// Extends the first segment downwards by a page, to hold the new headers.
fn add_page(
    headers: &mut [Segment],
    shifts: &mut OffsetShifts,
    first_address: u64,
    page_size: u64,
) {
    shifts.add(headers, 0, page_size as i64);
    for header in headers.iter_mut().filter(|it| it.kind == elf::PT_LOAD) {
        // Offsets have moved by one page, so they agree with addresses only modulo the page size.
        header.alignment = page_size;
        if header.address == first_address {
            header.offset = 0;
            header.address -= page_size;
            header.physical_address = header.physical_address.saturating_sub(page_size);
            header.file_size += page_size;
            header.memory_size += page_size;
        }
    }
}
