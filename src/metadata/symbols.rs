//! `.symtab` names the new code and its fragments; `.dynsym` follows the addresses that moved.

use std::borrow::Cow;
use std::io::Write;

use anyhow::{Result, ensure};
use hashbrown::HashMap;
use object::elf::{self, SymbolInfo, SymbolSection};
use object::{LittleEndian as LE, U16, U32, U64, pod};
use rayon::prelude::*;
use relace_linker::{AddressMap, EdgeKind, Label, LinkGraph};

use super::hot_marks::hot_marks;
use crate::Fate;
use crate::emit::{Code, Fragment, Group, NewBody, Patch};
use crate::input::part_names::{FRAGMENT_MARK, OLD_BODY_SUFFIX};
use crate::input::{Input, Symbol, SymbolFacts};
use crate::output::{Content, Placing, SymbolTables};
use crate::passes::Temperature;
use crate::plan::Plan;
use crate::reuse::Reuse;

const SYMBOLS_PER_TASK: usize = 16 * 1024;
/// The file symbol that BOLT puts before the symbols it adds, so they join no real file.
const PSEUDO_FILE: &[u8] = b"bolt-pseudo.o";

pub(crate) struct SymbolWriter<'a, 'data> {
    pub(crate) input: &'a Input<'data>,
    pub(crate) plan: &'a Plan<'a>,
    pub(crate) map: &'a AddressMap,
    pub(crate) bodies: &'a [NewBody],
    /// Whether fragments are named for their temperature, and not numbered.
    pub(crate) is_three_way: bool,
    /// Further names, for what is no function of the input.
    pub(crate) labels: &'a [Label],
    pub(crate) reuse: &'a Reuse,
    pub(crate) placing: Placing<'a>,
}

/// New symbols, whose names count from the start of `names`.
#[derive(Default)]
struct Additions {
    symbols: Vec<Symbol>,
    /// Those of local functions, each with the index of the function's symbol. They stand beside
    /// it, as only the file tells perf2bolt which of several namesakes a fragment is of.
    beside: Vec<(usize, Symbol)>,
    names: Vec<u8>,
}

impl Additions {
    /// Ends the name that was written to `names` from `name` on, and adds its symbol.
    fn finish(
        &mut self,
        name: usize,
        kind: elf::SymbolType,
        section: SymbolSection,
        address: u64,
        size: u64,
    ) {
        self.names.push(0);
        self.symbols.push(Symbol {
            st_name: U32::new(LE, name as u32),
            st_info: SymbolInfo::new(elf::STB_LOCAL, kind),
            st_other: elf::SymbolOther(0),
            st_shndx: U16::new(LE, section),
            st_value: U64::new(LE, address),
            st_size: U64::new(LE, size),
        });
    }
}

