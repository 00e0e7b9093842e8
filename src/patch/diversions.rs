//! The functions that are replaced or hooked, and the way from their entries to the patch.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use relace_linker::{
    AddressMap, Batch, BlockId, Label, LinkGraph, Loaded, SymbolId, Target, demangle,
};

use super::PatchReport;
use super::bindings::REAL;
use super::callers::{Callers, spared_registers};
use super::graft::{Sections, anchor};
use super::lookup::Lookup;
use crate::Fate;
use crate::analysis::{Mark, Survey};
use crate::emit::{Change, Code, NewBody, Patch};
use crate::input::{Input, SymbolFacts};
use crate::ir::FunctionId;
use crate::links::Graft;
use crate::plan::{Choice, Plan, Treatment};
use crate::ranges::range_at;
use crate::x86::{self, Wrapped};

/// What compilers add to the name of a copy that they made of a function.
const CLONE_MARKS: [&[u8]; 4] = [b".constprop", b".isra", b".part", b".specialized"];

/// A block, and an offset in it.
type Place = (BlockId, u32);

#[derive(Default)]
struct Diversion {
    name: String,
    /// The objects' definition, and its size.
    replacement: Option<(SymbolId, Place, u64)>,
    /// In the order in which they run.
    hooks: Vec<Place>,
}

pub(super) struct Diversions(BTreeMap<FunctionId, Diversion>);

/// Where a function is entered now.
pub(super) struct Entry {
    pub(super) function: FunctionId,
    name: String,
    /// The symbol of its replacement, if it has one.
    pub(super) symbol: Option<SymbolId>,
    pub(super) old_body: BlockId,
    start: Place,
    size: u64,
    has_callers: bool,
    /// The registers for results that its wrapper restores.
    restored: Vec<&'static str>,
}

impl Diversions {
    pub(super) fn find(
        lookup: &Lookup,
        loaded: &Loaded,
        hooks: &[(String, String)],
        graph: &LinkGraph,
        report: &mut PatchReport,
    ) -> Result<Self> {
        let mut all: BTreeMap<FunctionId, Diversion> = BTreeMap::new();
        let is_imported = |name: &str| {
            lookup
                .dynamic(name)
                .is_some_and(|it| it.1.section().is_none())
        };
        for definition in loaded.definitions().filter(|it| !it.is_weak) {
            let (name, readable) = (&*definition.name, demangle(&definition.name));
            if !definition.is_function {
                let own = lookup.definition(name).ok().flatten();
                ensure!(
                    own.is_none_or(|it| it.is_local()),
                    "both it and the patch define the variable `{readable}`; declare that extern"
                );
            } else if let Some((id, place)) =
                lookup.function(name)?.zip(graph.locate(definition.symbol))
            {
                let diversion = all.entry(id).or_default();
                ensure!(
                    diversion.replacement.is_none(),
                    "`{readable}` and `{}` are one function in it, so only one can be replaced",
                    demangle(&diversion.name)
                );
                diversion.name = name.to_owned();
                diversion.replacement = Some((definition.symbol, place, definition.size));
                report.replaced.push(name.to_owned());
            } else if is_imported(name) {
                (report.warnings).push(format!(
                    "`{readable}` is not replaced: the binary only imports it"
                ));
            }
        }
        for (name, hook) in hooks {
            let why = if is_imported(name) {
                "it only imports that"
            } else {
                "it has no function of that name"
            };
            let id =
                (lookup.function(name)?).with_context(|| format!("cannot hook `{name}`: {why}"))?;
            let place = loaded.definition(hook).filter(|it| it.is_function);
            let place = (place.and_then(|it| graph.locate(it.symbol)))
                .with_context(|| format!("no object defines the function `{hook}`"))?;
            let diversion = all.entry(id).or_insert_with(|| Diversion {
                name: name.clone(),
                ..Diversion::default()
            });
            diversion.hooks.push(place);
        }
        ensure!(
            !all.is_empty(),
            "the objects define none of its functions, and nothing is hooked; \
             a function that was inlined everywhere, or whose name was stripped, cannot be found, \
             and a weak or inline definition replaces nothing"
        );
        let diversions = Self(all);
        diversions.warn_of_namesakes(lookup.input, &mut report.warnings);
        Ok(diversions)
    }

