//! Lays out and writes the output ELF file.
//!
//! Everything that the input loads keeps its address, because code and data hold addresses that we
//! cannot all find. New code and tables go into new segments above the input's memory. The result
//! must look as if a linker had made it, since kernels, `strip`, patchelf, debuggers and profilers
//! each rely on habits of linkers that the ELF specification does not promise. Most of the special
//! cases in this folder are for one of those tools. This is a typical output, in file order:
//!
//! ```text
//! +------------------------------+
//! | ELF header, program headers  |  longer than the input's table,
//! | .interp, .note.*             |  so these slide up a little
//! +------------------------------+
//! | the input's segments         |  at their old addresses, with references patched;
//! |                              |  `.text` is now called `.bolt.org.text`, and so on
//! +------------------------------+
//! : a hole as large as .bss      :  takes no disk space
//! +------------------------------+
//! | .text, .text.cold       R X  |  the new code
//! +------------------------------+
//! | .dynsym, .gnu.hash      R    |  tables that grew, or made way for the headers
//! | .eh_frame_hdr, .eh_frame ... |  tables that describe the new code
//! +------------------------------+
//! | .comment, .debug_*, .symtab  |  not loaded
//! | section headers              |
//! | payload                      |  whatever was appended to the input
//! +------------------------------+
//! ```
//!
//! A [`FileLayout`] is made in three steps.
//!
//! 1. `layout` decides every address and the file offset of everything that is loaded. For that,
//!    `program_header_plan` finds space for the program headers, asking `self_references` which
//!    sections may move. `vacated` fills space that the input no longer needs. `segments` and
//!    `offsets` build the program headers, and `sections` builds the section headers.
//! 2. The caller supplies the sections that are not loaded (`body`), and `image` adds the input's
//!    own bytes to the link graph. Both go through the methods in this file.
//! 3. `write` streams the graph through the linker into the file (`sink`), and adds the `headers`.
//!
//! `reach` refuses an output that is too large for 32-bit displacements, and `debug_elf` writes the
//! ELF files that hold only debug information.
//!
//! This folder may use `support`, `formats`, `isa`, `binary`, the linker, and the results of
//! earlier stages of `rewrite`. It does not know what the tables say; `metadata` builds those.

mod body;
mod debug_elf;
mod headers;
mod image;
mod layout;
mod offsets;
mod program_header_plan;
mod reach;
mod sections;
mod segments;
mod self_references;
mod sink;
mod vacated;
mod write;

use std::ops::Range;

use anyhow::Result;
use object::elf;
use relace_linker::{EdgeKind, LinkGraph, Linker, Sequential};

pub(crate) use self::body::{SectionBody, UnloadedSection};
pub(crate) use self::debug_elf::{as_nobits, symbol_sections, write_debug_elf};
pub(crate) use self::layout::FileLayout;
pub(crate) use self::offsets::first_free_page;
pub(crate) use self::program_header_plan::DynamicTableExtension;
pub(crate) use self::reach::check_reach;
pub(crate) use self::sections::{OutputSections, SectionChunks, SymtabContents, unloaded};
pub(crate) use self::self_references::SelfReferences;
use crate::binary::{Elf, Section};
use crate::rewrite::config::Config;
use crate::rewrite::emit::Patch;
use crate::rewrite::warning::Warning;

impl<'data> FileLayout<'data> {
    /// The first address past all that is loaded.
    pub(crate) fn end(&self) -> u64 {
        let ends = self
            .segments
            .headers
            .iter()
            .map(|it| it.address + it.memory_size);
        ends.max().unwrap_or_default()
    }

