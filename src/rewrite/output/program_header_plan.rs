//! Finds a place for the program header table, which grows by an entry for each new segment.
//!
//! Linkers put the table right after the ELF header and leave no space behind it. Many tools expect
//! it there, so the best choice is to move the following sections out of the way. That is possible
//! for a section that is found only through a program header or through `.dynamic`, as we rewrite
//! both:
//!
//! ```text
//! input   | ELF | phdrs | .interp .note | .gnu.hash | .dynsym ...
//! output  | ELF | phdrs      | .interp .note |      | .dynsym ...      | .gnu.hash |
//!                              slid          vacated                     evicted
//!                                                   ^ kept_from
//! ```
//!
//! The choices are tried in this order:
//!
//! 1. `.interp` and the notes *slide* up, and stay at the start of the file, where tools look for
//!    them. Tables of the dynamic linker that are in their way are *evicted* to the new read-only
//!    segment.
//! 2. A fixed-address file gains a page below its first segment, with a new ELF header and the
//!    table.
//! 3. `.interp` and the notes are evicted too.
//! 4. The table gets a segment of its own, at the end of the file.
//!
//! Code and program data never move, and neither does a section whose address the program may hold
//! (see `self_references`).

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf;

use super::SelfReferences;
use crate::binary::{Elf, Section, Segment, headers_size};

/// The usual value of `vm.mmap_min_addr`, below which Linux maps nothing.
const LOWEST_MAPPING: u64 = 0x1_0000;

/// A section of the input that gets a new address.
#[derive(Clone, Copy)]
pub(super) struct MovedSection {
    /// Its index among the input's sections.
    pub(super) index: usize,
    /// Its new address. Until [`ProgramHeaderPlan::place_evicted`] has run, an evicted section has
    /// only its offset from the first evicted section here.
    pub(super) address: u64,
}

/// Bytes to append to a table of the dynamic linker, such as `.dynsym`. The table has no space to
/// grow where it is, so it is evicted to the new read-only segment.
#[derive(Clone, Default)]
pub(crate) struct DynamicTableExtension {
    /// The table's index among the input's sections.
    pub(crate) section: usize,
    /// How many of the table's last bytes the tail replaces.
    pub(crate) replaced: u64,
    pub(crate) tail: Vec<u8>,
    /// How many of the tail's last bytes are left outside the table's section header. The dynamic
    /// linker still reads them, but tools that go by sections do not.
    pub(crate) unlisted: u64,
    /// The new `sh_info`.
    pub(crate) info: u32,
}

impl DynamicTableExtension {
    /// The table's size with the tail.
    pub(super) fn size(&self, file: &Elf) -> u64 {
        file.sections[self.section].size - self.replaced + self.tail.len() as u64
    }
}

/// Where the output's program header table lies.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ProgramHeaderLocation {
    #[default]
    AfterElfHeader,
    /// After a new ELF header, in a page below the first segment. All file offsets grow by a page.
    AddedPage,
    /// In the last segment, which holds nothing else.
    OwnSegment,
}

/// Where the program headers go, and which sections move to make that possible.
#[derive(Default)]
pub(super) struct ProgramHeaderPlan {
    pub(super) location: ProgramHeaderLocation,
    /// Sections that move to just behind the program headers.
    pub(super) slid: Vec<MovedSection>,
    /// Sections that move to the new read-only segment.
    pub(super) evicted: Vec<MovedSection>,
    /// The size of all evicted sections, with the padding between them.
    pub(super) evicted_size: u64,
    pub(super) extensions: Vec<DynamicTableExtension>,
    /// The input's bytes are carried over from this address on.
    pub(super) kept_from: u64,
    /// The addresses between the slid sections and `kept_from`, which nothing occupies any more.
    pub(super) vacated: Range<u64>,
    /// Whether a section of zeros must cover `vacated`, so that strip does not remove the space and
    /// patchelf does not fill it.
    pub(super) is_padded: bool,
}

impl ProgramHeaderPlan {
    /// Plans for a table that has `extra_headers` more entries than the input's.
    pub(super) fn plan(file: &Elf, extra_headers: usize, addressed: SelfReferences) -> Self {
        let first = &file.loads[0];
        let size = headers_size(file.segments.len() + extra_headers);
        let untouched = |location| Self {
            location,
            kept_from: first.address,
            ..Self::default()
        };
        if first.offset != 0 {
            // No segment loads the input's headers, so the new ones need space only in the file.
            let old_table = file.header.e_phoff.get(LE);
            let is_clear =
                |load: &Segment| load.file_size == 0 || size.max(old_table + 1) <= load.offset;
            return untouched(match file.loads.iter().all(is_clear) {
                true => ProgramHeaderLocation::AfterElfHeader,
                false => ProgramHeaderLocation::OwnSegment,
            });
        }
        let table_end = first.address + size;
        // Leave space for patchelf if that is possible, and otherwise do without.
        let displaced = |slides| {
            let least_ends = [table_end + space_for_patchelf(file), table_end].into_iter();
            let mut plans = least_ends.filter_map(|end| displace(file, table_end, end, slides));
            plans.find(|header_plan| {
                let mut sections =
                    Vec::from_iter(header_plan.displaced().map(|it| &file.sections[it.index]));
                sections.sort_by_key(|section| section.address);
                !addressed.any_of(&sections)
            })
        };
        // With an added page the old ELF header no longer starts the file, which could mislead a
        // program that holds its address. The C library of a static program always holds it, but
        // only to find the program headers, and `write` keeps that working.
        let added_page = || {
            let is_possible = !file.is_position_independent()
                && first.address >= LOWEST_MAPPING + file.isa.page_size
                && size < file.isa.page_size
                && !(is_dynamic(file) && addressed.file_header());
            is_possible.then(|| untouched(ProgramHeaderLocation::AddedPage))
        };
        displaced(true)
            .or_else(added_page)
            .or_else(|| displaced(false))
            .unwrap_or_else(|| untouched(ProgramHeaderLocation::OwnSegment))
    }

