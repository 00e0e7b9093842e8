//! Answers the objects' references to what they do not define.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hashbrown::HashMap;
use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use relace_linker::{
    AddressMap, Batch, BlockId, Edge, EdgeKind, LinkGraph, Outside, Protection, Request, Section,
    SymbolId, Target, demangle,
};

use super::entries::Entry;
use super::graft::Sections;
use super::libraries::{self, Export, Libraries};
use super::lookup::{Lookup, REAL};
use crate::binary::{Input, Symbol, SymbolFacts};
use crate::isa::RelocationKind;
use crate::rewrite::plan::Plan;

enum Binding {
    /// An address of the input. If the code there moves, this is what pointers to it hold.
    Own(u64),
    /// The same, unless that function is diverted.
    Real(u64),
    /// An entry of `.dynsym`, and its name.
    Dynamic(u32, String),
}

/// A word that the loader must fill in.
pub(super) struct Pointer {
    pub(super) block: BlockId,
    pub(super) edge: Edge,
    /// An entry of `.dynsym`; without one, the target is in the file.
    pub(super) symbol: Option<u32>,
}

pub(super) struct Bindings<'a> {
    pub(super) lookup: &'a Lookup<'a>,
    pub(super) input: &'a Input<'a>,
    path: &'a Path,
    folders: &'a [PathBuf],
    libraries: OnceCell<Libraries>,
    bound: HashMap<SymbolId, Binding>,
    /// What the objects call each symbol that they got.
    names: HashMap<Target, String>,
    /// They follow the entries that `.dynsym` has.
    pub(super) new_imports: Vec<Export>,
}

impl<'a> Bindings<'a> {
    pub(super) fn new(lookup: &'a Lookup<'a>, path: &'a Path, folders: &'a [PathBuf]) -> Self {
        Self {
            lookup,
            input: lookup.input,
            path,
            folders,
            libraries: OnceCell::new(),
            names: HashMap::new(),
            bound: HashMap::new(),
            new_imports: Vec::new(),
        }
    }

    fn bind(&mut self, binding: Binding, graph: &mut LinkGraph) -> Target {
        let symbol = graph.add_symbols(1);
        self.bound.insert(symbol, binding);
        symbol.into()
    }

    /// What a pointer that held `address` holds in the output.
    pub(super) fn own(&mut self, address: u64, graph: &mut LinkGraph) -> Target {
        self.bind(Binding::Own(address), graph)
    }

    pub(super) fn answer(
        &mut self,
        request: &Request,
        graph: &mut LinkGraph,
    ) -> Result<Option<Outside>> {
        let name = request.name;
        ensure!(
            !request.is_thread_local,
            "a patch cannot use thread-local variables, such as `{}`",
            demangle(name)
        );
        let found = self.find(name, request.has_fallback, graph)?;
        if let Some(Outside::Near(target) | Outside::Far(target)) = found {
            self.names.insert(target, name.to_owned());
        }
        Ok(found)
    }

    pub(super) fn libraries(&self) -> &Libraries {
        (self.libraries).get_or_init(|| libraries::read(&self.input.file, self.path, self.folders))
    }

    pub(super) fn name_of(&self, target: Target) -> Option<&str> {
        self.names.get(&target).map(String::as_str)
    }

    /// Whether the objects use anything of the binary or its libraries.
    pub(super) fn is_used(&self) -> bool {
        !self.bound.is_empty()
    }

    /// Whether they call the old body of the function at `address`.
    pub(super) fn uses_old(&self, address: u64) -> bool {
        (self.bound.values()).any(|it| matches!(*it, Binding::Real(it) if it == address))
    }

    /// Whether they name the function at `address` without defining it.
    pub(super) fn uses_entry(&self, address: u64) -> bool {
        (self.bound.values()).any(|it| matches!(*it, Binding::Own(it) if it == address))
    }

    /// Binds `name`. With a fallback, only what the binary itself has will do.
    pub(super) fn find(
        &mut self,
        name: &str,
        has_fallback: bool,
        graph: &mut LinkGraph,
    ) -> Result<Option<Outside>> {
        let file = &self.input.file;
        if let Some(real) = name.strip_prefix(REAL)
            && let Some(id) = self.lookup.function(real)?
        {
            let address = self.input.functions[id].address;
            return Ok(Some(Outside::Near(
                self.bind(Binding::Real(address), graph),
            )));
        }
        // The program may override what a library exports, or hold its own copy of a variable.
        let is_up_to_loader = |symbol: &Symbol| {
            symbol.section().is_none()
                || symbol.st_info.st_type() == elf::STT_GNU_IFUNC
                || (!file.is_program() && symbol.st_visibility() == elf::STV_DEFAULT)
        };
        if let Some((index, _)) = self.lookup.dynamic(name).filter(|it| is_up_to_loader(it.1)) {
            let binding = Binding::Dynamic(index, name.to_owned());
            return Ok(Some(Outside::Far(self.bind(binding, graph))));
        }
        // Some file's `static` of the same name must not stand in for a library's symbol.
        let is_in_library = || self.libraries().exports.contains_key(name);
        let definition = match self.lookup.definition(name) {
            Ok(Some(symbol)) if symbol.is_local() && is_in_library() => None,
            Err(_) if is_in_library() => None,
            Err(_) if has_fallback => None,
            outcome => outcome?,
        };
        let address = match definition {
            Some(symbol) if symbol.st_info.st_type() == elf::STT_GNU_IFUNC => {
                return self.chosen_by(symbol.value(), graph).map(Some);
            }
            Some(symbol) => Some(symbol.value()),
            // Only unloading looks at the handle, and a program is never unloaded.
            None if name == "__dso_handle" && file.is_program() => Some(file.loads[0].address),
            None => (self.lookup.by_address(name)).map(|id| self.input.functions[id].address),
        };
        if let Some(address) = address {
            return Ok(Some(Outside::Near(self.own(address, graph))));
        } else if has_fallback {
            return Ok(None);
        }
        let Some(export) = self.libraries().exports.get(name).cloned() else {
            return Ok(None);
        };
        let known = self.new_imports.iter().position(|it| it.name == name);
        let position = known.unwrap_or(self.new_imports.len());
        self.new_imports.extend(known.is_none().then_some(export));
        let index = self.input.dynamic_symbols.symbols.len() + position;
        let binding = Binding::Dynamic(index as u32, name.to_owned());
        Ok(Some(Outside::Far(self.bind(binding, graph))))
    }

