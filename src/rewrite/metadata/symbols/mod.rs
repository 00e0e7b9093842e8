//! `.symtab` names the new code and its fragments. `.dynsym` follows the addresses that moved, and
//! names the new code of exported functions.

mod added;
mod exports;
mod hashes;
mod hot_marks;

use std::borrow::Cow;

use anyhow::{Result, ensure};
use object::elf::SymbolSection;
use object::{LittleEndian as LE, U16, U32, U64, pod};
use rayon::prelude::*;
use relace_linker::{AddressMap, EdgeKind, Label, LinkGraph};

pub(crate) use self::exports::Exports;
use self::hot_marks::hot_marks;
use crate::binary::{HOT_BOUNDS, Input, Symbol, SymbolFacts};
use crate::rewrite::emit::{Code, NewBody, Patch};
use crate::rewrite::output::{Content, Placing, SymbolTables};
use crate::rewrite::place::reuse::Reuse;
use crate::rewrite::plan::Plan;

const SYMBOLS_PER_TASK: usize = 16 * 1024;

pub(crate) struct SymbolWriter<'a, 'data> {
    pub(crate) input: &'a Input<'data>,
    pub(crate) plan: &'a Plan<'a>,
    pub(crate) map: &'a AddressMap,
    pub(crate) bodies: &'a [NewBody],
    /// Further names, for what is no function of the input.
    pub(crate) labels: &'a [Label],
    pub(crate) reuse: &'a Reuse,
    pub(crate) placing: Placing<'a>,
}

