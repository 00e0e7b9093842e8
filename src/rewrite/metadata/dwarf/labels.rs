//! Labels that make a breakpoint on a function's name fire in the copies of it that we inlined.
//!
//! In the output's `.symtab`, such a label would change the name that llvm-symbolizer and objdump
//! give to the rest of the caller. So the labels go where only debuggers look: into the separate
//! debug file, and into `.gnu_debugdata`, which gdb reads if it finds no debug information. Only a
//! file that has DWARF of its own gets them in `.symtab` (see `symbols::added`).

use std::path::Path;

use anyhow::Result;
use object::elf::{self, SymbolInfo};
use object::{LittleEndian as LE, U16, U32, U64};
use relace_linker::LinkGraph;

use super::xz;
use crate::binary::{Input, Symbol};
use crate::ir::FunctionId;
use crate::rewrite::emit::EmittedCode;
use crate::rewrite::output::{OutputSections, as_nobits, symbol_sections, write_debug_elf};
use crate::rewrite::transform::AddedCodeKind;
use crate::support::files::OutputFile;

pub(super) const EMBEDDED_SYMBOLS: &str = ".gnu_debugdata";

/// Each function that we inlined, paired with the output address at which a copy of it starts.
/// Sorted.
pub(crate) struct InlinedEntries(Vec<(FunctionId, u64)>);

impl InlinedEntries {
    pub(crate) fn find(code: &EmittedCode, graph: &LinkGraph) -> Self {
        let entries = code
            .added_code(graph)
            .filter_map(|(it, address)| match it.kind {
                AddedCodeKind::Inlined {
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

    /// Where the copies of `callee` start.
    pub(super) fn of(&self, callee: FunctionId) -> impl Iterator<Item = u64> {
        let entries = &self.0[self.0.partition_point(|it| it.0 < callee)..];
        entries
            .iter()
            .take_while(move |it| it.0 == callee)
            .map(|it| it.1)
    }

    /// The contents of `.gnu_debugdata`: an ELF file of labels, in the xz format. Returns `None` if
    /// no inlined function has a symbol, or if the input has DWARF. The file is put together in a
    /// temporary file beside the path `scratch`, which itself is not touched.
    ///
    /// It has no build id, so perf does not take it for the output's whole symbol table.
    pub(super) fn embedded(
        &self,
        input: &Input,
        output_sections: OutputSections,
        scratch: &Path,
    ) -> Result<Option<Vec<u8>>> {
        let (mut symbols, mut names) = (vec![Symbol::default()], vec![0]);
        for copies in self.0.chunk_by(|a, b| a.0 == b.0) {
            if input.functions[copies[0].0].symbol().is_some() {
                symbols.extend(
                    copies
                        .iter()
                        .map(|it| label(names.len() as u32, it.1, output_sections)),
                );
                names.extend(input.name(copies[0].0).iter().chain(&[0]));
            }
        }
        if symbols.len() == 1 || input.file.has_debug_sections() {
            return Ok(None);
        }
        let loaded = output_sections.headers.iter().filter(|it| it.is_loaded());
        let (file, locals) = (OutputFile::create(scratch)?, symbols.len());
        let tables = symbol_sections(&symbols, locals, names, output_sections);
        write_debug_elf(
            &file,
            input.file.bytes,
            &[],
            loaded.map(as_nobits).collect(),
            tables.into(),
        )?;
        Ok(Some(xz::store(&file.contents()?)))
    }
}

/// A label at `address`, whose `name` is an offset into a string table. It is hidden and has
/// neither a type nor a size, because perf and addr2line pass over such symbols.
pub(crate) fn label(name: u32, address: u64, output_sections: OutputSections) -> Symbol {
    Symbol {
        st_name: U32::new(LE, name),
        st_info: SymbolInfo::new(elf::STB_LOCAL, elf::STT_NOTYPE),
        st_other: elf::SymbolOther(elf::STV_HIDDEN.0),
        st_shndx: U16::new(LE, output_sections.code_index_at(address)),
        st_value: U64::new(LE, address),
        st_size: U64::new(LE, 0),
    }
}
