//! The output's program headers, and where each loaded byte lies in the file.

use std::ops::Range;

use object::elf::{self, ProgramFlags, ProgramType};

use super::front::Front;
use crate::input::{Elf, Section, Segment, headers_size};
use crate::x86::PAGE_SIZE;

/// A gap in the file may be one part in so many of what precedes it.
const LARGEST_GAP_SHARE: u64 = 8;

pub(super) struct Segments {
    pub(super) headers: Vec<Segment>,
    /// By address.
    loads: Vec<Segment>,
    /// The offsets that were cut out of the file.
    removed: Range<u64>,
}

/// A section that needs a program header of its own.
pub(super) struct Named<'a> {
    pub(super) kind: ProgramType,
    pub(super) section: &'a Section<'a>,
}

fn permissions(section: &Section) -> ProgramFlags {
    let allow = |flag, permission: ProgramFlags| if section.has(flag) { permission.0 } else { 0 };
    ProgramFlags(
        elf::PF_R.0 | allow(elf::SHF_WRITE, elf::PF_W) | allow(elf::SHF_EXECINSTR, elf::PF_X),
    )
}

fn describe(kind: ProgramType, section: &Section, offset: u64) -> Segment {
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

impl Segments {
    /// `added` are the sections past the input's memory, by address. Each change of permissions
    /// among them falls on a new page. The pages of `cut` are left out.
    pub(super) fn build(
        file: &Elf,
        front: &Front,
        cut: Option<Range<u64>>,
        added: &[Section],
        named: &[Named],
    ) -> Self {
        let mut headers = file.segments.clone();
        if let Some(first) = headers
            .iter_mut()
            .find(|header| header.kind == elf::PT_LOAD)
        {
            first.file_size = first.file_size.max(front.kept_from - first.address);
            first.memory_size = first.memory_size.max(first.file_size);
        }
        if front.adds_page {
            add_page(&mut headers, file.loads[0].address);
        }
        let removed = cut.and_then(|pages| cut_out(&mut headers, pages));
        let loads = headers.iter().filter(|header| header.kind == elf::PT_LOAD);
        let mut segments = Self {
            loads: loads.copied().collect(),
            headers,
            removed: removed.unwrap_or(0..0),
        };
        for sections in added.chunk_by(|a, b| permissions(a) == permissions(b)) {
            segments.add_load(sections);
        }
        for moved in front.displaced() {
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
        for &Named { kind, section } in named {
            let header = describe(kind, section, segments.offset_of(section.address));
            match segments
                .headers
                .iter_mut()
                .find(|it| it.kind == kind && kind != elf::PT_NOTE)
            {
                Some(existing) => *existing = header,
                None => segments.headers.push(header),
            }
        }
        let (address, size) = (
            segments.loads[0].address + headers_size(0),
            headers_size(segments.headers.len()) - headers_size(0),
        );
        for header in segments
            .headers
            .iter_mut()
            .filter(|it| it.kind == elf::PT_PHDR)
        {
            *header = Segment {
                offset: headers_size(0),
                address,
                physical_address: address,
                file_size: size,
                memory_size: size,
                ..*header
            };
        }
        segments
    }

    fn add_load(&mut self, sections: &[Section]) {
        let alignment = sections[0].alignment.max(PAGE_SIZE);
        let start = if sections[0].has(elf::SHF_EXECINSTR) {
            self.code_offset()
        } else {
            self.file_end()
        };
        let offset = start.next_multiple_of(alignment) + sections[0].address % alignment;
        let mut load = Segment {
            alignment,
            ..describe(elf::PT_LOAD, &sections[0], offset)
        };
        for section in sections {
            load.memory_size = section.range().end - load.address;
            if section.kind != elf::SHT_NOBITS {
                load.file_size = load.memory_size;
            }
        }
        let position = self
            .headers
            .iter()
            .rposition(|it| it.kind == elf::PT_LOAD)
            .map_or(0, |it| it + 1);
        self.headers.insert(position, load);
        self.loads.push(load);
    }

    /// perf looks symbols up by file offset, and gives those of `.bss` the offsets that they would
    /// have if they were stored. New code starts past these, unless that wastes much room.
    fn code_offset(&self) -> u64 {
        let (stored, ends) = (
            self.file_end(),
            self.loads
                .iter()
                .map(|it| it.offset.saturating_add(it.memory_size)),
        );
        ends.max()
            .filter(|&end| end <= stored + stored / LARGEST_GAP_SHARE)
            .map_or(stored, |end| end.max(stored))
    }

    /// The offset past the last loaded byte.
    pub(super) fn file_end(&self) -> u64 {
        let stored = self.loads.iter().filter(|load| load.file_size > 0);
        stored
            .map(|load| load.offset + load.file_size)
            .max()
            .unwrap_or_default()
    }

    fn load_at(&self, address: u64) -> &Segment {
        &self.loads[self
            .loads
            .partition_point(|load| load.address <= address)
            .saturating_sub(1)]
    }

    pub(super) fn offset_of(&self, address: u64) -> u64 {
        let load = self.load_at(address);
        load.offset + address.saturating_sub(load.address).min(load.file_size)
    }

    /// What an offset becomes once the cut is made.
    pub(super) fn after_cut(&self, offset: u64) -> u64 {
        after_removal(offset, &self.removed)
    }

    pub(super) fn is_stored(&self, address: u64) -> bool {
        self.load_at(address).stored().contains(&address)
    }
}

fn after_removal(offset: u64, removed: &Range<u64>) -> u64 {
    offset - (offset.clamp(removed.start, removed.end) - removed.start)
}

/// Splits a segment round `pages`, which lie well inside it, and returns their offsets.
fn cut_out(headers: &mut Vec<Segment>, pages: Range<u64>) -> Option<Range<u64>> {
    let holds = |it: &Segment| it.kind == elf::PT_LOAD && it.stored().contains(&pages.start);
    let index = headers.iter().position(holds)?;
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
    let removed = whole.offset + kept..rest.offset;
    headers
        .iter_mut()
        .for_each(|it| it.offset = after_removal(it.offset, &removed));
    Some(removed)
}

/// Extends the first segment downwards by a page, to hold the new headers.
fn add_page(headers: &mut [Segment], first_address: u64) {
    for header in headers
        .iter_mut()
        .filter(|it| it.memory_size > 0 || it.file_size > 0)
    {
        if header.kind == elf::PT_LOAD {
            // Offsets and addresses now agree only within a page.
            header.alignment = PAGE_SIZE;
        }
        if header.kind == elf::PT_LOAD && header.address == first_address {
            header.address -= PAGE_SIZE;
            header.physical_address = header.physical_address.saturating_sub(PAGE_SIZE);
            header.file_size += PAGE_SIZE;
            header.memory_size += PAGE_SIZE;
        } else {
            header.offset += PAGE_SIZE;
        }
    }
}
