//! Labels that make a breakpoint on a function's name fire in the copies of it that we inlined.
//!
//! In the output's `.symtab` they change the names that llvm-symbolizer and objdump give to the
//! rest of each caller. So they go into the separate debug file, and into `.gnu_debugdata`, where gdb
//! looks if it finds no debug information. Only a file with DWARF of its own has them in `.symtab`.

use std::path::Path;

use anyhow::Result;
use object::elf::{self, SymbolInfo, SymbolSection};
use object::{LittleEndian as LE, U16, U32, U64, pod};
use relace_linker::LinkGraph;

use super::xz;
use crate::binary::{Input, Section, Symbol};
use crate::ir::FunctionId;
use crate::rewrite::emit::Code;
use crate::rewrite::output::{Placing, SectionBody, Unloaded, unloaded, write_companion};
use crate::rewrite::transform::Purpose;
use crate::support::files::OutputFile;

pub(super) const EMBEDDED_SYMBOLS: &str = ".gnu_debugdata";

/// Each function that we inlined, with where a copy of it starts. Sorted.
pub(crate) struct InlinedEntries(Vec<(FunctionId, u64)>);

impl InlinedEntries {
    pub(crate) fn find(code: &Code, graph: &LinkGraph) -> Self {
        let entries = code
            .stand_ins(graph)
            .filter_map(|(it, address)| match it.purpose {
                Purpose::Inlined {
                    callee,
                    is_entry: true,
                    ..
                } => Some((callee, address)),
                _ => None,
            });
        let mut entries = Vec::from_iter(entries);
        entries.sort_unstable();
        Self(entries)
    }

    pub(super) fn of(&self, callee: FunctionId) -> impl Iterator<Item = u64> {
        let entries = &self.0[self.0.partition_point(|it| it.0 < callee)..];
        entries
            .iter()
            .take_while(move |it| it.0 == callee)
            .map(|it| it.1)
    }

    /// The content of `.gnu_debugdata`, if a copy has a name. That is an ELF file, which is put
    /// together in a file that would become `scratch`, and never does.
    ///
    /// It has no build id, so perf does not take it for the output's whole table of symbols.
    pub(super) fn embedded(
        &self,
        input: &Input,
        placing: Placing,
        scratch: &Path,
    ) -> Result<Option<Vec<u8>>> {
        let (mut symbols, mut names) = (vec![Symbol::default()], vec![0]);
        for copies in self.0.chunk_by(|a, b| a.0 == b.0) {
            if input.functions[copies[0].0].symbol().is_some() {
                symbols.extend(
                    copies
                        .iter()
                        .map(|it| label(names.len() as u32, it.1, placing)),
                );
                names.extend(input.name(copies[0].0).iter().chain(&[0]));
            }
        }
        if symbols.len() == 1 || input.file.has_debug_sections() {
            return Ok(None);
        }
        let loaded = placing.sections.iter().filter(|it| it.is_loaded());
        let (file, locals) = (OutputFile::create(scratch)?, symbols.len());
        let tables = symbol_sections(&symbols, locals, names, placing);
        write_companion(
            &file,
            input.file.bytes,
            &[],
            loaded.map(without_content).collect(),
            tables.into(),
        )?;
        Ok(Some(xz::store(&file.contents()?)))
    }
}

/// The index of the output's section that holds the code at `address`. New sections come last.
pub(super) fn section_at(address: u64, placing: Placing) -> u16 {
    let holds = |it: &Section| it.is_executable() && it.range().contains(&address);
    placing.sections.iter().rposition(holds).unwrap_or(0) as u16
}

/// perf and addr2line pass over a hidden symbol that has neither a type nor a size.
pub(crate) fn label(name: u32, address: u64, placing: Placing) -> Symbol {
    Symbol {
        st_name: U32::new(LE, name),
        st_info: SymbolInfo::new(elf::STB_LOCAL, elf::STT_NOTYPE),
        st_other: elf::SymbolOther(elf::STV_HIDDEN.0),
        st_shndx: U16::new(LE, SymbolSection(section_at(address, placing))),
        st_value: U64::new(LE, address),
        st_size: U64::new(LE, 0),
    }
}

/// A loaded section of the output as a file of debug information describes it.
pub(super) fn without_content<'a>(section: &Section<'a>) -> Section<'a> {
    Section {
        kind: elf::SHT_NOBITS,
        flags: elf::SectionFlags(section.flags.0 & !elf::SHF_INFO_LINK.0),
        link: 0,
        info: 0,
        data: &[],
        ..*section
    }
}

/// The `.symtab` and `.strtab` of such a file, which follow those sections.
pub(super) fn symbol_sections(
    symbols: &[Symbol],
    locals: usize,
    names: Vec<u8>,
    placing: Placing,
) -> [Unloaded<'static>; 2] {
    let loaded = placing.sections.iter().filter(|it| it.is_loaded()).count();
    let header = Section {
        // After the null section, the loaded ones and itself.
        link: loaded as u32 + 2,
        info: locals as u32,
        entry_size: size_of::<Symbol>() as u64,
        ..unloaded(b".symtab", elf::SHT_SYMTAB, 8)
    };
    let tables = [
        (header, pod::bytes_of_slice(symbols).to_vec()),
        (unloaded(b".strtab", elf::SHT_STRTAB, 1), names),
    ];
    tables.map(|(header, bytes)| Unloaded {
        header,
        body: SectionBody::Bytes(bytes.into()),
    })
}
