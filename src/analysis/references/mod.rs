//! Finds the code addresses that are stored in the file, which decoding alone cannot tell from
//! numbers.
//!
//! A function can get a new address only if every copy of the old one is known. Two kinds of
//! relocation show where the copies are:
//!
//! - *Dynamic* relocations are for the loader. In a position-independent file they cover every
//!   absolute address, but no distance, such as an entry of a jump table.
//! - *Kept* relocations are the static linker's own, left in the file by `--emit-relocs`. They
//!   cover both. If they are all there, the references are *complete*. The rest of the analysis
//!   means this when it says "with relocations".
//!
//! ```text
//! lea   f(%rip), %rax     # decoding finds this, and no relocation is needed
//! mov   $f, %eax          # a field: an absolute address in an instruction
//! .quad f                 # a pointer: an absolute address in data
//! .long .L3 - .Ltable     # a distance: the relocation does not say what it counts from
//! ```
//!
//! Each reference is either recorded, so that it can be patched, or its target is *held*: marked so
//! that it keeps its old address. Distances are left to `jump_tables/`, which does one or the
//! other.
//!
//! This file reads the dynamic relocations, the GOT, the exports and the tables of known runtimes.
//! `kept_relocations.rs` reads the kept relocations, and `completeness.rs` decides whether they are
//! complete. `inner.rs` deals with references that lead past the start of a function.

mod completeness;
mod inner;
mod kept_relocations;

use std::mem::offset_of;
use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use object::read::elf::RelrIterator;
use rayon::prelude::*;

pub(super) use self::inner::{
    InnerReference, InnerUse, inner_references_in, note_possible_address, note_taken_address,
};
use super::marks::{Mark, Marks};
use crate::binary::{Input, Section, SymbolFacts};
use crate::ir::{PointerForm, StoredPointer};
use crate::isa::RelocationKind;

/// Relocations per parallel task.
pub(super) const RELOCATIONS_PER_TASK: usize = 16 * 1024;

/// Where the file stores code addresses. A *place* is the address of the stored bytes.
#[derive(Default)]
pub(crate) struct References {
    /// Whether kept relocations account for every stored address. If not, no function's address may
    /// change.
    pub(crate) are_complete: bool,
    /// Code addresses in data, sorted by place.
    pub(crate) pointers: Vec<StoredPointer>,
    /// Addresses in instructions that a relocation vouches for, sorted by place.
    fields: Vec<StoredPointer>,
    /// The stretches that hold distances to code, sorted by address.
    pub(super) distances: Vec<DistanceRun>,
}

/// Adjacent entries that each hold the distance to some code from an unknown base.
#[derive(Clone, Debug)]
pub(super) struct DistanceRun {
    pub(super) places: Range<u64>,
    pub(super) width: u8,
}

impl References {
    /// Reads all relocations, and marks the targets of those that cannot be patched.
    pub(super) fn collect(input: &Input, marks: &Marks) -> Self {
        let (mut references, loaded) = rayon::join(
            || kept_relocations::collect(input, marks),
            || loader_pointers(input, marks),
        );
        references.pointers.extend(loaded);
        references.pointers.par_sort();
        references.pointers.dedup_by_key(|pointer| pointer.place);
        references.fields.par_sort();
        references.fields.dedup_by_key(|field| field.place);

        let mut runs = std::mem::take(&mut references.distances);
        runs.par_sort_by_key(|run| run.places.start);
        runs.into_iter()
            .for_each(|run| references.add_distances(run));
        references.are_complete &= !input.file.sections.iter().any(has_unknown_relocations);
        mark_entry_points(input, marks);
        pin_listed_functions(input, marks);
        references
    }

    /// The range in which any number may be a code address, although no relocation says so. It is
    /// empty unless the file has a fixed address and lacks complete relocations.
    pub(super) fn suspects(&self, input: &Input) -> Range<u64> {
        if self.are_complete || input.file.is_position_independent() {
            0..0
        } else {
            input.functions.span.clone()
        }
    }