    /// Copies of a function escape the patch, and functions that the linker merged with it do not.
    fn warn_of_namesakes(&self, input: &Input, warnings: &mut Vec<String>) {
        let table = input.naming_symbols();
        let by_name: BTreeMap<&[u8], &Diversion> =
            self.0.values().map(|it| (it.name.as_bytes(), it)).collect();
        for symbol in table
            .symbols
            .iter()
            .filter(|it| it.is_function() && it.names_an_address())
        {
            let name = table.name(symbol);
            let (stem, suffix) =
                name.split_at(memchr::memchr2(b'.', b'@', name).unwrap_or(name.len()));
            let readable = || demangle(&String::from_utf8_lossy(name)).into_owned();
            let shared = input
                .functions
                .starting_at(symbol.value())
                .and_then(|id| self.0.get(&id));
            if let Some(diversion) = shared.filter(|it| it.name.as_bytes() != stem) {
                let (alias, name) = (readable(), demangle(&diversion.name));
                warnings.push(format!(
                    "`{alias}` is the same code as `{name}`, so it is patched too"
                ));
            } else if by_name.contains_key(stem)
                && CLONE_MARKS.iter().any(|it| suffix.starts_with(it))
            {
                warnings.push(format!(
                    "calls of the compiler's copy `{}` are not patched",
                    readable()
                ));
            }
        }
    }

    /// Leaves all other functions where they are.
    pub(super) fn choose(&self, survey: &Survey, choices: &mut [Choice]) {
        for choice in choices.iter_mut().filter(|it| **it == Choice::Rewrite) {
            *choice = Choice::Leave;
        }
        for part in self.0.keys().flat_map(|&id| survey.units.parts(id)) {
            choices[part.index()] = choices[part.index()].max(Choice::Rewrite);
        }
    }

    /// Adds the wrappers, and makes the address map and the moved code lead to them.
    pub(super) fn divert(
        self,
        survey: &Survey,
        plan: &Plan,
        code: &Code,
        sections: &Sections,
        graft: &mut Graft,
        graph: &mut LinkGraph,
    ) -> Result<Vec<Entry>> {
        let bodies: BTreeMap<FunctionId, BlockId> = (code.groups.iter())
            .flat_map(|group| {
                group
                    .functions()
                    .map(|it| (it[0].function, group.block(&it[0])))
            })
            .collect();
        let callers = Callers::find(survey, self.0.keys().copied());
        let mut batch = Batch::default();
        let features = batch.zero_block(sections.zeros, 4, 4);
        let features = graph.append(batch).block(features).into();
        let mut entries = Vec::new();
        for (
            function,
            Diversion {
                name,
                replacement,
                hooks,
            },
        ) in self.0
        {
            if let Fate::Pinned(reason) = plan.fate(function) {
                bail!("`{}` cannot be changed: {reason}", demangle(&name));
            }
            let old_body = *bodies
                .get(&function)
                .context("a function has no new body")?;
            let callers = &callers[&survey.input.functions[function].address];
            let wrapped = |place, graph: &mut LinkGraph| Wrapped {
                callee: anchor(place, graph),
                stack_bytes: callers.stack_bytes(),
            };
            let old_size = graph.block_size(old_body).into();
            (graft.labels).push(Label::new(old_body, 0, old_size, format!("{REAL}{name}")));
            let (mut start, mut size) =
                replacement.map_or(((old_body, 0), old_size), |it| (it.1, it.2));
            let whole = |block, graph: &LinkGraph| ((block, 0), graph.block_size(block).into());
            let mut restored = Vec::new();
            if replacement.is_some()
                && callers.exist
                && let Some(spared) = spared_registers(survey, function)
            {
                let new_code = graph
                    .block_content(start.0)
                    .and_then(|it| it.get(start.1 as usize..)?.get(..size as usize));
                let spared = spared.without(x86::sure_results(new_code.unwrap_or_default()));
                restored = spared.results();
                let call = wrapped(start, graph);
                let write = |batch: &mut Batch| Ok(x86::call_sparing(&call, spared, batch)?);
                let block = graft.add_routine(format!("{name}.wrapper"), sections, graph, write)?;
                (start, size) = whole(block, graph);
            }
            for (number, &hook) in hooks.iter().enumerate().rev() {
                let (call, next) = (wrapped(hook, graph), anchor(start, graph));
                let write = |batch: &mut Batch| Ok(x86::call_before(&call, next, features, batch)?);
                let block =
                    graft.add_routine(format!("{name}.hook.{number}"), sections, graph, write)?;
                (start, size) = whole(block, graph);
            }
            entries.push(Entry {
                function,
                name,
                symbol: replacement.map(|it| it.0),
                old_body,
                start,
                size,
                has_callers: callers.exist,
                restored,
            });
        }
        lead_to(&entries, survey.input, code, graph)?;
        Ok(entries)
    }
}