impl<'data> SymbolWriter<'_, 'data> {
    fn is_stripped(&self) -> bool {
        self.input.symbols.symbols.is_empty()
    }

    /// The output section that holds new bytes at `address`. New sections come last.
    fn section_at(&self, address: u64) -> SymbolSection {
        let sections = self.placing.sections;
        SymbolSection(
            sections
                .iter()
                .rposition(|it| it.is_loaded() && it.range().contains(&address))
                .unwrap_or(0) as u16,
        )
    }

    /// The symbol as the output has it, or `None` if what it names is gone.
    /// `follows` says whether a function's symbol names the new body.
    fn updated(&self, symbol: &Symbol, follows: impl Fn(u64) -> bool) -> Option<Symbol> {
        let Some(old_index) = symbol.section() else {
            return Some(*symbol);
        };
        let index = *self
            .placing
            .indices
            .get(old_index)
            .filter(|&&index| index != 0)?;
        let is_overwritten = symbol.names_an_address() && self.reuse.overwrites(symbol.value());
        let moved = ((symbol.is_function() || is_overwritten) && follows(symbol.value()))
            .then(|| self.map.output(symbol.value()))
            .flatten();
        let (section, address, size) =
            match moved.zip(self.input.functions.containing(symbol.value())) {
                Some((address, id)) => {
                    let body = self.bodies[id.index()];
                    let size = if self.input.functions[id].address == symbol.value() {
                        (body.address + u64::from(body.size)).saturating_sub(address)
                    } else {
                        0
                    };
                    (self.section_at(address), address, size)
                }
                None if is_overwritten => return None,
                None => {
                    let shift = self.placing.sections[usize::from(index)]
                        .address
                        .wrapping_sub(self.input.file.sections[old_index].address);
                    (
                        SymbolSection(index),
                        symbol.value().wrapping_add(shift),
                        symbol.size(),
                    )
                }
            };
        Some(Symbol {
            st_shndx: U16::new(LE, section),
            st_value: U64::new(LE, address),
            st_size: U64::new(LE, size),
            ..*symbol
        })
    }

    /// An exported function's address is the one that pointers to it hold.
    pub(crate) fn dynamic_patches(&self) -> Vec<Patch> {
        let table = &self.input.dynamic_symbols;
        let patches = table
            .symbols
            .par_iter()
            .enumerate()
            .with_min_len(SYMBOLS_PER_TASK)
            .flat_map_iter(|(index, old)| {
                let new = self
                    .updated(old, |address| self.plan.moved_pointer(address).is_some())
                    .unwrap_or(*old);
                let place = table.address + (index * size_of::<Symbol>()) as u64;
                let section = |symbol: &Symbol| u64::from(symbol.st_shndx.get(LE).0);
                [
                    (6, EdgeKind::Pointer16, section(old), section(&new)),
                    (8, EdgeKind::Pointer64, old.value(), new.value()),
                    (16, EdgeKind::Pointer64, old.size(), new.size()),
                ]
                .into_iter()
                .filter(|(.., old, new)| old != new)
                .map(move |(offset, kind, _, new)| Patch::field(place + offset, kind, new))
            });
        patches.collect()
    }

    /// A stripped input gets a table of its exported names, if any of their code moved: gdb and perf
    /// do not see all of `exports`, and could not tell an entry from the other parts if they did.
    pub(crate) fn tables(
        &self,
        code: &Code,
        exports: &Exports,
        replaces_hot_marks: bool,
        graph: &LinkGraph,
    ) -> Result<Option<SymbolTables<'data>>> {
        if self.is_stripped() && exports.is_empty() {
            return Ok(None);
        }
        let old = self.input.naming_symbols();
        let update = |symbols: &[Symbol], beside: &[(usize, Symbol)]| -> Content<'data> {
            let tasks = symbols.par_chunks(SYMBOLS_PER_TASK).enumerate();
            let tasks = tasks.map(|(task, symbols)| {
                let first = task * SYMBOLS_PER_TASK;
                let mut beside = beside[beside.partition_point(|it| it.0 < first)..]
                    .iter()
                    .peekable();
                let mut bytes = Vec::with_capacity(size_of_val(symbols));
                for (index, old) in (first..).zip(symbols) {
                    while let Some((_, added)) = beside.next_if(|it| it.0 == index) {
                        bytes.extend_from_slice(pod::bytes_of(added));
                    }
                    if replaces_hot_marks
                        && HOT_BOUNDS.contains(&self.input.naming_symbols().name(old))
                    {
                        continue;
                    }
                    if let Some(new) = self.updated(old, |it| self.plan.moved_code(it).is_some()) {
                        bytes.extend_from_slice(pod::bytes_of(&new));
                    }
                }
                Cow::Owned(bytes)
            });
            tasks.collect()
        };
        let (locals, globals) = old
            .symbols
            .split_at(old.symbols.iter().take_while(|it| it.is_local()).count());
        let (mut added, mut beside): (Content, _) = (Vec::new(), Vec::new());
        let mut names: Content = vec![old.strings.into()];
        let mut names_size = old.strings.len();
        for mut more in self.added(code, graph)? {
            ensure!(
                u32::try_from(names_size + more.names.len()).is_ok(),
                "the symbol names outgrow 4 GiB"
            );
            let of_locals = more.beside.iter_mut().map(|it| &mut it.1);
            for symbol in more.symbols.iter_mut().chain(of_locals) {
                symbol.st_name = U32::new(LE, symbol.st_name.get(LE) + names_size as u32);
            }
            names_size += more.names.len();
            added.push(pod::bytes_of_slice(&more.symbols).to_vec().into());
            beside.append(&mut more.beside);
            names.push(more.names.into());
        }
        beside.par_sort_by_key(|it| it.0);
        let mut symbols = update(locals, &beside);
        symbols.extend(added);
        let locals =
            (symbols.iter().map(|piece| piece.len()).sum::<usize>() / size_of::<Symbol>()) as u32;
        symbols.extend(update(globals, &[]));
        let (marks, mark_names) = hot_marks(
            if replaces_hot_marks { &[] } else { old.strings },
            self.placing.sections,
            self.reuse.window.clone(),
            names_size,
        );
        symbols.push(pod::bytes_of_slice(&marks).to_vec().into());
        names.push(mark_names.into());
        Ok(Some(SymbolTables {
            symbols,
            locals,
            names,
        }))
    }
}
