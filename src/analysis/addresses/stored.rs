//! The code addresses that data holds, looked up by the *place* (the address) that holds them.
//!
//! A walk asks this when the program loads from a variable or a table. It starts with what the file
//! and its dynamic relocations store, and grows as walks see the program store more. In a
//! fixed-address file, any aligned word that looks like a code address counts.

use std::ops::Range;

use hashbrown::HashSet;
use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use object::read::elf::RelrIterator;
use rayon::prelude::*;

use super::facts::{AddressOrigin, FollowedAddress};
use crate::binary::{ADDRESS_LIMIT, Input, Section, SymbolFacts};
use crate::isa::RelocationKind;

/// Data is looked up in lines of `1 << LINE_SHIFT` bytes. A pointer to data counts as a pointer to
/// a table if a code address is stored in the same line or the next.
const LINE_SHIFT: u32 = 6;
/// A table of structures has a code address at least this often.
const WIDEST_STRIDE: u64 = 128;
/// No more entries of one table are followed.
const ENTRY_LIMIT: usize = 4096;

/// A set of places, for asking quickly whether one lies near an address. It holds the number of
/// each place's line, and of the line before.
#[derive(Default)]
pub(super) struct PlaceSet(HashSet<u64>);

impl PlaceSet {
    fn of(places: impl Iterator<Item = u64>) -> Self {
        let mut previous = None;
        let lines = places.map(|place| place >> LINE_SHIFT);
        let lines = lines.filter(|&line| previous.replace(line) != Some(line));
        Self(lines.flat_map(|it| [it.wrapping_sub(1), it]).collect())
    }

    /// A range that holds every address that is near a place. The made-up addresses of heap objects
    /// are left out.
    pub(super) fn span(&self) -> Range<u64> {
        let real = || {
            self.0
                .iter()
                .filter(|&&line| line < ADDRESS_LIMIT >> LINE_SHIFT)
        };
        real().min().map_or(0, |it| it << LINE_SHIFT)
            ..real().max().map_or(0, |it| (it + 1) << LINE_SHIFT)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a place lies in the same line as `address`, or in the next.
    #[inline]
    pub(super) fn is_near(&self, address: u64) -> bool {
        self.0.contains(&(address >> LINE_SHIFT))
    }
}

/// What is known to be stored where.
pub(in crate::analysis) struct StoredAddresses {
    /// Each place that holds a code address when the program starts, with that address. Sorted.
    initial: Vec<(u64, FollowedAddress)>,
    /// The few places and values that were added later, sorted: GOT slots that lead to tables, and
    /// what walks saw stored. A variable that is assigned in several places has several values.
    added: Vec<(u64, FollowedAddress)>,
    /// The places that hold a code address, or a GOT slot's pointer to a table, when the program
    /// starts.
    pub(super) initial_places: PlaceSet,
    /// Each GOT slot that leads to a variable, and that variable. Sorted.
    variables: Vec<(u64, u64)>,
    /// Sorted addresses that linker symbols give to the program: the start and the end of the
    /// image, and the end of each section of code.
    boundaries: Vec<u64>,
}

impl StoredAddresses {
    pub(in crate::analysis) fn collect(input: &Input) -> Self {
        let mut stored = Self {
            initial: Vec::new(),
            added: Vec::new(),
            initial_places: PlaceSet::default(),
            variables: slots_of_variables(input),
            boundaries: boundaries(input),
        };
        let is_wanted = |address| input.functions.is_code(address) || stored.is_boundary(address);
        let loaded = input.file.sections.par_iter().filter(|it| it.is_loaded());
        let of_sections = loaded.flat_map(|section| words_of(input, section, &is_wanted));
        let value = |(place, address)| (place, FollowedAddress::of(AddressOrigin::Code(address)));
        let mut values: Vec<_> = of_sections.map(value).collect();
        values.par_sort_unstable();
        let lines = PlaceSet::of(values.iter().map(|it| it.0));
        let tables = stored.variables.iter().filter(|it| lines.is_near(it.1));
        let slots = tables
            .map(|&(slot, table)| (slot, FollowedAddress::of(AddressOrigin::Table(table))))
            .collect();
        (stored.initial, stored.initial_places) = (values, lines);
        let of_slots = stored.add(slots);
        stored.initial_places.0.extend(of_slots.0);
        stored
    }

    /// Adds pairs of a place and a value that is stored there, and returns the set of those places.
    pub(super) fn add(&mut self, mut values: Vec<(u64, FollowedAddress)>) -> PlaceSet {
        values.sort_unstable();
        let lines = PlaceSet::of(values.iter().map(|it| it.0));
        self.added.append(&mut values);
        self.added.sort_unstable();
        lines
    }

    /// Whether a linker symbol such as `etext`, `end` or `__stop_NAME` may give the program
    /// `address`.
    #[inline]
    pub(super) fn is_boundary(&self, address: u64) -> bool {
        self.boundaries.binary_search(&address).is_ok()
    }

    /// The places that hold one of the `functions` as the program starts, or are assigned it.
    pub(super) fn places_of(&self, functions: &HashSet<u64>) -> Vec<u64> {
        let holds = |it: &&(u64, FollowedAddress)| {
            it.1.origin
                .code_address()
                .is_some_and(|it| functions.contains(&it))
        };
        self.initial
            .iter()
            .chain(&self.added)
            .filter(holds)
            .map(|it| it.0)
            .collect()
    }

