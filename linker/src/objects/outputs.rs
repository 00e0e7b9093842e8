//! The output sections of a load, and the rules that send each input section to one of them.

use hashbrown::HashMap;
use object::LittleEndian as LE;
use object::elf;
use object::read::elf::SectionHeader;

use super::file::{ObjectFile, has_flag, text};
use crate::{LinkError, LinkGraph, Protection, Section, SectionId, SymbolId};

/// The tables of functions to call at the start and at the end. Input sections that add
/// `.NUMBER` to these names have that priority.
pub(super) const CONSTRUCTOR_TABLES: [&str; 5] = [
    ".preinit_array",
    ".init_array",
    ".ctors",
    ".dtors",
    ".fini_array",
];

pub(super) struct OutputSections {
    pub(super) text: SectionId,
    pub(super) stubs: SectionId,
    /// `.init` and `.fini`.
    pub(super) init_fini: [SectionId; 2],
    pub(super) read_only: SectionId,
    pub(super) frames: SectionId,
    /// The TLS template: the initial values of thread-local variables, which each thread copies.
    pub(super) thread_local: SectionId,
    pub(super) got: SectionId,
    /// The slots that IFUNC resolvers fill.
    pub(super) ifunc_slots: SectionId,
    pub(super) tables: [SectionId; CONSTRUCTOR_TABLES.len()],
    pub(super) data: SectionId,
    pub(super) bss: SectionId,
    pub(super) link_only: Vec<(String, SectionId)>,
    /// Sections whose names are C identifiers, so that programs can ask for their bounds.
    pub(super) enumerable: HashMap<Vec<u8>, SectionId>,
    /// Its address is the number of this link's thread-local module.
    pub(super) module: SymbolId,
    /// A symbol that is never defined. It stands for any local symbol whose section was not loaded,
    /// so that a live reference to one is reported.
    pub(super) missing: SymbolId,
}

/// What becomes of an input section.
pub(super) enum SectionDestination<'data> {
    Nowhere,
    /// It is `.eh_frame`, and is split into CIEs and FDEs.
    Frames,
    Section(SectionId),
    /// A section of its own name, which may not exist yet.
    Enumerable(&'data [u8], Protection),
}

impl OutputSections {
    /// Adds the sections to `graph`. Their order keeps equal protections together, so that they can
    /// share pages.
    pub(super) fn create(graph: &mut LinkGraph<'_>, link_only: &[String]) -> Self {
        use Protection::{Read, ReadExecute, ReadWrite};
        let symbols = graph.add_symbols(2);
        let mut add_link_only = |name: &String| {
            (
                name.clone(),
                graph.add_section(Section::new(name, Read).link_only()),
            )
        };
        let link_only = link_only.iter().map(&mut add_link_only).collect();
        let mut add = |name, protection| graph.add_section(Section::new(name, protection));
        Self {
            text: add(".text", ReadExecute),
            stubs: add(".plt", ReadExecute),
            init_fini: [".init", ".fini"].map(|name| add(name, ReadExecute)),
            read_only: add(".rodata", Read),
            frames: add(".eh_frame", Read),
            thread_local: add(".tdata", Read),
            got: add(".got", ReadWrite),
            ifunc_slots: add(".igot", ReadWrite),
            tables: CONSTRUCTOR_TABLES.map(|name| add(name, ReadWrite)),
            data: add(".data", ReadWrite),
            bss: add(".bss", ReadWrite),
            link_only,
            enumerable: HashMap::new(),
            module: symbols,
            missing: symbols.offset(1),
        }
    }

    pub(super) fn destination<'data>(
        &self,
        object: &ObjectFile<'data>,
        index: usize,
    ) -> Result<SectionDestination<'data>, LinkError> {
        let header = &object.sections[index];
        let is_loaded = has_flag(header, elf::SHF_ALLOC) && header.sh_type(LE) != elf::SHT_NOTE;
        if object.is_discarded[index] || !is_loaded && self.link_only.is_empty() {
            return Ok(SectionDestination::Nowhere);
        }
        let name = object.section_name(index);
        if let Some(&(_, section)) = self.link_only.iter().find(|(it, _)| it.as_bytes() == name) {
            return Ok(SectionDestination::Section(section));
        }
        if !is_loaded {
            return Ok(SectionDestination::Nowhere);
        }
        let protection = match (
            has_flag(header, elf::SHF_EXECINSTR),
            has_flag(header, elf::SHF_WRITE),
        ) {
            (true, true) => {
                return Err(object.error(format!(
                    "section {} is both writable and executable",
                    text(name)
                )));
            }
            (true, false) => Protection::ReadExecute,
            (false, true) => Protection::ReadWrite,
            (false, false) => Protection::Read,
        };
        let is_identifier = !name.is_empty()
            && name
                .iter()
                .all(|&byte| byte == b'_' || byte.is_ascii_alphanumeric());
        let table = || {
            CONSTRUCTOR_TABLES
                .iter()
                .position(|table| priority_suffix(name, table).is_some())
        };
        Ok(SectionDestination::Section(match protection {
            _ if has_flag(header, elf::SHF_TLS) => self.thread_local,
            _ if is_identifier => return Ok(SectionDestination::Enumerable(name, protection)),
            Protection::ReadExecute if name == b".init" => self.init_fini[0],
            Protection::ReadExecute if name == b".fini" => self.init_fini[1],
            Protection::ReadExecute => self.text,
            _ if name == b".eh_frame" => return Ok(SectionDestination::Frames),
            _ if let Some(table) = table() => self.tables[table],
            Protection::Read => self.read_only,
            Protection::ReadWrite if header.sh_type(LE) == elf::SHT_NOBITS => self.bss,
            Protection::ReadWrite => self.data,
        }))
    }

    /// The output section called `name`, which is created if need be. `None` if it would hold both
    /// code and data.
    pub(super) fn enumerable(
        &mut self,
        name: &[u8],
        protection: Protection,
        graph: &mut LinkGraph<'_>,
    ) -> Option<SectionId> {
        let create = || graph.add_section(Section::new(text(name), protection));
        let section = *self.enumerable.entry_ref(name).or_insert_with(create);
        let existing = graph.section(section).protection();
        // A compiler makes a constant writable if it holds an address that needs relocating, so
        // pieces of one table may differ. The whole section is then writable.
        match (existing, protection) {
            (Protection::Read, Protection::ReadWrite) => {
                graph.sections[section.index()].section.protection = protection
            }
            (Protection::ReadWrite, Protection::Read) => {}
            _ if existing != protection => return None,
            _ => {}
        }
        Some(section)
    }
}

fn priority_suffix<'name>(name: &'name [u8], table: &str) -> Option<&'name [u8]> {
    match name.strip_prefix(table.as_bytes())? {
        [] => Some(&[]),
        [b'.', suffix @ ..] => Some(suffix),
        _ => None,
    }
}

/// The key by which an input section is sorted in `table`. One without a number goes last, except
/// in `.ctors` and `.dtors`, which run in the other direction.
pub(super) fn priority(name: &[u8], table: &str) -> i64 {
    let number = priority_suffix(name, table).and_then(|suffix| text(suffix).parse().ok());
    number.unwrap_or(if table.ends_with("_array") {
        i64::MAX
    } else {
        -1
    })
}
