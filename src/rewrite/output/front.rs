//! Finds a place for the longer table of program headers.
//!
//! The best is right after the ELF header, where every tool expects the table. The sections there
//! make way if only headers name them. A table that finds no room gets a segment of its own.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf;

use super::Addressed;
use crate::binary::{Elf, Section, Segment, headers_size};

/// Linux maps nothing below this by default.
const LOWEST_MAPPING: u64 = 0x1_0000;

/// A section that leaves its place.
#[derive(Clone, Copy)]
pub(crate) struct Displaced {
    pub(crate) index: usize,
    /// Its new address; for one that goes to the new segment, an offset from where those start.
    pub(crate) address: u64,
}

/// More bytes for a table that only `.dynamic` names. It moves to the new segment to take them.
#[derive(Clone, Default)]
pub(crate) struct Extension {
    pub(crate) section: usize,
    /// How many of the table's last bytes the tail replaces.
    pub(crate) replaced: u64,
    pub(crate) tail: Vec<u8>,
    /// How many of the tail's last bytes lie past the section, where only the loader reads them.
    pub(crate) unlisted: u64,
    /// The new `sh_info`.
    pub(crate) info: u32,
}

impl Extension {
    /// The table's size with the tail.
    pub(super) fn size(&self, file: &Elf) -> u64 {
        file.sections[self.section].size - self.replaced + self.tail.len() as u64
    }
}

/// Where the output's program headers lie.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum TablePlace {
    #[default]
    AfterHeader,
    /// After a new ELF header, in a page below the first segment. All file offsets grow by a page.
    AddedPage,
    /// In the last segment, which holds nothing else.
    OwnSegment,
}

#[derive(Default)]
pub(super) struct Front {
    pub(super) table: TablePlace,
    /// Small sections that move up behind the headers: tools look for them in the first page.
    pub(super) slid: Vec<Displaced>,
    /// Sections that move to the new read-only segment.
    pub(super) evicted: Vec<Displaced>,
    pub(super) evicted_size: u64,
    pub(super) extensions: Vec<Extension>,
    /// The input's bytes are carried over from this address on.
    pub(super) kept_from: u64,
    /// What the evicted sections leave free below that.
    pub(super) vacated: Range<u64>,
    /// Whether a section must cover what is vacated, to keep it from strip or patchelf.
    pub(super) is_padded: bool,
}

impl Front {
    pub(super) fn plan(file: &Elf, extra_headers: usize, addressed: Addressed) -> Self {
        let first = &file.loads[0];
        let size = headers_size(file.segments.len() + extra_headers);
        let untouched = |table| Self {
            table,
            kept_from: first.address,
            ..Self::default()
        };
        if first.offset != 0 {
            // Headers that were not loaded need only room in the file.
            let old_table = file.header.e_phoff.get(LE);
            let is_clear =
                |load: &Segment| load.file_size == 0 || size.max(old_table + 1) <= load.offset;
            return untouched(match file.loads.iter().all(is_clear) {
                true => TablePlace::AfterHeader,
                false => TablePlace::OwnSegment,
            });
        }
        let table_end = first.address + size;
        let displaced = |slides| {
            let least_ends = [table_end + room_for_patchelf(file), table_end].into_iter();
            let mut fronts = least_ends.filter_map(|end| displace(file, table_end, end, slides));
            fronts.find(|front| {
                let mut sections =
                    Vec::from_iter(front.displaced().map(|it| &file.sections[it.index]));
                sections.sort_by_key(|section| section.address);
                !addressed.any_of(&sections)
            })
        };
        // The added page leaves the old ELF header where it no longer starts the file. The C
        // library of a static program names the header too, but only to find the program headers.
        let added_page = || {
            let is_possible = !file.is_position_independent()
                && first.address >= LOWEST_MAPPING + file.isa.page_size
                && size < file.isa.page_size
                && !(is_dynamic(file) && addressed.file_header());
            is_possible.then(|| untouched(TablePlace::AddedPage))
        };
        displaced(true)
            .or_else(added_page)
            .or_else(|| displaced(false))
            .unwrap_or_else(|| untouched(TablePlace::OwnSegment))
    }

    /// Evicts the tables that grow, each with room for its tail.
    pub(super) fn extend(&mut self, file: &Elf, extensions: &[Extension]) {
        self.extensions = extensions.to_vec();
        let grows = |index| extensions.iter().any(|it| it.section == index);
        self.evicted.retain(|it| !grows(it.index));
        let last = self.evicted.last();
        self.evicted_size = last.map_or(0, |it| it.address + file.sections[it.index].size);
        for extension in extensions {
            let old = &file.sections[extension.section];
            let address = self
                .evicted_size
                .next_multiple_of(old.alignment.min(file.isa.page_size));
            self.evicted.push(Displaced {
                index: extension.section,
                address,
            });
            self.evicted_size = address + extension.size(file);
        }
    }

    pub(super) fn extension_of(&self, index: usize) -> Option<&Extension> {
        self.extensions.iter().find(|it| it.section == index)
    }

    /// Whether an evicted section also stays where it was, for whoever holds its address.
    pub(super) fn leaves_copy(&self, section: &Section) -> bool {
        section.address >= self.kept_from
    }

    /// Fixes the addresses of the evicted sections, and returns where they end.
    pub(super) fn place_evicted(&mut self, start: u64) -> u64 {
        self.evicted
            .iter_mut()
            .for_each(|section| section.address += start);
        start + self.evicted_size
    }

