//! Builds the section header table: which sections the output has, under which names and in which
//! order.
//!
//! The input's loaded sections come first, then the new loaded ones, then those that are not
//! loaded. A loaded section that a new one supersedes stays under another name. A section that is
//! not loaded is dropped if it is known to describe the old code; `metadata` supplies new versions
//! of most of those.

use std::borrow::Cow;

use object::elf::{self, SectionType, SymbolSection};

use super::SectionBody;
use super::program_header_plan::{ProgramHeaderLocation, ProgramHeaderPlan};
use super::segments::OutputSegments;
use super::vacated::VacatedRange;
use crate::binary::{Elf, INFO_SECTION, Section, Symbol, headers_size};
use crate::formats::output_names::SUPERSEDED_SECTION_PREFIX;
use crate::rewrite::warning::Warning;
use crate::support::files::OutputFile;

/// A section that is not loaded gains nothing from more alignment than this.
const LARGEST_FILE_ALIGNMENT: u64 = 4096;

/// The name that an input section gets when a new section takes its own. These are the names that
/// BOLT uses and that scripts look for.
const SUPERSEDED: [(&[u8], &[u8]); 14] = [
    (b".text", b".bolt.org.text"),
    (b".text.cold", b".bolt.org.text.cold"),
    (b".eh_frame", b".bolt.org.eh_frame"),
    (b".eh_frame_hdr", b".bolt.org.eh_frame_hdr"),
    (b".gcc_except_table", b".bolt.org.gcc_except_table"),
    (b".sframe", b".bolt.org.sframe"),
    (b".rodata", b".bolt.org.rodata"),
    (b".dynsym", b".bolt.org.dynsym"),
    (b".dynstr", b".bolt.org.dynstr"),
    (b".hash", b".bolt.org.hash"),
    (b".gnu.hash", b".bolt.org.gnu.hash"),
    (b".gnu.version", b".bolt.org.gnu.version"),
    (b".gnu.version_r", b".bolt.org.gnu.version_r"),
    (b".rela.dyn", b".bolt.org.rela.dyn"),
];
/// Covers the input's ELF header, and the rest of the page that was added below it.
const OLD_HEADER_SECTION: &[u8] = b".bolt.org.header";
/// The old copy of an evicted table that [`SUPERSEDED`] does not list.
const OLD_TABLE_SECTION: &[u8] = b".bolt.org.table";
/// Covers vacated addresses that no new table took.
pub(super) const UNUSED_SECTION: &[u8] = b".bolt.org.unused";
// Readers of the output know these sections by their prefix, so the literals must agree with it.
const _: () = assert!(matches!(SUPERSEDED_SECTION_PREFIX.as_bytes(), b".bolt.org"));

const DEBUG_PREFIXES: [&[u8]; 4] = [b".debug", b".zdebug", b".stab", b".gdb_index"];
/// Sections that a stripped file has too: links to debug files, and a compressed table of symbols.
const DEBUG_LINK_PREFIX: &[u8] = b".gnu_debug";
/// Other sections that describe the old code. They are dropped, unless a replacement is supplied.
const STALE_PREFIXES: [&[u8]; 7] = [
    b".llvm.callgraph",
    b".llvm_func_map",
    b".llvm_jump_table_sizes",
    b".pseudo_probe",
    b".llvm_bb_addr_map",
    b".stack_sizes",
    b".note.bolt_bat",
];

/// The bytes of a section that is not loaded, as chunks that are written one after another.
pub(crate) type SectionChunks<'data> = Vec<Cow<'data, [u8]>>;

/// The output's section headers, as those who write symbols need them.
#[derive(Clone, Copy)]
pub(crate) struct OutputSections<'a> {
    /// For each input section, its index in the output, or zero if it is dropped.
    pub(crate) new_indices: &'a [u16],
    pub(crate) headers: &'a [Section<'a>],
}

impl<'a> OutputSections<'a> {
    /// The index of the loaded section that holds `address`, or `SHN_UNDEF`.
    pub(crate) fn index_at(self, address: u64) -> SymbolSection {
        self.last_index_at(address, Section::is_loaded)
    }

    /// The index of the executable section that holds `address`, or `SHN_UNDEF`.
    pub(crate) fn code_index_at(self, address: u64) -> SymbolSection {
        self.last_index_at(address, Section::is_executable)
    }

