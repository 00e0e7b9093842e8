//! The rules that loaders, unwinders and tools such as strip rely on.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};
use object::LittleEndian as LE;
use object::elf;

use super::findings::{Findings, Place};
use super::frames::Entries;
use crate::binary::unwind::sframe;
use crate::binary::{Elf, Section, Segment, TABLE_SECTION, headers_size};
const PAGE_SIZE: u64 = 4096;

/// The rules that a file breaks, each with an address where it does.
#[derive(Default)]
struct Breaches(Vec<(&'static str, u64)>);

impl Breaches {
    fn require(&mut self, holds: bool, address: u64, otherwise: &'static str) {
        self.0.extend((!holds).then_some((otherwise, address)));
    }

    /// The program headers of `input` are not needed any more, wherever they still lie.
    fn of(file: &Elf, input: &Elf) -> Self {
        let mut breaches = Self::default();
        breaches.check_segments(file);
        breaches.check_sections(file);
        breaches.check_coverage(file, file.headers_end().max(input.headers_end()));
        breaches
    }

    fn check_segments(&mut self, file: &Elf) {
        let (table, first) = (table_of(file), &file.loads[0]);
        let covers_table = |it: &Section| {
            it.name == TABLE_SECTION && it.offset == table.start && table.end <= it.offset + it.size
        };
        self.require(
            table.start == headers_size(0) || file.sections.iter().any(covers_table),
            0,
            "the program headers neither follow the ELF header nor have a section",
        );
        // Before 5.18, Linux tells a program that they lie at this address.
        let address = (first.address + table.start).wrapping_sub(first.offset);
        self.require(
            file.load_at(address).is_some_and(|it| {
                it.offset + (address - it.address) == table.start
                    && table.end <= it.offset + it.file_size
            }),
            first.address,
            "the program headers are not loaded at their offset from the first segment",
        );
        let entry = file.load_at(file.entry());
        self.require(
            file.entry() == 0 || entry.is_some_and(is_executable),
            file.entry(),
            "the entry point is not executable",
        );
        for load in &file.loads {
            let shift = load.address.wrapping_sub(load.offset);
            self.require(
                shift % PAGE_SIZE == 0 && shift % load.alignment.max(1) == 0,
                load.address,
                "a segment's address and offset disagree modulo its alignment",
            );
            self.require(
                !(load.is_writable() && is_executable(load)),
                load.address,
                "a segment is both writable and executable",
            );
        }
        for pair in file.loads.windows(2) {
            self.require(
                pair[0].address + pair[0].memory_size <= pair[1].address / PAGE_SIZE * PAGE_SIZE,
                pair[1].address,
                "two segments share a page",
            );
        }
        for segment in file.segments.iter().filter(|it| it.file_size > 0) {
            let load = file.load_at(segment.address);
            self.require(
                load.is_some_and(|it| segment.offset == it.offset + (segment.address - it.address)),
                segment.address,
                "a program header disagrees with the segment that loads its bytes",
            );
            let starts = |wanted: fn(&Section) -> bool| {
                let mut sections = file.sections.iter().filter(|it| it.is_loaded());
                sections.any(|it| it.address == segment.address && wanted(it))
            };
            let is_placed = match segment.kind {
                elf::PT_PHDR => (segment.offset..segment.offset + segment.file_size) == table,
                elf::PT_INTERP => starts(|it| it.name == b".interp"),
                elf::PT_DYNAMIC => starts(|it| it.kind == elf::SHT_DYNAMIC),
                elf::PT_NOTE | elf::PT_GNU_PROPERTY => starts(|it| it.kind == elf::SHT_NOTE),
                elf::PT_GNU_EH_FRAME => starts(|it| it.name == b".eh_frame_hdr"),
                sframe::SEGMENT => starts(|it| it.name == b".sframe"),
                _ => true,
            };
            self.require(
                is_placed,
                segment.address,
                "a program header does not lead to what it names",
            );
        }
    }

    fn check_sections(&mut self, file: &Elf) {
        let mut previous = 0;
        for section in &file.sections {
            let address = section.address;
            self.require(
                (section.link as usize) < file.sections.len(),
                address,
                "a section is linked to one that does not exist",
            );
            if !section.is_loaded() || section.data.is_empty() {
                continue;
            }
            // GNU strip needs `.dynsym` listed before its names, wherever it lies.
            self.require(
                section.kind == elf::SHT_DYNSYM
                    || std::mem::replace(&mut previous, address) <= address,
                address,
                "the sections are not in address order",
            );
            self.require(
                address % section.alignment == 0,
                address,
                "a section is not aligned as it says",
            );
            let table = table_of(file);
            self.require(
                section.offset >= table.end
                    || section.offset + section.size <= table.start
                    || section.name == TABLE_SECTION,
                address,
                "a section overlaps the program headers",
            );
            let is_allowed = file.load_at(address).is_some_and(|load| {
                (is_executable(load) || !section.is_executable())
                    && (load.is_writable() || !section.has(elf::SHF_WRITE))
            });
            self.require(
                is_allowed,
                address,
                "a section's segment denies the access that it needs",
            );
        }
    }

    /// Tools that rebuild a file from its sections lose whatever lies between them.
    fn check_coverage(&mut self, file: &Elf, headers_end: u64) {
        let mut sections: Vec<_> = (file.sections.iter())
            .filter(|section| section.is_loaded() && !section.data.is_empty())
            .map(Section::range)
            .collect();
        sections.sort_by_key(|range| range.start);
        let mut sections = sections.into_iter().peekable();
        for load in &file.loads {
            let end = load.stored().end;
            let mut start = load.address.max(headers_end);
            while start < end {
                let next = sections.next_if(|it| it.start < end).unwrap_or(end..end);
                let is_filler = |byte: &u8| matches!(byte, 0 | 0x90 | 0xcc);
                self.require(
                    file.bytes_in(start..next.start).iter().all(is_filler),
                    start,
                    "loaded bytes lie outside all sections",
                );
                start = start.max(next.end);
            }
        }
    }
}

/// The file offsets of the program headers.
fn table_of(file: &Elf) -> Range<u64> {
    let start = file.header.e_phoff.get(LE);
    start..start.saturating_add(headers_size(file.segments.len()) - headers_size(0))
}

fn is_executable(segment: &Segment) -> bool {
    segment.flags.0 & elf::PF_X.0 != 0
}

/// Reports only the rules that the input keeps.
pub(super) fn check(input: &Elf, output: &Elf, findings: &mut Findings) {
    let excused = Breaches::of(input, input).0;
    let mut breaches = Breaches::of(output, input);
    let is_own = |rule: &str| !excused.iter().any(|it| it.0 == rule);
    breaches.0.retain(|(rule, _)| is_own(rule));
    compare_headers(input, output, &mut breaches);
    for (rule, address) in breaches.0 {
        findings.report(Place::bare(address), rule);
    }
}

/// The output's program headers, with a segment made whole again if it was cut where the input had
/// only unwind tables.
fn rejoined(input: &Elf, output: &Elf) -> Vec<Segment> {
    let mut segments = output.segments.clone();
    segments.dedup_by(|next, first| {
        let gap = first.stored().end..next.address;
        let is_in_gap =
            |it: &&Section| it.is_loaded() && it.address < gap.end && gap.start < it.range().end;
        let was_cut = [first.kind, next.kind] == [elf::PT_LOAD; 2]
            && first.flags == next.flags
            && !gap.is_empty()
            && input
                .load_at(gap.start)
                .is_some_and(|it| it.stored().contains(&gap.end))
            && (input.sections.iter().filter(is_in_gap))
                .all(|it| matches!(it.name, b".eh_frame" | b".eh_frame_hdr"));
        if was_cut {
            first.file_size = next.stored().end - first.address;
            first.memory_size = next.address + next.memory_size - first.address;
        }
        was_cut
    });
    segments
}

fn compare_headers(input: &Elf, output: &Elf, breaches: &mut Breaches) {
    breaches.require(
        input.header.e_type.get(LE) == output.header.e_type.get(LE),
        0,
        "the file's type changed",
    );
    breaches.require(
        input.payload() == output.payload(),
        0,
        "the bytes after the last section changed",
    );
    if let Some(last) = output.loads.last().filter(|_| input.may_be_interpreter()) {
        breaches.require(
            last.is_writable() || last.stored().end.is_multiple_of(PAGE_SIZE),
            last.stored().end,
            "a dynamic linker ends within a read-only page, which Linux 6.6 fails to clear",
        );
        for load in output.loads.iter().rev().skip(1) {
            breaches.require(
                load.file_size == load.memory_size,
                load.stored().end,
                "a dynamic linker has zeros before its last segment, which Linux 6.6 does not clear",
            );
        }
    }
    let segments = rejoined(input, output);
    for old in &input.segments {
        let end = |segment: &Segment| segment.address + segment.memory_size;
        let is_same = |new: &Segment| match old.kind {
            elf::PT_PHDR | elf::PT_GNU_EH_FRAME | sframe::SEGMENT => true,
            // The first may grow at either end, to hold more program headers.
            elf::PT_LOAD if old.offset == 0 && old.file_size == old.memory_size => {
                new.address <= old.address && new.stored().end >= end(old)
            }
            elf::PT_LOAD => {
                // The file may come to hold the zeros that were only implied.
                let zeros = || output.bytes_in(old.stored().end..end(old));
                new.address <= old.address
                    && end(new) == end(old)
                    && (new.stored().end == old.stored().end
                        || (new.stored().end == end(old) && zeros().iter().all(|&it| it == 0)))
            }
            elf::PT_NOTE | elf::PT_INTERP | elf::PT_GNU_PROPERTY => new.file_size == old.file_size,
            _ => (new.stored(), end(new), new.alignment) == (old.stored(), end(old), old.alignment),
        };
        let is_kept = segments.iter().any(|new| {
            new.kind == old.kind
                && (new.flags == old.flags
                    || matches!(old.kind, elf::PT_GNU_EH_FRAME | sframe::SEGMENT))
                && is_same(new)
        });
        breaches.require(
            is_kept,
            old.address,
            "one of the input's program headers is gone or changed",
        );
    }
    let is_stale =
        |it: &Section| matches!(it.kind, elf::SHT_RELA | elf::SHT_REL) && !it.is_loaded();
    breaches.require(
        !output.sections.iter().any(is_stale),
        0,
        "it keeps static relocations, which describe the old code",
    );
}

/// The table in `.eh_frame_hdr` must be sorted, and list exactly the entries of `.eh_frame`.
pub(super) fn check_search_table(output: &Elf, entries: &Entries, findings: &mut Findings) {
    let mut segments = output.segments.iter();
    let segment = segments.find(|segment| segment.kind == elf::PT_GNU_EH_FRAME);
    let outcome = match segment {
        _ if entries.list.is_empty() => Ok(()),
        Some(segment) => compare_search_table(output, segment, entries),
        None => Err(anyhow::anyhow!("no program header names it")),
    };
    if let Err(error) = outcome {
        let place = Place::bare(segment.map_or(0, |segment| segment.address));
        findings.report(place, format!(".eh_frame_hdr is wrong: {error}"));
    }
}

fn compare_search_table(output: &Elf, segment: &Segment, entries: &Entries) -> Result<()> {
    let bases = BaseAddresses::default().set_eh_frame_hdr(segment.address);
    let header = EhFrameHdr::new(output.bytes_in(segment.stored()), LittleEndian);
    let header = header.parse(&bases, 8)?;
    ensure!(
        entries.extent.contains(&header.eh_frame_ptr().direct()?),
        "it does not lead to .eh_frame"
    );
    let table = header.table().context("it has no table")?;
    let (mut rows, mut listed) = (table.iter(&bases), Vec::with_capacity(entries.list.len()));
    while let Some((code, entry)) = rows.next()? {
        listed.push((code.direct()?, entry.direct()?));
    }
    if let Some(pair) = listed.windows(2).find(|pair| pair[0].0 > pair[1].0) {
        anyhow::bail!("it is out of order at the row for {:#x}", pair[1].0);
    }
    listed.sort_unstable();
    let mut rest = &listed[..];
    for (code, offset) in &entries.list {
        let row = (code.start, entries.extent.start + *offset as u64);
        // Rows that are passed over may belong to entries that cover no code.
        while let [first, others @ ..] = rest
            && *first < row
        {
            ensure!(
                entries.empty.binary_search(first).is_ok(),
                "its row for {:#x} leads to no such entry",
                first.0
            );
            rest = others;
        }
        ensure!(
            rest.split_off_first() == Some(&row),
            "it lacks the entry for {:#x}",
            code.start
        );
    }
    Ok(())
}
