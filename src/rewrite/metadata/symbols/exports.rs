//! Adds entries to `.dynsym`, so that all of an exported function's code has its name.
//!
//! `dladdr`, and so `backtrace_symbols`, knows no other symbol table. The function's own entry is
//! not enough: it must hold the address that all pointers to the function agree on, which may be
//! the old one, and it covers only one range. So we add *aliases*, which repeat the entry with
//! other ranges. For a function that was split, and whose old entry forwards to the new body:
//!
//! ```text
//! index  binding  name  covers
//!     7  GLOBAL   f     the old body          the input's entry, which lookups find
//!    41  WEAK     f     the cold fragment     alias
//!    42  WEAK     f     the hot fragment      alias
//! ```
//!
//! An alias must never be the result of a lookup by name, or a call could land in the middle of a
//! function. The aliases come last, are weak, and are hashed so that no lookup finds them (see
//! `hashes`).
//!
//! Static linkers read the table by its section header, and GNU ld warns of a name that has two
//! sizes. In a library the aliases therefore lie just past the end of the section, where only the
//! dynamic linker sees them. Nothing links against a program, so there they lie within the section,
//! where gdb and perf find them even after strip.

use std::ops::Range;

use object::elf::{self, SymbolInfo};
use object::{LittleEndian as LE, U16, U64, pod};
use rayon::prelude::*;
use relace_linker::{AddressMap, LinkGraph};

use super::{SymbolWriter, hashes};
use crate::binary::{Elf, Input, Symbol, SymbolFacts};
use crate::ir::FunctionId;
use crate::rewrite::emit::{EmittedCode, NewBody};
use crate::rewrite::output::DynamicTableExtension;
use crate::rewrite::plan::{Fate, Plan};

const SYMBOLS_PER_TASK: usize = 4 * 1024;

/// The aliases to add, in order.
pub(crate) struct ExportAliases(Vec<ExportAlias>);

struct ExportAlias {
    /// The index in `.dynsym` of the entry that it repeats.
    original: u32,
    /// The output addresses that it covers.
    range: Range<u64>,
}

/// The output range of every fragment but each function's first, sorted by function. A function
/// that was folded into an identical one shares that one's fragments.
fn secondary_fragments(
    plan: &Plan,
    code: &EmittedCode,
    graph: &LinkGraph,
) -> Vec<(FunctionId, Range<u64>)> {
    let of_groups = code.groups.par_iter().flat_map_iter(|group| {
        let secondary = group.fragments.iter().filter(|it| it.ordinal > 0);
        secondary.flat_map(|fragment| {
            let (owner, range) = (fragment.function, group.range(fragment, graph));
            let ids = std::iter::once(owner).chain(plan.folds.twins(owner));
            ids.map(move |id| (id, range.clone()))
        })
    });
    let mut fragments: Vec<_> = of_groups.filter(|it| !it.1.is_empty()).collect();
    fragments.par_sort_by_key(|it| it.0);
    fragments
}

