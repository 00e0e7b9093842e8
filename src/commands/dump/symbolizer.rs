//! Names addresses for the printed IR, by the input's functions, symbols and sections.

use std::ops::Range;

use object::elf;
use relace_linker::{Batch, LocalBlock, SymbolId, Target};

use crate::binary::{Input, Section, SymbolFacts};
use crate::ir::FunctionId;
use crate::ir::print::{Symbolizer, with_addend};
use crate::profile::PltStubNames;

pub(super) struct InputSymbolizer<'a> {
    input: &'a Input<'a>,
    plt: PltStubNames,
    /// The extent and name of each symbol that has a size, by address. Symbols without one are left
    /// out, because linkers add their own, such as `_edata`, wherever a section happens to end.
    variables: Vec<(Range<u64>, &'a [u8])>,
    /// In instrumented code, the routine that records the targets of indirect calls.
    pub(super) recorder: Option<SymbolId>,
}

/// Stands for the linker block of one of a unit's guarded copies of jump tables. A dump links
/// nothing, so any distinct blocks will do.
pub(super) fn guarded_copy_block(copy: u32) -> LocalBlock {
    Batch::default().next_block().offset(copy)
}

/// The function's symbol, not demangled, or a name made from its address.
pub(super) fn function_name(input: &Input, id: FunctionId) -> String {
    with_offset(&input.name(id), 0)
}

/// The name is escaped, so that nothing in it can break its line or steer a terminal.
fn with_offset(name: &[u8], offset: u64) -> String {
    let name = String::from_utf8_lossy(name);
    match offset {
        0 => name.escape_debug().to_string(),
        _ => format!("{}+{offset:#x}", name.escape_debug()),
    }
}

impl<'a> InputSymbolizer<'a> {
    pub(super) fn new(input: &'a Input<'a>) -> Self {
        let table = input.naming_symbols();
        let sized = (table.symbols.iter()).filter(|it| it.names_an_address() && it.size() > 0);
        let mut variables = Vec::from_iter(sized.filter(|it| !it.is_function()).map(|it| {
            let extent = it.value()..it.value().saturating_add(it.size());
            (extent, table.name(it))
        }));
        variables.sort_unstable_by_key(|(extent, name)| (extent.start, extent.end, *name));
        Self {
            input,
            plt: PltStubNames::read(input),
            variables,
            recorder: None,
        }
    }

    /// The name of the smallest known thing that holds `address`, and the offset in that thing.
    fn locate_data(&self, address: u64) -> Option<(&[u8], u64)> {
        let in_variable = || {
            let started = self.variables.partition_point(|it| it.0.start <= address);
            let (extent, name) = self.variables[..started].last()?;
            (extent.contains(&address)).then(|| (*name, address - extent.start))
        };
        let in_section = || {
            // `.tbss` takes no room in the image, so its addresses are those of the next section.
            let is_template = |it: &Section| it.has(elf::SHF_TLS) && it.kind == elf::SHT_NOBITS;
            let mut sections = self.input.file.sections.iter();
            let holder = sections
                .find(|it| it.is_loaded() && !is_template(it) && it.range().contains(&address))?;
            Some((holder.name, address - holder.address))
        };
        (self.plt.stub_at(address).or_else(in_variable)).or_else(in_section)
    }
}

impl Symbolizer for InputSymbolizer<'_> {
    fn address(&self, address: u64) -> String {
        let functions = &self.input.functions;
        if let Some(id) = functions.containing(address) {
            return with_offset(&self.input.name(id), address - functions[id].address);
        }
        match self.locate_data(address) {
            Some((name, offset)) => with_offset(name, offset),
            None => format!("{address:#x}"),
        }
    }

    fn link_target(&self, target: Target, addend: i64) -> String {
        let name = match target {
            Target::Absolute(address) => self.address(address),
            Target::Symbol(symbol) if Some(symbol) == self.recorder => "recorder".into(),
            // Inserted code refers to no other symbol.
            Target::Symbol(_) => "counters".into(),
            // A guarded load adds this field to a register that holds the address of the old table,
            // so the addend subtracts that address.
            Target::Local(_) | Target::Block(_) => {
                let table = self.address(addend.wrapping_neg() as u64);
                return format!("the guarded copy of {table}, minus {table}");
            }
        };
        with_addend(name, addend)
    }
}
