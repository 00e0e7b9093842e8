//! Makes room for more program headers right after the ELF header, where every tool expects them.

use std::ops::Range;

use anyhow::{Result, bail};
use object::elf;

use crate::input::{Elf, Section, Segment, headers_size};
use crate::x86::PAGE_SIZE;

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
#[derive(Clone)]
pub(crate) struct Extension {
    pub(crate) section: usize,
    pub(crate) tail: Vec<u8>,
    /// The new `sh_info`.
    pub(crate) info: u32,
}

#[derive(Default)]
pub(super) struct Front {
    /// A page is added below the first segment, and all file offsets grow by it.
    pub(super) adds_page: bool,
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
}

impl Front {
    /// `lowest_reference` is the lowest address past the headers that code is known to use.
    pub(super) fn plan(
        file: &Elf,
        extra_headers: usize,
        lowest_reference: Option<u64>,
    ) -> Result<Self> {
        let first = &file.loads[0];
        if first.offset != 0 {
            bail!("its first segment does not load the ELF header");
        }
        let table_end = first.address + headers_size(file.segments.len() + extra_headers);
        let limit = lowest_reference.unwrap_or(u64::MAX);
        let can_add_page = !file.is_position_independent()
            && first.address >= LOWEST_MAPPING + PAGE_SIZE
            && table_end - first.address <= PAGE_SIZE;
        let added_page = || {
            can_add_page.then(|| Self {
                adds_page: true,
                kept_from: first.address,
                ..Self::default()
            })
        };
        match displace(file, table_end, limit, true)
            .or_else(added_page)
            .or_else(|| displace(file, table_end, limit, false))
        {
            Some(front) => Ok(front),
            None => {
                bail!("there is no room for more program headers, and nothing after them can move")
            }
        }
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
                .next_multiple_of(old.alignment.min(PAGE_SIZE));
            self.evicted.push(Displaced {
                index: extension.section,
                address,
            });
            self.evicted_size = address + old.size + extension.tail.len() as u64;
        }
    }

    pub(super) fn extension_of(&self, index: usize) -> Option<&Extension> {
        self.extensions.iter().find(|it| it.section == index)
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

/// Moves sections, first to last, until the headers and whatever slides fit before the next.
fn displace(file: &Elf, table_end: u64, limit: u64, slides: bool) -> Option<Front> {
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
    let mut front = Front::default();
    let mut needed = table_end;
    for group in order.chunk_by(shares_segment) {
        let sections = || group.iter().map(|&index| &file.sections[index]);
        let (start, end) = (
            file.sections[group[0]].address,
            sections().next_back()?.range().end,
        );
        if needed <= start {
            return Some(Front {
                kept_from: start,
                vacated: needed..start,
                ..front
            });
        }
        let is_named_by_header =
            sections().all(|section| section.kind == elf::SHT_NOTE || section.name == b".interp");
        if end > limit
            || !(is_named_by_header
                || sections().all(|section| {
                    is_named_by_dynamic(file, section) || is_superseded(file, section)
                }))
        {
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
            .filter(|&it| it <= PAGE_SIZE)?;
        // The group moves as one, and each member keeps its alignment.
        let new_start = *cursor + start.wrapping_sub(*cursor) % alignment;
        list.extend(group.iter().map(|&index| Displaced {
            index,
            address: new_start + (file.sections[index].address - start),
        }));
        *cursor = new_start + (end - start);
    }
    // All of the segment has moved, and it may grow into the rest of its page.
    let is_free = |load: &Segment| {
        needed <= load.address & !(PAGE_SIZE - 1) && needed - first.address <= load.offset
    };
    let fits = needed <= first.stored().end
        || (first.file_size == first.memory_size && file.loads[1..].iter().all(is_free));
    fits.then_some(Front {
        kept_from: needed.max(first.stored().end),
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