fn lead_to(entries: &[Entry], input: &Input, code: &Code, graph: &mut LinkGraph) -> Result<()> {
    let starts: BTreeMap<Place, Place> = entries
        .iter()
        .map(|it| ((it.old_body, 0), it.start))
        .collect();
    // The moved functions name each other, and themselves, by symbols.
    let fragments = code
        .groups
        .iter()
        .flat_map(|group| group.fragments.iter().map(|it| group.block(it)));
    let named = fragments
        .flat_map(|it| graph.edges(it))
        .filter_map(|edge| match edge.target {
            Target::Symbol(symbol) => Some((symbol, *starts.get(&graph.locate(symbol)?)?)),
            _ => None,
        });
    for (symbol, (block, offset)) in named.collect::<Vec<_>>() {
        graph.define(symbol, block, offset);
    }

    // Of two pairs for one address, the first counts.
    let (section, mut batch) = (code.sections.address_map, Batch::default());
    batch.start_block(section, 8);
    for entry in entries {
        let address = input.functions[entry.function].address;
        AddressMap::push_pair(&mut batch, address, 0, entry.start.0.into(), entry.start.1);
    }
    graph.append(batch);
    let mut order = graph.section_blocks(section).to_vec();
    order.rotate_right(1);
    Ok(graph.reorder(section, order)?)
}

impl Entry {
    /// Makes sure, once the code is linked, that nothing enters the function past the patch.
    pub(super) fn complete(
        &self,
        survey: &Survey,
        plan: &Plan,
        bodies: &mut [NewBody],
        graft: &mut Graft,
        graph: &LinkGraph,
        report: &mut PatchReport,
    ) -> Result<()> {
        let (id, name) = (self.function, demangle(&self.name));
        let address =
            graph.block_address(self.start.0).unwrap_or_default() + u64::from(self.start.1);
        (bodies[id.index()].address, bodies[id.index()].size) = (address, self.size as u32);
        let mark = survey.marks.get(id);
        let is_reached = plan.fate(id) == Fate::Forwarded || mark.contains(Mark::ENTRY_REACHED);
        if is_reached && !plan.treatment(id).contains(Treatment::FORWARD_ENTRY) {
            let place = room_in_padding(survey, id).with_context(|| {
                format!(
                    "no jump fits over the start of `{name}`; linking with --emit-relocs may help"
                )
            })?;
            graft.patches.push(Patch {
                place,
                value: address,
                change: Change::Jump,
            });
        }
        if !self.restored.is_empty() {
            report.warnings.push(format!(
                "the old `{name}` never writes {}, which its callers may count on; \
                 a result that the new one returns there is lost",
                self.restored.join(", ")
            ));
        }
        let is_seen = survey.references.are_complete || survey.input.file.is_position_independent();
        if is_seen
            && !self.has_callers
            && !mark.intersects(Mark::ADDRESS_TAKEN | Mark::ADDRESS_HELD)
        {
            (report.warnings).push(format!(
                "nothing calls `{name}`; its inlined copies are not patched"
            ));
        }
        Ok(())
    }
}

/// Where a jump can go over a function that is shorter than it, and on into the padding.
fn room_in_padding(survey: &Survey, id: FunctionId) -> Option<u64> {
    let (input, function) = (survey.input, &survey.input.functions[id]);
    let place = function.address + x86::entry_jump_offset(input.code(id));
    let last = place + x86::ENTRY_JUMP_SIZE - 1;
    let gaps = &input.functions.gaps;
    let is_free = last >= function.end()
        && !survey.marks.get(id).contains(Mark::ENTRY_KEPT)
        && survey.summaries.falls_to(id).is_none()
        && input
            .functions
            .overlapping(function.end()..last + 1)
            .next()
            .is_none()
        && (function.end()..=last)
            .all(|it| input.functions.is_code(it) && range_at(gaps, it).is_none());
    is_free.then_some(place)
}