    /// The output's sections, from which symbol tables take their section indices.
    pub(crate) fn output_sections(&self) -> OutputSections<'_> {
        OutputSections {
            new_indices: &self.sections.indices,
            headers: &self.sections.headers,
        }
    }

    /// Overwrites the end of `.dynsym` with `records`, for which an extension has reserved space.
    /// The size of the table is needed to decide the layout, but its new symbols hold section
    /// indices, which are known only afterwards.
    pub(crate) fn end_dynamic_symbols(&mut self, file: &Elf, records: &[u8]) {
        let is_symbols =
            |it: &&mut DynamicTableExtension| file.sections[it.section].kind == elf::SHT_DYNSYM;
        if let Some(DynamicTableExtension { tail, .. }) =
            self.header_plan.extensions.iter_mut().find(is_symbols)
        {
            let start = tail.len() - records.len();
            tail[start..].copy_from_slice(records);
        }
    }

    /// Adds the input's loaded bytes to the graph, with `patches` applied and with `.dynamic`
    /// pointed at the tables that moved. The address ranges in `vacated` are left out, because
    /// other sections of the graph fill them.
    pub(crate) fn add_input(
        &self,
        file: &Elf<'data>,
        mut patches: Vec<Patch>,
        mut vacated: Vec<Range<u64>>,
        mut linker: Linker,
        graph: &mut LinkGraph<'data>,
    ) -> Result<()> {
        for (place, _, value) in file
            .dynamic_entries()
            .filter(|&(_, tag, _)| program_header_plan::is_table_tag(tag))
        {
            let moved = self
                .header_plan
                .displaced()
                .find(|it| file.sections[it.index].address == value);
            patches.extend(moved.map(|it| Patch::field(place, EdgeKind::Pointer64, it.address)));
        }
        vacated.extend(self.vacated_ranges.iter().map(|it| it.range.clone()));
        vacated.sort_by_key(|range| range.start);
        image::add_image(file, &self.header_plan, &vacated, patches, graph)?;
        Ok(linker.lay_out(graph, &mut Sequential::new(0, file.isa.page_size))?)
    }

    /// Gives the output a section that is not loaded, replacing any carried-over section of the
    /// same name. `section.link` must be a section index of the input. The offset and size are
    /// filled in when the file is written.
    pub(crate) fn supply(&mut self, section: Section<'data>, content: SectionChunks<'data>) {
        self.sections.supply(section, content);
    }

    /// Adds a section that is not loaded and whose bytes may be in a temporary file. Unlike
    /// [`Self::supply`] it replaces nothing, so it suits debug sections, which are never carried
    /// over.
    pub(crate) fn supply_body(&mut self, UnloadedSection { header, body }: UnloadedSection<'data>) {
        let index = self.sections.add(header, Vec::new());
        self.sections.bodies.push((index as usize, body));
    }

    /// Warns of the input's sections that were dropped because they describe the old code, and for
    /// which no replacement was supplied.
    pub(crate) fn warnings(&self, file: &Elf) -> Vec<Warning> {
        self.sections.warnings(file)
    }

    /// Whether the input has a section of debug information that the output lacks.
    pub(crate) fn drops_debug_information(&self, file: &Elf) -> bool {
        (self.sections.dropped_debug_information(file).next()).is_some()
    }

    /// Whether `section`, a section of the input that is not loaded, is copied to the output as it
    /// is.
    pub(crate) fn keeps_unchanged(&self, section: &Section) -> bool {
        let mut contents = self.sections.contents.iter();
        contents
            .any(|(_, chunks)| matches!(&chunks[..], [only] if std::ptr::eq(&**only, section.data)))
    }

    /// Adds the note that records how the file was made, and `.symtab` and `.strtab` if there are
    /// `symbols`.
    pub(crate) fn add_unloaded(
        &mut self,
        symbols: Option<SymtabContents<'data>>,
        config: &Config,
    ) -> Result<()> {
        self.supply(
            unloaded(config.info_section.as_bytes(), elf::SHT_NOTE, 4),
            vec![headers::info_note(&config.info_flags)?.into()],
        );
        let table = &mut self.sections;
        if let Some(SymtabContents {
            symbols,
            locals,
            names,
        }) = symbols
        {
            // `.symtab` links to `.strtab`, which is added right after it.
            let link = table.headers.len() as u32 + 1;
            table.add(sections::symtab_header(link, locals), symbols);
            table.add(unloaded(b".strtab", elf::SHT_STRTAB, 1), names);
        }
        Ok(())
    }
}
