//! The input file: what an ELF executable or shared library says about itself, before its code is
//! analysed.
//!
//! Everything starts from an [`Input`], which borrows the mapped file and never changes it. Reading
//! one checks the headers, parses `.eh_frame`, and divides the code into functions:
//!
//! ```text
//! bytes --> Elf --+--> .symtab, .dynsym --+--> Functions, each known by a FunctionId
//!                 +--> .eh_frame ---------+
//! ```
//!
//! The file may be damaged, so whatever later phases index by is checked here, once. They can then
//! take the bytes of a function, or add an address and a size, without further tests. Tables that
//! only some functions need, such as their call frame instructions and exception tables, are parsed
//! on demand.
//!
//! | Module | What it reads |
//! |---|---|
//! | `elf` | Headers, segments, sections, symbols and notes |
//! | `unwind` | `.eh_frame`, exception tables and `.sframe` |
//! | `functions` | Where the functions lie, and the names that profiles know them by |
//! | `protected` | The signs of a file, or of a part of it, that must not change |
//! | `translation` | The notes in an output that lead back to its input; it also encodes them |
//! | `described`, `probes`, `hot_bounds` | DWARF's coverage, probes, and uses of `__hot_start` |
//!
//! This folder may use `support`, `formats`, `ir`, `isa` and the linker.

mod described;
mod elf;
pub(crate) mod functions;
mod hot_bounds;
pub(crate) mod probes;
mod protected;
pub(crate) mod translation;
pub(crate) mod unwind;

use std::borrow::Cow;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};

pub(crate) use self::described::DescribedCode;
pub(crate) use self::elf::{
    ADDRESS_LIMIT, Elf, Note, Section, Segment, Symbol, SymbolFacts, SymbolTable, build_id_note,
    headers_size, notes, read_any_sections,
};
pub(crate) use self::functions::{Function, FunctionTraits, Functions, NamedSymbol, Names};
pub(crate) use self::hot_bounds::{BoundField, BoundUse, HOT_BOUNDS, hot_bound_uses};
pub(crate) use self::protected::{
    INFO_PREFIX, INFO_SECTION, OWN_INFO_SECTION, foreign_code, is_our_output, self_checked,
};
pub(crate) use self::unwind::{
    CallSite, Cfa, Cie, CieProgram, EhFrame, Fde, HandlerExtent, Lsda, LsdaHandlers, RegisterRule,
    UnwindRow, UnwindTable,
};
use crate::formats::output_names::made_up_name;
use crate::ir::FunctionId;
use crate::isa::Isa;

/// Refuses, with the cause, a well-formed file that a rewrite would break. `path` is where the file
/// lies, as checksums are looked for beside it.
pub(crate) fn check_rewritable(file: &Elf, path: &Path) -> Result<()> {
    protected::check_supported(file).and_then(|()| protected::check_whole_file(file, path))
}

/// The input file with its symbols, its unwind table and its functions.
pub(crate) struct Input<'data> {
    /// The file's CPU, repeated from `file` for convenience.
    pub(crate) isa: &'static Isa,
    pub(crate) file: Elf<'data>,
    /// `.symtab`, which is empty in a stripped file.
    pub(crate) symbols: SymbolTable<'data>,
    /// `.dynsym`.
    pub(crate) dynamic_symbols: SymbolTable<'data>,
    /// The symbols of a stripped file's separate debug file. They give functions names, and decide
    /// nothing else.
    debug_symbols: SymbolTable<'data>,
    /// The address and index of each function symbol in `debug_symbols`, sorted.
    debug_names: Vec<(u64, usize)>,
    pub(crate) eh_frame: EhFrame<'data>,
    pub(crate) functions: Functions,
    /// The made-up names of the functions that have no symbol, in address order, each followed by a
    /// zero byte. They are kept here so that [`Names`] can borrow them.
    made_up_names: OnceLock<Vec<u8>>,
}

impl<'data> Input<'data> {
    /// Reads a file that is to be examined. Refuses the kinds that Relace does not handle at all,
    /// such as Go programs and its own output.
    pub(crate) fn read(bytes: &'data [u8]) -> Result<Self> {
        let file = Elf::parse(bytes)?;
        protected::check_supported(&file)?;
        Self::of_any(file)
    }

    /// As [`Self::read`], but also refuses a file that can be examined and not rewritten, such as a
    /// signed one. `path` is where the file lies.
    pub(crate) fn read_to_rewrite(bytes: &'data [u8], path: &Path) -> Result<Self> {
        let file = Elf::parse(bytes)?;
        check_rewritable(&file, path)?;
        Self::of_any(file)
    }