    /// The search runs backwards, as it is usually for new sections, and those come last.
    fn last_index_at(
        self,
        address: u64,
        is_wanted: impl Fn(&Section<'a>) -> bool,
    ) -> SymbolSection {
        let holds = |it: &Section<'a>| is_wanted(it) && it.range().contains(&address);
        let index = self.headers.iter().rposition(holds);
        index.map_or(elf::SHN_UNDEF, |it| SymbolSection(it as u16))
    }
}

/// The contents of `.symtab` and `.strtab`.
pub(crate) struct SymtabContents<'data> {
    pub(crate) symbols: SectionChunks<'data>,
    /// The index of the first symbol that is not local.
    pub(crate) locals: u32,
    pub(crate) names: SectionChunks<'data>,
}

/// The section headers of a file that is being written, and the bytes of those sections that the
/// linker does not write.
#[derive(Default)]
pub(super) struct OutputSectionTable<'data> {
    pub(super) headers: Vec<Section<'data>>,
    /// For each input section, its index in the output, or zero if it is dropped.
    pub(super) indices: Vec<u16>,
    /// The sections that are not loaded, each with its index in `headers`. Sorted by that index.
    pub(super) contents: Vec<(usize, SectionChunks<'data>)>,
    /// The bytes of those sections in `contents` that came as a [`SectionBody`], and so have no
    /// chunks there. Sorted likewise.
    pub(super) bodies: Vec<(usize, SectionBody<'data>)>,
}

/// Whether `section` is not loaded, and has a name that starts with one of `prefixes`.
fn has_prefix(section: &Section, prefixes: &[&[u8]]) -> bool {
    !section.is_loaded()
        && prefixes
            .iter()
            .any(|prefix| section.name.starts_with(prefix))
}

/// Whether a section that is not loaded is copied to the output. Symbol tables, kept relocations
/// and descriptions of the old code are not.
fn is_carried_over(file: &Elf, section: &Section) -> bool {
    let is_rebuilt = match section.kind {
        elf::SHT_STRTAB => {
            section.name == b".shstrtab"
                || file
                    .section_of_kind(elf::SHT_SYMTAB)
                    .is_some_and(|symbols| {
                        file.sections
                            .get(symbols.link as usize)
                            .is_some_and(|strings| std::ptr::eq(strings, section))
                    })
        }
        elf::SHT_NULL
        | elf::SHT_SYMTAB
        | elf::SHT_SYMTAB_SHNDX
        | elf::SHT_RELA
        | elf::SHT_REL
        | elf::SHT_CREL => true,
        _ => section.name == INFO_SECTION.as_bytes() || section.name == b".llvm_addrsig",
    };
    !is_rebuilt
        && !has_prefix(section, &DEBUG_PREFIXES)
        && !has_prefix(section, &[DEBUG_LINK_PREFIX])
        && !has_prefix(section, &STALE_PREFIXES)
}

impl<'data> OutputSectionTable<'data> {
    /// `added` are the sections above the input's memory, by address, the evicted ones included.
    pub(super) fn build(
        file: &Elf<'data>,
        header_plan: &ProgramHeaderPlan,
        vacated_ranges: &[VacatedRange],
        added: &[Section<'data>],
        segments: &OutputSegments,
    ) -> Self {
        let mut table = Self {
            headers: vec![file.sections[0]],
            indices: vec![0; file.sections.len()],
            ..Self::default()
        };
        // New sections have no `data`, which tells them from the evicted ones in `added`.
        let old_name = |section: &Section<'data>| {
            let is_replaced = (added
                .iter()
                .chain(vacated_ranges.iter().flat_map(|it| &it.sections)))
            .any(|new| new.name == section.name && new.data.is_empty());
            SUPERSEDED
                .iter()
                .find(|it| it.0 == section.name && is_replaced)
                .map_or(section.name, |it| it.1)
        };
        if header_plan.location == ProgramHeaderLocation::AddedPage {
            // Programs still find the old ELF header by its address, so strip must keep it. The
            // section also covers the rest of the added page, which patchelf would take as free.
            let offset = headers_size(segments.headers.len());
            table.headers.push(Section {
                address: file.loads[0].address - file.isa.page_size + offset,
                size: file.isa.page_size - offset + headers_size(0),
                offset,
                ..loaded(OLD_HEADER_SECTION, elf::SHT_PROGBITS, 8)
            });
        }
        for (index, section) in file
            .sections
            .iter()
            .enumerate()
            .filter(|(_, it)| it.is_loaded())
        {
            let opened = vacated_ranges
                .iter()
                .filter(|it| it.replaces.start == index);
            for new in opened.flat_map(|it| &it.sections) {
                let offset = segments.offset_of(new.address);
                table.push(None, Section { offset, ..*new });
            }
            if vacated_ranges.iter().any(|it| it.replaces.contains(&index)) {
                continue;
            }
            let mut section = Section {
                offset: segments.new_offset(section.offset),
                ..*section
            };
            if section.name == b".sframe" && old_name(&section) != section.name {
                // Newer tools find `.sframe` by its section type, and must find only the new one.
                section.kind = elf::SHT_PROGBITS;
            }
            let is_zeros = section.kind == elf::SHT_NOBITS && !section.has(elf::SHF_TLS);
            if is_zeros && file.may_be_interpreter() && segments.is_stored(section.address) {
                // These zeros are now stored in the file, and strip would remove them again if the
                // section stayed `SHT_NOBITS`.
                (section.kind, section.offset) =
                    (elf::SHT_PROGBITS, segments.offset_of(section.address));
            }
            if let Some(slid) = header_plan.slid.iter().find(|it| it.index == index) {
                (section.address, section.offset) =
                    (slid.address, segments.offset_of(slid.address));
            } else if header_plan.evicted.iter().any(|it| it.index == index) {
                if header_plan.leaves_copy(&section) {
                    table.push(None, stale_copy(&section));
                }
                continue;
            }
            table.push(
                Some(index),
                Section {
                    name: old_name(&section),
                    ..section
                },
            );
        }
        for section in added {
            let index = header_plan
                .evicted
                .iter()
                .find(|it| it.address == section.address)
                .map(|it| it.index);
            let name = if index.is_some() {
                old_name(section)
            } else {
                section.name
            };
            table.push(
                index,
                Section {
                    name,
                    offset: segments.offset_of(section.address),
                    ..*section
                },
            );
        }
        for (index, section) in file
            .sections
            .iter()
            .enumerate()
            .filter(|(_, it)| !it.is_loaded() && is_carried_over(file, it))
        {
            table
                .contents
                .push((table.headers.len(), vec![section.data.into()]));
            table.push(Some(index), *section);
        }
        table.list_dynamic_symbols_early();
        let index_of = |old: u32| table.indices.get(old as usize).map_or(0, |&it| it.into());
        for header in &mut table.headers {
            header.link = index_of(header.link);
            if header.has(elf::SHF_INFO_LINK) || matches!(header.kind, elf::SHT_RELA | elf::SHT_REL)
            {
                header.info = index_of(header.info);
            }
        }
        table
    }

    /// Lists `.dynsym` before `.dynstr` and the relocation sections, even if it now lies after
    /// them.
    ///
    /// Otherwise GNU strip reorders the headers in this way itself, and does not update the section
    /// indices in the dynamic symbols.
    fn list_dynamic_symbols_early(&mut self) {
        let position = |kinds: &[SectionType]| {
            (self.headers.iter()).position(|it| it.is_loaded() && kinds.contains(&it.kind))
        };
        let users = position(&[elf::SHT_STRTAB, elf::SHT_RELA, elf::SHT_REL]);
        let pair = users.zip(position(&[elf::SHT_DYNSYM]));
        let Some((first, symbols)) = pair.filter(|(first, symbols)| first < symbols) else {
            return;
        };
        self.headers[first..=symbols].rotate_right(1);
        for index in &mut self.indices {
            match usize::from(*index) {
                it if it == symbols => *index = first as u16,
                it if (first..symbols).contains(&it) => *index += 1,
                _ => {}
            }
        }
    }

    /// Appends a header. `input_index` is that of the input section whose symbols and links it
    /// takes over.
    fn push(&mut self, input_index: Option<usize>, section: Section<'data>) {
        if let Some(index) = input_index {
            self.indices[index] = self.headers.len() as u16;
        }
        self.headers.push(section);
    }

    /// Adds a section that is not loaded, and returns its index.
    pub(super) fn add(&mut self, section: Section<'data>, content: SectionChunks<'data>) -> u32 {
        self.contents.push((self.headers.len(), content));
        self.headers.push(section);
        self.headers.len() as u32 - 1
    }

    /// Adds a section that is not loaded, or replaces the one of the same name. `section.link` is
    /// translated from an index of the input.
    pub(super) fn supply(&mut self, mut section: Section<'data>, content: SectionChunks<'data>) {
        let link = self.indices.get(section.link as usize);
        section.link = link.map_or(0, |&it| it.into());
        let mut present = self.contents.iter_mut();
        match present.find(|it| self.headers[it.0].name == section.name) {
            Some((index, chunks)) => (self.headers[*index], *chunks) = (section, content),
            None => _ = self.add(section, content),
        }
    }

    fn has(&self, name: &[u8]) -> bool {
        self.headers.iter().any(|it| it.name == name)
    }

    /// The sections of `file` that hold debug information and have no replacement in the output.
    pub(super) fn dropped_debug_information<'a>(
        &self,
        file: &'a Elf,
    ) -> impl Iterator<Item = &'a Section<'a>> {
        let has_debug_file = self.has(b".gnu_debuglink");
        let is_dropped = move |it: &&Section| match it.name {
            // Any `.gnu_debugdata` of ours holds other symbols, so it is no replacement. A separate
            // debug file has all of the symbols.
            b".gnu_debugdata" => !has_debug_file,
            name => has_prefix(it, &DEBUG_PREFIXES) && !self.has(name),
        };
        (file.sections.iter().filter(|it| it.size > 0)).filter(is_dropped)
    }

    /// What the user should know about the sections that are left out.
    pub(super) fn warnings(&self, file: &Elf) -> Vec<Warning> {
        let is_debug = |section: &Section| has_prefix(section, &DEBUG_PREFIXES);
        let (mut dropped, mut warnings) = (
            Vec::from_iter(self.dropped_debug_information(file)),
            Vec::new(),
        );
        if !self.headers.iter().any(is_debug) && dropped.iter().any(|it| is_debug(it)) {
            warnings.push(Warning::DebugSectionsDropped);
            dropped.retain(|it| !is_debug(it));
        }
        let has_units = self.has(b".debug_info") || self.has(b".zdebug_info");
        if file.has_debug_link() && !self.has(b".gnu_debuglink") && !has_units {
            warnings.push(Warning::DebugFileNotUpdated);
        }
        let stale = (file.sections.iter())
            .filter(|it| has_prefix(it, &STALE_PREFIXES) && !self.has(it.name));
        warnings.extend(
            dropped
                .into_iter()
                .chain(stale)
                .map(|it| Warning::SectionDropped(it.name.into())),
        );
        warnings
    }

    pub(super) fn write_bodies(&self, output: &OutputFile) -> std::io::Result<()> {
        let mut bodies = self.bodies.iter();
        bodies.try_for_each(|(index, body)| body.write(output, self.headers[*index].offset))
    }

    /// Adds `.shstrtab`, which must be the last section, and returns the offset of each section's
    /// name in it.
    pub(super) fn add_names(&mut self) -> Vec<u32> {
        let own = unloaded(b".shstrtab", elf::SHT_STRTAB, 1);
        let mut names = Vec::new();
        let offsets = (self.headers.iter().chain([&own]))
            .map(|header| {
                let offset = names.len() as u32;
                names.extend(header.name.iter().chain([&0]));
                offset
            })
            .collect();
        self.add(own, vec![names.into()]);
        offsets
    }

    /// Gives the sections that are not loaded their sizes, and their file offsets from `offset` on.
    /// Returns where they end.
    pub(super) fn place_contents(&mut self, mut offset: u64) -> u64 {
        for (index, chunks) in &self.contents {
            let header = &mut self.headers[*index];
            header.offset = offset.next_multiple_of(header.alignment.min(LARGEST_FILE_ALIGNMENT));
            let size: u64 = chunks.iter().map(|chunk| chunk.len() as u64).sum();
            let body = self.bodies.binary_search_by_key(index, |it| it.0);
            let size = body.map_or(size, |it| self.bodies[it].1.size());
            if header.kind != elf::SHT_NOBITS {
                header.size = size;
            }
            offset = header.offset + size;
        }
        offset
    }
}