impl<'data> SymbolWriter<'_, 'data> {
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

    /// `None` for a stripped input, whose output is stripped too.
    pub(crate) fn tables(
        &self,
        code: &Code,
        graph: &LinkGraph,
    ) -> Result<Option<SymbolTables<'data>>> {
        let old = &self.input.symbols;
        if old.symbols.is_empty() {
            return Ok(None);
        }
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
        for mut additions in self.additions(code, graph) {
            ensure!(
                u32::try_from(names_size + additions.names.len()).is_ok(),
                "the symbol names outgrow 4 GiB"
            );
            let of_locals = additions.beside.iter_mut().map(|it| &mut it.1);
            for symbol in additions.symbols.iter_mut().chain(of_locals) {
                symbol.st_name = U32::new(LE, symbol.st_name.get(LE) + names_size as u32);
            }
            names_size += additions.names.len();
            added.push(pod::bytes_of_slice(&additions.symbols).to_vec().into());
            beside.append(&mut additions.beside);
            names.push(additions.names.into());
        }
        beside.par_sort_by_key(|it| it.0);
        let mut symbols = update(locals, &beside);
        symbols.extend(added);
        let locals =
            (symbols.iter().map(|piece| piece.len()).sum::<usize>() / size_of::<Symbol>()) as u32;
        symbols.extend(update(globals, &[]));
        let (marks, mark_names) = hot_marks(
            old.strings,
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

    fn additions(&self, code: &Code, graph: &LinkGraph) -> Vec<Additions> {
        let first_numbers = self.first_numbers(code);
        let mut file = Additions {
            names: PSEUDO_FILE.to_vec(),
            ..Additions::default()
        };
        file.finish(0, elf::STT_FILE, elf::SHN_ABS, 0, 0);
        for label in self.labels {
            let address =
                graph.block_address(label.block).unwrap_or_default() + u64::from(label.offset);
            let (name, section) = (file.names.len(), self.section_at(address));
            let is_code = self.placing.sections[usize::from(section.0)].is_executable();
            let kind = if is_code {
                elf::STT_FUNC
            } else {
                elf::STT_OBJECT
            };
            file.names.extend(label.name.as_bytes());
            file.finish(name, kind, section, address, label.size);
        }
        let mut all = vec![file];
        all.par_extend(
            code.groups
                .par_iter()
                .zip(&first_numbers)
                .map(|(group, numbers)| self.name_fragments(group, graph, numbers)),
        );
        all
    }

    /// For each group's split functions, the number of the first fragment. Local functions share
    /// names, and some compilers number cold parts too, so numbering goes on where those stop.
    fn first_numbers(&self, code: &Code) -> Vec<Vec<u32>> {
        let old = &self.input.symbols;
        let mut next: HashMap<Cow<[u8]>, u32> = HashMap::new();
        let finder = memchr::memmem::FinderRev::new(FRAGMENT_MARK);
        if memchr::memmem::find(old.strings, FRAGMENT_MARK.as_bytes()).is_some() {
            for name in old.symbols.iter().map(|symbol| old.name(symbol)) {
                let Some((stem, mark)) = finder.rfind(name).map(|position| name.split_at(position))
                else {
                    continue;
                };
                let number = str::from_utf8(&mark[FRAGMENT_MARK.len()..])
                    .ok()
                    .and_then(|it| it.parse::<u32>().ok());
                let first_free = next.entry(stem.into()).or_default();
                *first_free = number.map_or(0, |it| it.saturating_add(1)).max(*first_free);
            }
        }
        let mut take = |fragments: &[Fragment]| {
            let first_free = next
                .entry(self.input.name(fragments[0].function))
                .or_default();
            std::mem::replace(
                first_free,
                first_free.saturating_add(fragments.len() as u32 - 1),
            )
        };
        code.groups
            .iter()
            .map(|group| {
                group
                    .functions()
                    .filter(|it| it.len() > 1)
                    .map(&mut take)
                    .collect()
            })
            .collect()
    }

    /// `NAME.cold.N` for each fragment after the first, and `NAME.org.0` for an old body that runs.
    fn name_fragments<'group>(
        &self,
        group: &'group Group,
        graph: &LinkGraph,
        first_numbers: &[u32],
    ) -> Additions {
        let mut added = Additions::default();
        let mut first_numbers = first_numbers.iter().copied();
        // A folded function has no fragments of its own.
        let with_twins = |fragments: &'group [Fragment]| {
            let twins = self.plan.folds.twins(fragments[0].function);
            [(fragments[0].function, fragments)]
                .into_iter()
                .chain(twins.map(|id| (id, &[][..])))
        };
        for (id, fragments) in group.functions().flat_map(with_twins) {
            let function = &self.input.functions[id];
            let old_body_runs = self.plan.fate(id) != Fate::Reclaimed;
            if fragments.len() <= 1 && !old_body_runs && function.symbol().is_some() {
                continue;
            }
            let (name, first_added) = (self.input.name(id), added.symbols.len());
            let first_number = if fragments.len() > 1 {
                first_numbers.next()
            } else {
                None
            };
            for fragment in fragments
                .iter()
                .filter(|it| it.ordinal > 0 || function.symbol().is_none())
            {
                let start = added.names.len();
                added.names.extend_from_slice(&name);
                if fragment.ordinal > 0 && self.is_three_way {
                    let is_warm = fragment.temperature == Temperature::Warm;
                    added
                        .names
                        .extend(if is_warm { b".warm" } else { b".cold" });
                } else if let Some(first) = first_number.filter(|_| fragment.ordinal > 0) {
                    write!(
                        added.names,
                        "{FRAGMENT_MARK}{}",
                        u64::from(first) + u64::from(fragment.ordinal) - 1
                    )
                    .ok();
                }
                let range = group.range(fragment, graph);
                added.finish(
                    start,
                    elf::STT_FUNC,
                    self.section_at(range.start),
                    range.start,
                    range.end - range.start,
                );
            }
            if old_body_runs {
                let start = added.names.len();
                added.names.extend(name.iter().chain(OLD_BODY_SUFFIX));
                added.finish(
                    start,
                    elf::STT_FUNC,
                    self.section_at(function.address),
                    function.address,
                    function.size.into(),
                );
            }
            let is_local = |&index: &usize| self.input.symbols.symbols[index].is_local();
            if let Some(index) = function.symbol().filter(is_local) {
                let own = added.symbols.drain(first_added..);
                added.beside.extend(own.map(|symbol| (index, symbol)));
            }
        }
        added
    }
}