    /// Appends `run`, merging it with the last run if it continues that.
    fn add_distances(&mut self, run: DistanceRun) {
        match self.distances.last_mut() {
            Some(last) if last.places.end == run.places.start && last.width == run.width => {
                last.places.end = run.places.end;
            }
            _ => self.distances.push(run),
        }
    }

    /// The run that has an entry which starts exactly at `place`.
    pub(super) fn distances_at(&self, place: u64) -> Option<&DistanceRun> {
        let index = self
            .distances
            .partition_point(|run| run.places.end <= place);
        self.distances.get(index).filter(|run| {
            run.places.start <= place && (place - run.places.start).is_multiple_of(run.width.into())
        })
    }

    pub(super) fn fields_in(&self, range: Range<u64>) -> &[StoredPointer] {
        let first = self
            .fields
            .partition_point(|field| field.place < range.start);
        let count = self.fields[first..]
            .iter()
            .take_while(|it| it.place < range.end)
            .count();
        &self.fields[first..first + count]
    }
}

/// Whether `section` holds relocations in a form that is not read here: REL, dynamic CREL, or
/// Android's packing.
fn has_unknown_relocations(section: &Section) -> bool {
    // `SHT_ANDROID_REL`, `SHT_ANDROID_RELA` and `SHT_ANDROID_RELR`.
    const ANDROID: [u32; 3] = [0x6000_0001, 0x6000_0002, 0x6fff_ff00];
    section.kind == elf::SHT_REL
        || (section.kind == elf::SHT_CREL && section.is_loaded())
        || ANDROID.contains(&section.kind.0)
}

/// The code addresses that the loader reads or writes, and those that the linker put in the GOT. A
/// function that the loader writes into, by a text relocation, is marked as written.
fn loader_pointers(input: &Input, marks: &Marks) -> Vec<StoredPointer> {
    let file = &input.file;
    let stored_at = |place| code_pointer(input, place, file.read_u64(place)?);
    let mut pointers = Vec::new();
    for section in file.sections.iter().filter(|section| section.is_loaded()) {
        if section.kind == elf::SHT_RELA {
            let entries = section.records::<Rela64<LE>>().par_iter().enumerate();
            pointers.par_extend(entries.with_min_len(RELOCATIONS_PER_TASK).flat_map_iter(
                |(index, entry)| {
                    let addend_place = section.address
                        + (index * size_of::<Rela64<LE>>() + offset_of!(Rela64<LE>, r_addend))
                            as u64;
                    dynamic_relocation(input, marks, entry, addend_place)
                        .into_iter()
                        .flatten()
                },
            ));
        } else if section.kind == elf::SHT_RELR {
            for place in RelrIterator::<elf::FileHeader64<LE>>::new(LE, section.records()) {
                marks.add_at(place, Mark::WRITTEN);
                pointers.extend(stored_at(place));
            }
        } else if section.name.starts_with(b".got") && !file.is_position_independent() {
            let slots = (section.address..section.address + section.data.len() as u64).step_by(8);
            pointers.extend(slots.filter_map(stored_at));
        }
    }
    let init_and_fini = file
        .dynamic_entries()
        .filter(|(_, tag, _)| matches!(*tag, elf::DT_INIT | elf::DT_FINI));
    pointers
        .extend(init_and_fini.filter_map(|(place, _, target)| code_pointer(input, place, target)));
    // Code with a text relocation is never patched, so the address that it stores must stay.
    pointers.retain(|pointer| {
        let is_in_code = input.functions.is_code(pointer.place);
        if is_in_code {
            marks.hold(pointer.target);
        }
        !is_in_code
    });
    pointers
}

fn code_pointer(input: &Input, place: u64, target: u64) -> Option<StoredPointer> {
    input.functions.is_code(target).then_some(StoredPointer {
        place,
        target,
        form: PointerForm::Absolute64,
    })
}