    /// A stub that jumps to what `resolver` chose when the program started.
    fn chosen_by(&self, resolver: u64, graph: &mut LinkGraph) -> Result<Outside> {
        let tables = self.input.file.sections.iter();
        let tables = tables.filter(|it| it.kind == elf::SHT_RELA && it.is_loaded());
        let entry = tables
            .flat_map(|it| it.records::<Rela64<LE>>())
            .find(|entry| {
                self.input.file.relocation_kind(entry) == RelocationKind::IndirectRelative
                    && entry.r_addend.get(LE) as u64 == resolver
            });
        let entry =
            entry.with_context(|| format!("it never calls the resolver at {resolver:#x}"))?;
        let mut batch = Batch::default();
        let stub = batch.start_block(
            graph.add_section(Section::new(".iplt", Protection::ReadExecute)),
            16,
        );
        self.input
            .isa
            .patching
            .jump_through(Target::Absolute(entry.r_offset.get(LE)), &mut batch)?;
        Ok(Outside::Near(graph.append(batch).block(stub).into()))
    }

    /// Leads `__real_NAME` to the old bodies, and gives each replacement the address that the
    /// binary's pointers hold, so that the two sides agree on it.
    pub(super) fn adopt(&mut self, entries: &[Entry], graph: &mut LinkGraph) {
        let address_of = |entry: &Entry| self.input.functions[entry.function].address;
        let old_bodies: HashMap<u64, BlockId> = entries
            .iter()
            .map(|it| (address_of(it), it.old_body))
            .collect();
        self.bound.retain(|&symbol, binding| match binding {
            Binding::Real(address) if let Some(&block) = old_bodies.get(address) => {
                graph.define(symbol, block, 0);
                false
            }
            _ => true,
        });
        for entry in entries {
            let binding = |symbol| (symbol, Binding::Own(address_of(entry)));
            self.bound
                .extend(entry.symbols.iter().copied().map(binding));
        }
    }

    /// Lists the pointers that the loader must fill in, and refuses those that it cannot.
    pub(super) fn pointers(&self, sections: &Sections, graph: &LinkGraph) -> Result<Vec<Pointer>> {
        let mut pointers = Vec::new();
        for block in sections.blocks(graph) {
            let protection = graph.section(graph.block_section(block)).protection();
            for edge in graph.edges(block) {
                let binding = match edge.target {
                    Target::Symbol(symbol) => self.bound.get(&symbol),
                    _ => None,
                };
                let is_word =
                    edge.kind == EdgeKind::Pointer64 && protection == Protection::ReadWrite;
                let is_absolute = matches!(
                    edge.kind,
                    EdgeKind::Pointer64
                        | EdgeKind::Pointer32
                        | EdgeKind::Pointer32Signed
                        | EdgeKind::Pointer16
                );
                let moves = self.input.file.is_position_independent()
                    && (binding.is_some() || graph.locate(edge.target).is_some());
                let symbol = match binding {
                    Some(Binding::Dynamic(index, _)) if is_word => Some(*index),
                    Some(Binding::Dynamic(_, name)) if edge.kind != EdgeKind::KeepAlive => bail!(
                        "only the loader knows where `{}` is; compile the patch with -fPIC",
                        demangle(name)
                    ),
                    _ if !(moves && is_absolute) => continue,
                    _ if is_word => None,
                    _ => bail!("it can be loaded at any address; compile the patch with -fPIC"),
                };
                pointers.push(Pointer {
                    block,
                    edge,
                    symbol,
                });
            }
        }
        Ok(pointers)
    }

    /// Gives the symbols their values, once the code is linked.
    pub(super) fn define(&self, plan: &Plan, map: &AddressMap, graph: &mut LinkGraph) {
        for (&symbol, binding) in &self.bound {
            let value = match *binding {
                Binding::Own(address) | Binding::Real(address) => plan.pointer_value(address, map),
                Binding::Dynamic(..) => 0,
            };
            graph.define_absolute(symbol, value);
        }
    }
}