    /// The variable whose address the GOT holds at `slot`.
    pub(super) fn variable_behind(&self, slot: u64) -> Option<u64> {
        let index = self.variables.binary_search_by_key(&slot, |it| it.0).ok()?;
        Some(self.variables[index].1)
    }

    /// The values that `place` may hold.
    pub(super) fn at(&self, place: u64) -> impl Iterator<Item = FollowedAddress> {
        let same = self
            .lists_from(place)
            .flat_map(move |later| later.iter().take_while(move |it| it.0 == place));
        same.map(|it| it.1)
    }

    /// The code addresses in the table that starts at the start of `room`. The table ends with
    /// `room`, or at the first long stretch without a code address.
    pub(super) fn entries(&self, room: Range<u64>) -> impl Iterator<Item = u64> {
        let near = self.lists_from(room.start).flat_map(move |later| {
            let (mut last, end) = (room.start, room.end);
            let inside = later
                .iter()
                .take(ENTRY_LIMIT)
                .take_while(move |it| it.0 < end);
            inside.take_while(move |it| it.0 - std::mem::replace(&mut last, it.0) <= WIDEST_STRIDE)
        });
        near.filter_map(|it| it.1.origin.code_address())
    }

    /// The rest of `initial` and of `added`, from `place` on.
    fn lists_from(&self, place: u64) -> impl Iterator<Item = &[(u64, FollowedAddress)]> {
        let lists = [&self.initial, &self.added].into_iter();
        lists.map(move |list| &list[list.partition_point(|it| it.0 < place)..])
    }
}

fn boundaries(input: &Input) -> Vec<u64> {
    let sections = || input.file.sections.iter().filter(|it| it.is_loaded());
    let code_ends = input.functions.code.iter().map(|range| range.end);
    let executable = sections().filter(|it| it.is_executable());
    let text_end = executable.map(|it| it.range().end).max();
    // Where data follows at once, the address is far more likely that of the data.
    let starts_data = |address| sections().any(|it| it.address == address && !it.is_executable());
    let ends = code_ends.chain(text_end).filter(|&end| !starts_data(end));
    let mut all: Vec<u64> = ends
        .chain([input.file.loads[0].address, input.file.memory_end()])
        .collect();
    all.sort_unstable();
    all
}

/// The wanted addresses that `section` holds or has the loader store, as pairs of a place and an
/// address.
fn words_of(
    input: &Input,
    section: &Section,
    is_wanted: &(impl Fn(u64) -> bool + Sync),
) -> Vec<(u64, u64)> {
    let file = &input.file;
    let is_kept = |&(_, address): &(u64, u64)| address != 0 && is_wanted(address);
    if section.kind == elf::SHT_RELA {
        let entries = section.records::<Rela64<LE>>().par_iter();
        let words = entries
            .filter_map(|entry| Some((entry.r_offset.get(LE), relocated_address(input, entry)?)));
        words.filter(|it| is_wanted(it.1)).collect()
    } else if section.kind == elf::SHT_RELR {
        let places = RelrIterator::<elf::FileHeader64<LE>>::new(LE, section.records());
        let words = places.filter_map(|place| Some((place, file.read_u64(place)?)));
        words.filter(is_kept).collect()
    } else if section.kind == elf::SHT_PROGBITS
        && !section.is_executable()
        && !file.is_position_independent()
    {
        let start = section.address.next_multiple_of(8);
        let words = file.bytes_in(start..section.range().end).as_chunks().0;
        let words = (words.par_iter().enumerate())
            .map(|(index, word)| (start + 8 * index as u64, u64::from_le_bytes(*word)));
        words.filter(is_kept).collect()
    } else {
        Vec::new()
    }
}

/// The address in this file that a dynamic relocation stores, unless another file interposes.
pub(super) fn relocated_address(input: &Input, entry: &Rela64<LE>) -> Option<u64> {
    let addend = entry.r_addend.get(LE);
    match input.file.relocation_kind(entry) {
        RelocationKind::Relative => Some(addend as u64),
        RelocationKind::Absolute64 | RelocationKind::GlobalData | RelocationKind::JumpSlot => {
            let symbol = (input.dynamic_symbols.symbols).get(entry.r_sym(LE, false) as usize)?;
            (symbol.names_an_address() && symbol.st_info.st_type() != elf::STT_GNU_IFUNC)
                .then(|| symbol.value().wrapping_add_signed(addend))
        }
        _ => None,
    }
}

/// The GOT slots that hold the address of a variable of this file, with that address. Sorted.
fn slots_of_variables(input: &Input) -> Vec<(u64, u64)> {
    // The entries of a vtable are only ever called.
    let names_vtable = |entry: &Rela64<LE>| {
        let table = &input.dynamic_symbols;
        let symbol = table.symbols.get(entry.r_sym(LE, false) as usize);
        symbol.is_some_and(|it| table.name(it).starts_with(b"_ZTV"))
    };
    let slots = super::callees::got_relocations(input).into_iter();
    let slots = slots.filter_map(|entry| {
        let address = relocated_address(input, entry).filter(|&it| !input.functions.is_code(it))?;
        (!names_vtable(entry)).then_some((entry.r_offset.get(LE), address))
    });
    let mut slots: Vec<_> = slots.collect();
    slots.sort_unstable();
    slots
}