    pub(super) fn displaced(&self) -> impl Iterator<Item = &Displaced> {
        self.slid.iter().chain(&self.evicted)
    }
}

fn is_dynamic(file: &Elf) -> bool {
    file.dynamic_entries().next().is_some()
}

/// How much should be free or slid after the program headers. patchelf makes room there for one of
/// its own, and one for each note, by moving the sections that are listed first, even code.
fn room_for_patchelf(file: &Elf) -> u64 {
    let notes = file.sections.iter().filter(|it| it.kind == elf::SHT_NOTE);
    // The output has up to three more notes, and the ELF header's size serves as a margin.
    match is_dynamic(file) {
        true => headers_size(notes.count() + 4),
        false => 0,
    }
}

/// Moves sections, first to last, until the headers and whatever slides fit before the next one,
/// which must not start before `least_end`.
fn displace(file: &Elf, table_end: u64, least_end: u64, slides: bool) -> Option<Front> {
    let first = &file.loads[0];
    let mut order: Vec<usize> = (0..file.sections.len())
        .filter(|&index| {
            let section = &file.sections[index];
            section.is_loaded()
                && !section.data.is_empty()
                && first.stored().contains(&section.address)
        })
        .collect();
    order.sort_by_key(|&index| file.sections[index].address);
    let shares_segment = |&a: &usize, &b: &usize| {
        covering(file, &file.sections[a])
            .any(|segment| segment.stored().contains(&file.sections[b].address))
    };
    // In a fixed-address file, patchelf puts `.dynamic` into any free space before the first
    // section of program data, although that is read-only. So there must be such a section here.
    let stops_patchelf = is_dynamic(file) && !file.is_position_independent();
    let mut front = Front {
        is_padded: stops_patchelf,
        ..Front::default()
    };
    let padding = u64::from(stops_patchelf);
    let mut needed = table_end;
    for group in order.chunk_by(shares_segment) {
        let sections = || group.iter().map(|&index| &file.sections[index]);
        let (start, end) = (
            file.sections[group[0]].address,
            sections().next_back()?.range().end,
        );
        if least_end.max(needed + padding) <= start {
            return Some(Front {
                kept_from: start,
                vacated: needed..start,
                ..front
            });
        }
        let is_named_by_header =
            sections().all(|section| section.kind == elf::SHT_NOTE || section.name == b".interp");
        let is_table = |it| is_named_by_dynamic(file, it) || is_superseded(file, it);
        if !is_named_by_header && !sections().all(is_table) {
            return None;
        }
        let (list, cursor) = if is_named_by_header && slides {
            (&mut front.slid, &mut needed)
        } else {
            (&mut front.evicted, &mut front.evicted_size)
        };
        let alignment = sections()
            .map(|section| section.alignment)
            .max()
            .filter(|&it| it <= file.isa.page_size)?;
        // The group moves as one, and each member keeps its alignment.
        let new_start = *cursor + start.wrapping_sub(*cursor) % alignment;
        list.extend(group.iter().map(|&index| Displaced {
            index,
            address: new_start + (file.sections[index].address - start),
        }));
        *cursor = new_start + (end - start);
    }
    // All of the segment has moved, and it may grow into the rest of its page.
    let end = least_end.max(needed + padding).max(first.stored().end);
    let is_free = |load: &Segment| end <= load.address & !(file.isa.page_size - 1);
    let is_followed = file.loads.get(1).is_some_and(is_free);
    let fits = end == first.stored().end || (first.file_size == first.memory_size && is_followed);
    fits.then_some(Front {
        kept_from: end,
        vacated: needed..end,
        is_padded: true,
        ..front
    })
}

/// The segments, other than loads, that hold `section`.
fn covering<'a>(file: &'a Elf, section: &'a Section) -> impl Iterator<Item = &'a Segment> {
    file.segments
        .iter()
        .filter(|it| it.kind != elf::PT_LOAD && it.stored().contains(&section.address))
}

/// Whether a `.dynamic` entry with this tag holds the address of a table that may move.
pub(super) fn is_table_tag(tag: elf::DynamicTag) -> bool {
    matches!(
        tag,
        elf::DT_HASH
            | elf::DT_GNU_HASH
            | elf::DT_SYMTAB
            | elf::DT_STRTAB
            | elf::DT_VERSYM
            | elf::DT_VERDEF
            | elf::DT_VERNEED
            | elf::DT_RELA
            | elf::DT_JMPREL
            | elf::DT_RELR
    )
}

/// A library's old unwind tables are found only through a header, which will name the new ones.
fn is_superseded(file: &Elf, section: &Section) -> bool {
    file.is_position_independent() && matches!(section.name, b".eh_frame" | b".eh_frame_hdr")
}

fn is_named_by_dynamic(file: &Elf, section: &Section) -> bool {
    let value = |tag| Some(file.dynamic_entry(tag)?.1);
    // Some linkers let `DT_RELA` span `.rela.plt` as well, which ties the two together.
    let is_tied = section.kind == elf::SHT_RELA
        && value(elf::DT_RELA)
            .zip(value(elf::DT_RELASZ))
            .is_some_and(|(start, size)| {
                let all = start..start.saturating_add(size);
                all.contains(&section.address) && all != section.range()
            });
    !is_tied
        && covering(file, section).next().is_none()
        && file
            .dynamic_entries()
            .any(|(_, tag, value)| is_table_tag(tag) && value == section.address)
}
