//! The output file, laid out as a linker could have.

mod addressed;
mod body;
mod companion;
mod front;
mod headers;
mod image;
mod layout;
mod offsets;
mod reach;
mod rooms;
mod sections;
mod segments;
mod sink;
mod write;

use std::ops::Range;

use anyhow::Result;
use object::elf;
use relace_linker::{EdgeKind, LinkGraph, Linker, Sequential};

pub(crate) use self::addressed::Addressed;
pub(crate) use self::body::{SectionBody, Unloaded};
pub(crate) use self::companion::write_companion;
pub(crate) use self::front::Extension;
pub(crate) use self::layout::FileLayout;
pub(crate) use self::offsets::first_free_page;
pub(crate) use self::reach::check_reach;
pub(crate) use self::sections::{Content, Placing, SymbolTables, unloaded};
use crate::binary::{Elf, Section, Symbol};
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

    /// Where sections went, for the symbol tables.
    pub(crate) fn placing(&self) -> Placing<'_> {
        Placing {
            indices: &self.sections.indices,
            sections: &self.sections.headers,
        }
    }

    /// Fills in the last `records` of `.dynsym`, for which an extension has made room.
    pub(crate) fn end_dynamic_symbols(&mut self, file: &Elf, records: &[u8]) {
        let is_symbols = |it: &&mut Extension| file.sections[it.section].kind == elf::SHT_DYNSYM;
        if let Some(Extension { tail, .. }) = self.front.extensions.iter_mut().find(is_symbols) {
            let start = tail.len() - records.len();
            tail[start..].copy_from_slice(records);
        }
    }

    /// Adds the input's bytes to the graph, with `patches` and those that this layout needs.
    /// It leaves out the `vacated` ranges, which other sections of the graph fill.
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
            .filter(|&(_, tag, _)| front::is_table_tag(tag))
        {
            let moved = self
                .front
                .displaced()
                .find(|it| file.sections[it.index].address == value);
            patches.extend(moved.map(|it| Patch::field(place, EdgeKind::Pointer64, it.address)));
        }
        vacated.extend(self.rooms.iter().map(|room| room.range.clone()));
        vacated.sort_by_key(|range| range.start);
        image::add_image(file, &self.front, &vacated, patches, graph)?;
        Ok(linker.lay_out(graph, &mut Sequential::new(0, file.isa.page_size))?)
    }

    /// Gives the output a section that is not loaded, in place of the input's of that name, if
    /// there is one. Its `link` is an index of the input; its place and size are worked out.
    pub(crate) fn supply(&mut self, section: Section<'data>, content: Content<'data>) {
        self.sections.supply(section, content);
    }

    /// Adds a section that is not loaded, and of whose name none was carried over.
    pub(crate) fn supply_body(&mut self, Unloaded { header, body }: Unloaded<'data>) {
        let index = self.sections.add(header, Vec::new());
        self.sections.bodies.push((index as usize, body));
    }

    /// Names the input's sections that describe the old code, and that nobody supplied anew.
    pub(crate) fn warnings(&self, file: &Elf) -> Vec<Warning> {
        self.sections.warnings(file)
    }

    pub(crate) fn drops_debug_information(&self, file: &Elf) -> bool {
        (self.sections.dropped_debug_information(file).next()).is_some()
    }

    /// Whether the output has this section of the input, which is not loaded, as it was.
    pub(crate) fn keeps_unchanged(&self, section: &Section) -> bool {
        let mut contents = self.sections.contents.iter();
        contents
            .any(|(_, pieces)| matches!(&pieces[..], [only] if std::ptr::eq(&**only, section.data)))
    }

    /// Adds and updates the sections that are not loaded.
    pub(crate) fn add_unloaded(
        &mut self,
        symbols: Option<SymbolTables<'data>>,
        config: &Config,
    ) -> Result<()> {
        self.supply(
            unloaded(config.info_section.as_bytes(), elf::SHT_NOTE, 4),
            vec![headers::info_note(&config.info_flags)?.into()],
        );
        let table = &mut self.sections;
        if let Some(SymbolTables {
            symbols,
            locals,
            names,
        }) = symbols
        {
            let link = table.headers.len() as u32 + 1;
            let entry_size = size_of::<Symbol>() as u64;
            table.add(
                Section {
                    link,
                    info: locals,
                    entry_size,
                    ..unloaded(b".symtab", elf::SHT_SYMTAB, 8)
                },
                symbols,
            );
            table.add(unloaded(b".strtab", elf::SHT_STRTAB, 1), names);
        }
        Ok(())
    }
}