/// The header for the copy that an evicted table leaves at its old address. It is `SHT_PROGBITS`,
/// so that no tool mistakes it for the table in use.
fn stale_copy(table: &Section) -> Section<'static> {
    let name = SUPERSEDED.iter().find(|it| it.0 == table.name);
    Section {
        address: table.address,
        offset: table.offset,
        size: table.size,
        ..loaded(
            name.map_or(OLD_TABLE_SECTION, |it| it.1),
            elf::SHT_PROGBITS,
            table.alignment,
        )
    }
}

/// A header for a new section that is not loaded.
pub(crate) fn unloaded(name: &[u8], kind: SectionType, alignment: u64) -> Section<'_> {
    Section {
        name,
        kind,
        alignment,
        ..Section::default()
    }
}

/// A header for `.symtab`, in which the first `locals` symbols are local. Its string table is the
/// section with the index `link`.
pub(super) fn symtab_header(link: u32, locals: u32) -> Section<'static> {
    Section {
        link,
        info: locals,
        entry_size: size_of::<Symbol>() as u64,
        ..unloaded(b".symtab", elf::SHT_SYMTAB, 8)
    }
}

/// A header for a new read-only section that is loaded.
pub(super) fn loaded(name: &[u8], kind: SectionType, alignment: u64) -> Section<'_> {
    Section {
        flags: elf::SHF_ALLOC,
        ..unloaded(name, kind, alignment)
    }
}