/// The code pointers that `entry` accounts for: its own addend, which lies at `addend_place`, and
/// the copy of the addend that some linkers leave at the relocated place.
fn dynamic_relocation(
    input: &Input,
    marks: &Marks,
    entry: &Rela64<LE>,
    addend_place: u64,
) -> [Option<StoredPointer>; 2] {
    let (place, addend) = (entry.r_offset.get(LE), entry.r_addend.get(LE));
    marks.add_at(place, Mark::WRITTEN);
    match input.file.relocation_kind(entry) {
        RelocationKind::Relative | RelocationKind::IndirectRelative => {
            let Some(pointer) = code_pointer(input, addend_place, addend as u64) else {
                return [None; 2];
            };
            let is_copied = input.file.read_u64(place) == Some(pointer.target);
            [
                Some(pointer),
                is_copied.then_some(StoredPointer { place, ..pointer }),
            ]
        }
        _ => {
            let symbol = input
                .dynamic_symbols
                .symbols
                .get(entry.r_sym(LE, false) as usize);
            // The loader adds the addend to the symbol's value, so that distance must not change.
            if let Some(symbol) = symbol.filter(|symbol| symbol.names_an_address() && addend != 0) {
                marks.hold(symbol.value());
                marks.hold(symbol.value().wrapping_add_signed(addend));
            }
            [None; 2]
        }
    }
}

/// Marks the code that is entered from outside: exported symbols, the ELF entry point and
/// personality routines.
fn mark_entry_points(input: &Input, marks: &Marks) {
    let take = |address, is_function| match input.functions.starting_at(address) {
        Some(id) if is_function => marks.add(id, Mark::ADDRESS_TAKEN),
        _ => marks.hold(address),
    };
    let exported = input
        .dynamic_symbols
        .symbols
        .par_iter()
        .filter(|it| it.names_an_address());
    exported.for_each(|symbol| take(symbol.value(), symbol.is_function()));
    take(input.file.entry(), true);
    // The old CIEs are not patched, and a static program still searches them.
    for personality in input.eh_frame.cies.iter().filter_map(|cie| cie.personality) {
        marks.hold(personality.address);
    }
}

/// Sections through which a runtime patches or recognises particular instructions.
const INSTRUCTION_TABLES: [&[u8]; 8] = [
    b"__patchable_function_entries",
    b"__mcount_loc",
    b"xray_instr_map",
    b"__rseq_cs",
    b"__jump_table",
    b"__ex_table",
    b".llvm_stackmaps",
    b".llvm_faultmaps",
];

/// Pins every function that one of the [`INSTRUCTION_TABLES`] may name. Their layouts differ, so
/// every fourth byte is tried as the start of a distance and of an address, and the dynamic
/// relocations into the table count too.
fn pin_listed_functions(input: &Input, marks: &Marks) {
    let pin = |address| {
        let id = input
            .functions
            .at_or_after(address)
            .filter(|_| input.functions.is_code(address));
        id.into_iter()
            .for_each(|id| marks.add(id, Mark::POSITION_OBSERVED));
    };
    let sections = input
        .file
        .sections
        .iter()
        .filter(|section| section.is_loaded());
    for table in sections
        .clone()
        .filter(|section| INSTRUCTION_TABLES.contains(&section.name))
    {
        for (place, word) in (table.address..).step_by(4).zip(table.data.as_chunks().0) {
            pin(place.wrapping_add_signed(i32::from_le_bytes(*word).into()));
            input.file.read_u64(place).into_iter().for_each(pin);
        }
        let loaded = sections
            .clone()
            .filter(|it| it.kind == elf::SHT_RELA)
            .flat_map(Section::records::<Rela64<LE>>);
        for entry in loaded.filter(|entry| table.range().contains(&entry.r_offset.get(LE))) {
            let symbol = input
                .dynamic_symbols
                .symbols
                .get(entry.r_sym(LE, false) as usize);
            pin(symbol
                .map_or(0, SymbolFacts::value)
                .wrapping_add_signed(entry.r_addend.get(LE)));
        }
    }
}