    /// Reads any well-formed file, even one that must not be rewritten, such as our own output.
    pub(crate) fn of_any(file: Elf<'data>) -> Result<Self> {
        let symbols = SymbolTable::read(&file, SHT_SYMTAB);
        let dynamic_symbols = SymbolTable::read(&file, SHT_DYNSYM);
        let eh_frame = EhFrame::read(&file).context("cannot read .eh_frame")?;
        let naming = if symbols.symbols.is_empty() {
            &dynamic_symbols
        } else {
            &symbols
        };
        let functions = functions::discover(&file, naming, &eh_frame)?;
        Ok(Self {
            isa: file.isa,
            file,
            symbols,
            dynamic_symbols,
            debug_symbols: SymbolTable::default(),
            debug_names: Vec::new(),
            eh_frame,
            functions,
            made_up_names: OnceLock::new(),
        })
    }

    /// If the input is stripped, lets the symbols of its separate debug file name the functions
    /// that have no name.
    pub(crate) fn take_names_from(&mut self, debug_file: Option<&'data [u8]>) -> Result<()> {
        if let Some(debug_file) = debug_file.filter(|_| self.symbols.symbols.is_empty()) {
            self.debug_symbols = SymbolTable::among(&read_any_sections(debug_file)?, SHT_SYMTAB);
            let symbols = self.debug_symbols.symbols.iter().enumerate();
            let functions = symbols.filter(|(_, it)| it.is_function() && it.names_an_address());
            self.debug_names = functions.map(|(index, it)| (it.value(), index)).collect();
            self.debug_names.sort_unstable();
        }
        Ok(())
    }

    fn debug_name(&self, address: u64) -> Option<&'data [u8]> {
        let later = &self.debug_names[self.debug_names.partition_point(|it| it.0 < address)..];
        let &(_, index) = later.first().filter(|it| it.0 == address)?;
        Some(self.debug_symbols.name(&self.debug_symbols.symbols[index]))
    }

    /// The table that [`Function::symbol`] indexes: `.symtab`, or `.dynsym` in a stripped file.
    pub(crate) fn naming_symbols(&self) -> &SymbolTable<'data> {
        if self.symbols.symbols.is_empty() {
            &self.dynamic_symbols
        } else {
            &self.symbols
        }
    }

    /// The bytes of a function.
    pub(crate) fn code(&self, id: FunctionId) -> &'data [u8] {
        self.file.bytes_in(self.functions[id].range())
    }

    /// The function's frame description entry (FDE) in `.eh_frame`, if it has one.
    pub(crate) fn fde(&self, id: FunctionId) -> Option<&Fde> {
        Some(&self.eh_frame.entries[self.functions[id].fde_index()?])
    }

    /// The name of the function's symbol, or its name in the debug file, or a name made from its
    /// address.
    pub(crate) fn name(&self, id: FunctionId) -> Cow<'data, [u8]> {
        let (function, table) = (&self.functions[id], self.naming_symbols());
        match function.symbol() {
            Some(index) => table.name(&table.symbols[index]).into(),
            None => match self.debug_name(function.address) {
                Some(name) => name.into(),
                None => made_up_name(function.address).into_bytes().into(),
            },
        }
    }

    /// A symbol's size, or the rest of its function if the symbol claims less.
    fn extent(&self, symbol: &Symbol) -> u64 {
        let function = self
            .functions
            .containing(symbol.value())
            .filter(|_| symbol.size() > 0);
        function
            .map_or(0, |id| self.functions[id].end() - symbol.value())
            .max(symbol.size())
    }

    /// Indexes the names that profiles and function lists use. This sorts every symbol, so callers
    /// keep the result.
    pub(crate) fn profile_names(&self) -> Names<'_> {
        let table = self.naming_symbols();
        let extent = |symbol: &Symbol| Some((symbol.value(), self.extent(symbol)));
        let mut named = table.named(extent);
        named.extend(self.debug_symbols.named(extent));
        let nameless = || {
            self.functions
                .ids()
                .filter(|&id| self.functions[id].symbol().is_none())
        };
        let made_up = self.made_up_names.get_or_init(|| {
            nameless()
                .flat_map(|id| {
                    made_up_name(self.functions[id].address)
                        .into_bytes()
                        .into_iter()
                        .chain([0])
                })
                .collect()
        });
        named.extend(
            nameless()
                .zip(made_up.split(|&byte| byte == 0))
                .map(|(id, name)| {
                    let Function { address, size, .. } = self.functions[id];
                    // Where the debug file has a real name, the made-up one gets no size. It is
                    // then still found in a profile, but the real name is the one that is written.
                    let size = if self.debug_name(address).is_some() {
                        0
                    } else {
                        size
                    };
                    NamedSymbol {
                        name,
                        file: &[],
                        address,
                        size: size.into(),
                        local: false,
                    }
                }),
        );
        Names::new(named)
    }
}