impl ExportAliases {
    pub(crate) fn find(
        input: &Input,
        plan: &Plan,
        code: &EmittedCode,
        map: &AddressMap,
        bodies: &[NewBody],
        graph: &LinkGraph,
    ) -> Self {
        let fragments = secondary_fragments(plan, code, graph);
        let ranges_of = |symbol: &Symbol| {
            let address = symbol.value();
            // Functions in assembly often have no type.
            let is_code = symbol.is_function() || symbol.st_info.st_type() == elf::STT_NOTYPE;
            if !is_code || symbol.is_local() || !symbol.names_an_address() {
                return None;
            }
            plan.moved_code(address)?;
            let id = input.functions.containing(address)?;
            let (function, body) = (&input.functions[id], bodies[id.index()]);
            let entry = body.address..body.address + u64::from(body.size);
            let secondary = fragments[fragments.partition_point(|it| it.0 < id)..].iter();
            let secondary = secondary.take_while(|it| it.0 == id).map(|it| it.1.clone());
            // A symbol inside a function gets one alias, which ends with its fragment at the
            // latest.
            if address != function.address {
                let start = map.output(address)?;
                let holder = secondary.chain([entry]).find(|it| it.contains(&start))?;
                let part = start..holder.end.min(start.saturating_add(symbol.size()));
                return Some(vec![part]);
            }
            // A label without a size, such as the start of a section, does not name the function.
            if !symbol.is_function() && symbol.size() == 0 {
                return None;
            }
            let mut ranges: Vec<_> = secondary.collect();
            ranges.extend((plan.fate(id) == Fate::Repointed).then(|| function.range()));
            // The first fragment comes last, for readers that take the last symbol of a name. If
            // the function's own entry covers it and there are no other aliases, it needs none.
            if !ranges.is_empty() || plan.fate(id) == Fate::Forwarded {
                ranges.push(entry);
            }
            Some(ranges)
        };
        let symbols = input.dynamic_symbols.symbols.par_iter().enumerate();
        let entries = symbols
            .with_min_len(SYMBOLS_PER_TASK)
            .flat_map_iter(|(index, symbol)| {
                let ranges = ranges_of(symbol).into_iter().flatten();
                ranges.map(move |range| ExportAlias {
                    original: index as u32,
                    range,
                })
            });
        Self(entries.collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds to `extensions` space for the aliases in `.dynsym`, and their versions and hashes.
    /// Drops all aliases if one of those tables is damaged, or if `.dynamic` and the section
    /// headers disagree on where it is.
    pub(crate) fn extend(&mut self, file: &Elf, extensions: &mut Vec<DynamicTableExtension>) {
        match self.extensions(file, extensions) {
            Some(all) => *extensions = all,
            None => self.0.clear(),
        }
    }

    /// Returns the `earlier` extensions together with ours, or `None` if there are no aliases or
    /// they cannot be added.
    fn extensions(
        &self,
        file: &Elf,
        earlier: &[DynamicTableExtension],
    ) -> Option<Vec<DynamicTableExtension>> {
        self.0.first()?;
        let mut all = earlier.to_vec();
        let symbols = extension(file, elf::DT_SYMTAB, elf::SHT_DYNSYM, &mut all)?;
        let old_count = file.sections[symbols.section].records::<Symbol>().len();
        let added_size = self.0.len() * size_of::<Symbol>();
        symbols.tail.resize(symbols.tail.len() + added_size, 0);
        let added_count = symbols.tail.len() / size_of::<Symbol>();
        if !file.is_program() {
            symbols.unlisted = added_size as u64;
        } else if file.dynamic_entry(elf::DT_VERSYM).is_some() {
            let versions = extension(file, elf::DT_VERSYM, elf::SHT_GNU_VERSYM, &mut all)?;
            let old: &[[u8; 2]] = file.sections[versions.section].records();
            (old.len() == old_count).then_some(())?;
            (versions.tail).extend(self.0.iter().flat_map(|it| old[it.original as usize]));
        }
        if file.dynamic_entry(elf::DT_GNU_HASH).is_some() {
            let table = extension(file, elf::DT_GNU_HASH, elf::SHT_GNU_HASH, &mut all)?;
            let old = file.sections[table.section].data;
            (table.replaced, table.tail) = hashes::extend_gnu(old, old_count, added_count)?;
        }
        if file.dynamic_entry(elf::DT_HASH).is_some() {
            let table = extension(file, elf::DT_HASH, elf::SHT_HASH, &mut all)?;
            let old = file.sections[table.section].data;
            (table.replaced, table.tail) = hashes::extend_system_v(old, old_count, added_count)?;
        }
        Some(all)
    }
}

/// Finds or adds in `all` the extension of the table to which the `.dynamic` entry `tag` points.
/// Returns `None` unless that table is the first section of type `kind`.
fn extension<'a>(
    file: &Elf,
    tag: elf::DynamicTag,
    kind: elf::SectionType,
    all: &'a mut Vec<DynamicTableExtension>,
) -> Option<&'a mut DynamicTableExtension> {
    let (_, address) = file.dynamic_entry(tag)?;
    let section = file.sections.iter().position(|it| it.kind == kind)?;
    let table = &file.sections[section];
    let is_whole = table.size.is_multiple_of(table.entry_size.max(1));
    (table.is_loaded() && table.address == address && is_whole).then_some(())?;
    if all.iter().all(|it| it.section != section) {
        all.push(DynamicTableExtension {
            section,
            info: table.info,
            ..DynamicTableExtension::default()
        });
    }
    all.iter_mut().find(|it| it.section == section)
}

impl SymbolWriter<'_, '_> {
    /// Encodes the aliases. They hold section indices, so this must wait until the layout is
    /// decided.
    pub(crate) fn export_records(&self, exports: &ExportAliases) -> Vec<u8> {
        let entries = exports.0.par_iter().with_min_len(SYMBOLS_PER_TASK);
        let records = entries.map(|ExportAlias { original, range }| {
            let original = self.input.dynamic_symbols.symbols[*original as usize];
            Symbol {
                st_info: SymbolInfo::new(elf::STB_WEAK, original.st_info.st_type()),
                st_shndx: U16::new(LE, self.output_sections.index_at(range.start)),
                st_value: U64::new(LE, range.start),
                st_size: U64::new(LE, range.end - range.start),
                ..original
            }
        });
        pod::bytes_of_slice(&records.collect::<Vec<_>>()).to_vec()
    }
}
