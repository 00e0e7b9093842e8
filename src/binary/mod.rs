//! The input file as typed views, and the functions in it.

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
pub(crate) use self::functions::{Function, Functions, NamedSymbol, Names, Traits};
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

/// Refuses, with the cause, a sound file that must stay as it is. It lies at `path`.
pub(crate) fn check_rewritable(file: &Elf, path: &Path) -> Result<()> {
    protected::check_supported(file).and_then(|()| protected::check_whole_file(file, path))
}

/// What the file says about itself, before any function is decoded.
pub(crate) struct Input<'data> {
    /// The same as the file's.
    pub(crate) isa: &'static Isa,
    pub(crate) file: Elf<'data>,
    pub(crate) symbols: SymbolTable<'data>,
    pub(crate) dynamic_symbols: SymbolTable<'data>,
    /// Those of a stripped file's separate debug file. They name functions, and decide nothing else.
    debug_symbols: SymbolTable<'data>,
    /// The address and index of each of them that names a function. Sorted.
    debug_names: Vec<(u64, usize)>,
    pub(crate) eh_frame: EhFrame<'data>,
    pub(crate) functions: Functions,
    /// The made-up names of the functions that have no symbol, each followed by a zero byte.
    made_up_names: OnceLock<Vec<u8>>,
}

impl<'data> Input<'data> {
    pub(crate) fn read(bytes: &'data [u8]) -> Result<Self> {
        let file = Elf::parse(bytes)?;
        protected::check_supported(&file)?;
        Self::of_any(file)
    }

    /// Also refuses the files that can be examined, but not written anew. This one lies at `path`.
    pub(crate) fn read_to_rewrite(bytes: &'data [u8], path: &Path) -> Result<Self> {
        let file = Elf::parse(bytes)?;
        check_rewritable(&file, path)?;
        Self::of_any(file)
    }

    /// Also takes the files that must not be rewritten, such as our own output.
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

    /// Lets the symbols of a separate debug file name the functions that have no name.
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

    /// The table that [`Function::symbol`] indexes.
    pub(crate) fn naming_symbols(&self) -> &SymbolTable<'data> {
        if self.symbols.symbols.is_empty() {
            &self.dynamic_symbols
        } else {
            &self.symbols
        }
    }

    pub(crate) fn code(&self, id: FunctionId) -> &'data [u8] {
        self.file.bytes_in(self.functions[id].range())
    }

    /// The function's unwind entry.
    pub(crate) fn fde(&self, id: FunctionId) -> Option<&Fde> {
        Some(&self.eh_frame.entries[self.functions[id].fde_index()?])
    }

    /// The function's symbol, or a name made from its address.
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

    /// The names that profiles and function lists use.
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
                    // A made-up name is still understood where a real one is known, but not written.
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