    /// Evicts the tables that `extensions` make longer, and reserves their new sizes.
    pub(super) fn extend(&mut self, file: &Elf, extensions: &[DynamicTableExtension]) {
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
            self.evicted.push(MovedSection {
                index: extension.section,
                address,
            });
            self.evicted_size = address + extension.size(file);
        }
    }

    pub(super) fn extension_of(&self, index: usize) -> Option<&DynamicTableExtension> {
        self.extensions.iter().find(|it| it.section == index)
    }

    /// Whether a moved section's bytes also stay at their old address. They do if it was evicted
    /// only in order to grow, since nobody has checked that the program holds no pointer to it.
    pub(super) fn leaves_copy(&self, section: &Section) -> bool {
        section.address >= self.kept_from
    }

    /// Gives the evicted sections their addresses, from `start` on, and returns where they end.
    pub(super) fn place_evicted(&mut self, start: u64) -> u64 {
        self.evicted
            .iter_mut()
            .for_each(|section| section.address += start);
        start + self.evicted_size
    }

    /// The slid sections, and then the evicted ones.
    pub(super) fn displaced(&self) -> impl Iterator<Item = &MovedSection> {
        self.slid.iter().chain(&self.evicted)
    }
}

fn is_dynamic(file: &Elf) -> bool {
    file.dynamic_entries().next().is_some()
}

/// How many bytes after the program headers should be free, or hold only slid sections.
///
/// When patchelf edits a file, it adds a program header of its own and one for each note. It makes
/// space for them by moving whichever sections come first, even if they hold code.
fn space_for_patchelf(file: &Elf) -> u64 {
    let notes = file.sections.iter().filter(|it| it.kind == elf::SHT_NOTE);
    // The output has up to three more notes, and the ELF header's size serves as a margin.
    match is_dynamic(file) {
        true => headers_size(notes.count() + 4),
        false => 0,
    }
}

/// Moves the sections of the first segment, lowest first, until there is enough space before the
/// next one. Returns `None` if that would take a section that cannot move.
///
/// The program headers end at the address `table_end`, and the first section that stays must not
/// start before `least_end`. `slides` says whether `.interp` and the notes slide or are evicted.
fn displace(file: &Elf, table_end: u64, least_end: u64, slides: bool) -> Option<ProgramHeaderPlan> {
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
    // Sections under one program header, such as the notes of a `PT_NOTE`, must move together.
    let shares_segment = |&a: &usize, &b: &usize| {
        covering(file, &file.sections[a])
            .any(|segment| segment.stored().contains(&file.sections[b].address))
    };
    // In a fixed-address file, patchelf moves `.dynamic` into any free space before the first
    // `SHT_PROGBITS` section, although that space is read-only. A padding section of at least one
    // byte stops it.
    let stops_patchelf = is_dynamic(file) && !file.is_position_independent();
    let mut header_plan = ProgramHeaderPlan {
        is_padded: stops_patchelf,
        ..ProgramHeaderPlan::default()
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
            return Some(ProgramHeaderPlan {
                kept_from: start,
                vacated: needed..start,
                ..header_plan
            });
        }
        let is_named_by_header =
            sections().all(|section| section.kind == elf::SHT_NOTE || section.name == b".interp");
        let is_table = |it| is_named_by_dynamic(file, it) || is_superseded(file, it);
        if !is_named_by_header && !sections().all(is_table) {
            return None;
        }
        let (list, cursor) = if is_named_by_header && slides {
            (&mut header_plan.slid, &mut needed)
        } else {
            (&mut header_plan.evicted, &mut header_plan.evicted_size)
        };
        let alignment = sections()
            .map(|section| section.alignment)
            .max()
            .filter(|&it| it <= file.isa.page_size)?;
        // The new start is congruent to the old one, so that each member keeps its alignment.
        let new_start = *cursor + start.wrapping_sub(*cursor) % alignment;
        list.extend(group.iter().map(|&index| MovedSection {
            index,
            address: new_start + (file.sections[index].address - start),
        }));
        *cursor = new_start + (end - start);
    }
    // Every section of the first segment has moved. If that is not enough, the segment may grow up
    // to the page where the next one starts.
    let end = least_end.max(needed + padding).max(first.stored().end);
    let is_free = |load: &Segment| end <= load.address & !(file.isa.page_size - 1);
    let is_followed = file.loads.get(1).is_some_and(is_free);
    let fits = end == first.stored().end || (first.file_size == first.memory_size && is_followed);
    fits.then_some(ProgramHeaderPlan {
        kept_from: end,
        vacated: needed..end,
        is_padded: true,
        ..header_plan
    })
}

/// The program headers, other than `PT_LOAD`, that cover `section`.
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

/// Whether `section` is an old unwind table of a position-independent file. Those are found only
/// through `PT_GNU_EH_FRAME`, which will point to the new tables.
fn is_superseded(file: &Elf, section: &Section) -> bool {
    file.is_position_independent() && matches!(section.name, b".eh_frame" | b".eh_frame_hdr")
}

/// Whether `section` is a table that can be moved by changing one entry of `.dynamic`.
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
