//! The input file as typed views, and the functions in it.

mod described;
mod discovery;
mod elf;
mod exceptions;
mod frames;
mod functions;
mod headers;
mod hot_bounds;
mod names;
mod notes;
pub(crate) mod part_names;
pub(crate) mod probes;
mod refusals;
mod runtimes;
pub(crate) mod sframe;
mod symbols;
mod unframed;
mod unwind_rules;

use std::borrow::Cow;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};

pub(crate) use self::described::DescribedCode;
pub(crate) use self::elf::{ADDRESS_LIMIT, Elf, Section, Segment, headers_size};
pub(crate) use self::exceptions::{CallSite, ExceptionTable, Extent, Handlers};
pub(crate) use self::frames::{Common, Frame, Frames};
pub(crate) use self::functions::{Function, Functions, Traits};
pub(crate) use self::headers::{TABLE_SECTION, UNLISTED_SYMBOLS_SECTION, read_any_sections};
pub(crate) use self::hot_bounds::{BoundField, BoundUse, HOT_BOUNDS, hot_bound_uses};
pub(crate) use self::names::{NamedSymbol, Names};
pub(crate) use self::notes::{Note, build_id_note, notes};
pub(crate) use self::refusals::{
    INFO_PREFIX, INFO_SECTION, OWN_INFO_SECTION, check as check_refusals, is_our_output,
};
pub(crate) use self::runtimes::foreign_code;
pub(crate) use self::symbols::{Symbol, SymbolFacts, SymbolTable};
pub(crate) use self::unwind_rules::{FrameAddress, Rule, Rules, State};
use crate::ir::FunctionId;

/// The name of a function that has no symbol.
pub(crate) fn made_up_name(address: u64) -> String {
    format!("function_{address:x}")
}

/// The address that such a name stands for.
pub(crate) fn made_up_address(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_prefix("function_")?, 16).ok()
}

/// What the file says about itself, before any function is decoded.
pub(crate) struct Input<'data> {
    pub(crate) file: Elf<'data>,
    pub(crate) symbols: SymbolTable<'data>,
    pub(crate) dynamic_symbols: SymbolTable<'data>,
    pub(crate) frames: Frames<'data>,
    pub(crate) functions: Functions,
    /// The made-up names of the functions that have no symbol, each followed by a zero byte.
    made_names: OnceLock<Vec<u8>>,
}

impl<'data> Input<'data> {
    pub(crate) fn read(bytes: &'data [u8]) -> Result<Self> {
        let file = Elf::parse(bytes)?;
        refusals::check(&file)?;
        Self::of_any(file)
    }

    /// Also takes the files that must not be rewritten, such as our own output.
    pub(crate) fn of_any(file: Elf<'data>) -> Result<Self> {
        let symbols = SymbolTable::read(&file, SHT_SYMTAB);
        let dynamic_symbols = SymbolTable::read(&file, SHT_DYNSYM);
        let frames = Frames::read(&file).context("cannot read .eh_frame")?;
        let naming = if symbols.symbols.is_empty() {
            &dynamic_symbols
        } else {
            &symbols
        };
        let functions = discovery::discover(&file, naming, &frames)?;
        Ok(Self {
            file,
            symbols,
            dynamic_symbols,
            frames,
            functions,
            made_names: OnceLock::new(),
        })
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
    pub(crate) fn frame(&self, id: FunctionId) -> Option<&Frame> {
        Some(&self.frames.entries[self.functions[id].frame()?])
    }

    /// The function's symbol, or a name made from its address.
    pub(crate) fn name(&self, id: FunctionId) -> Cow<'data, [u8]> {
        let (function, table) = (&self.functions[id], self.naming_symbols());
        match function.symbol() {
            Some(index) => table.name(&table.symbols[index]).into(),
            None => made_up_name(function.address).into_bytes().into(),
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
        let mut named = table.named(|symbol| Some((symbol.value(), self.extent(symbol))));
        let nameless = || {
            self.functions
                .ids()
                .filter(|&id| self.functions[id].symbol().is_none())
        };
        let made = self.made_names.get_or_init(|| {
            nameless()
                .flat_map(|id| self.name(id).into_owned().into_iter().chain([0]))
                .collect()
        });
        named.extend(
            nameless()
                .zip(made.split(|&byte| byte == 0))
                .map(|(id, name)| {
                    let Function { address, size, .. } = self.functions[id];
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
