//! The way from the entry of a diverted function to the patch.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use relace_linker::{AddressMap, Batch, BlockId, Label, LinkGraph, SymbolId, Target, demangle};

use super::diversions::{Diversion, Diversions};
use super::graft::{Place, Sections, anchor};
use super::lookup::REAL;
use super::review::Wrapping;
use crate::analysis::{Mark, Survey};
use crate::binary::Input;
use crate::ir::FunctionId;
use crate::isa::Wrapped;
use crate::rewrite::emit::{Code, NewBody, Patch, PatchKind, placed_address};
use crate::rewrite::place::Graft;
use crate::rewrite::plan::{Fate, Plan, Treatment};
use crate::support::ranges::range_at;

/// Where a function is entered now.
pub(super) struct Entry {
    pub(super) function: FunctionId,
    name: String,
    /// Those of its replacement, if it has one.
    pub(super) symbols: Vec<SymbolId>,
    pub(super) old_body: BlockId,
    start: Place,
    size: u64,
}

/// What the wrappers are made from.
pub(super) struct Wrappers<'a> {
    pub(super) wrappings: BTreeMap<FunctionId, Wrapping>,
    /// A word that holds the address of the function that finds `errno`.
    pub(super) errno_locator: Option<Target>,
    pub(super) sections: &'a Sections,
}

impl Diversions {
    /// Adds the wrappers, and makes the address map and the moved code lead to them.
    pub(super) fn divert(
        self,
        survey: &Survey,
        plan: &Plan,
        code: &Code,
        wrappers: Wrappers,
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
        let (sections, errno) = (wrappers.sections, wrappers.errno_locator);
        let mut batch = Batch::default();
        let features = batch.zero_block(sections.zeros, 4, 4);
        let features = graph.append(batch).block(features).into();
        let mut entries = Vec::new();
        for (function, diversion) in self.all {
            let Diversion {
                name,
                replacement,
                hooks,
            } = diversion;
            if let Fate::Pinned(reason) = plan.fate(function) {
                bail!("`{}` cannot be changed: {reason}", demangle(&name));
            }
            let old_body = *bodies
                .get(&function)
                .context("a function has no new body")?;
            let wrapping = &wrappers.wrappings[&function];
            let wrapped = |place, stack, graph: &mut LinkGraph| Wrapped {
                callee: anchor(place, graph),
                stack,
            };
            let old_size = graph.block_size(old_body).into();
            (graft.labels).push(Label::new(old_body, 0, old_size, format!("{REAL}{name}")));
            let (mut start, mut size) = replacement
                .as_ref()
                .map_or(((old_body, 0), old_size), |it| (it.place, it.size));
            let whole = |block, graph: &LinkGraph| ((block, 0), graph.block_size(block).into());
            if let Some((spared, stack)) = wrapping.replacement {
                let call = wrapped(start, stack, graph);
                let write = |batch: &mut Batch| {
                    survey.input.isa.patching.call_sparing(&call, spared, batch)
                };
                let block = graft.add_routine(format!("{name}.wrapper"), sections, graph, write)?;
                (start, size) = whole(block, graph);
            }
            for (number, (hook, &stack)) in hooks.iter().zip(&wrapping.hooks).enumerate().rev() {
                let (call, next) = (wrapped(hook.0, stack, graph), anchor(start, graph));
                let write = |batch: &mut Batch| {
                    survey
                        .input
                        .isa
                        .patching
                        .call_before(&call, next, features, errno, batch)
                };
                let block =
                    graft.add_routine(format!("{name}.hook.{number}"), sections, graph, write)?;
                (start, size) = whole(block, graph);
            }
            entries.push(Entry {
                function,
                name,
                symbols: replacement.map(|it| it.symbols).unwrap_or_default(),
                old_body,
                start,
                size,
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
    ) -> Result<()> {
        let (id, name) = (self.function, demangle(&self.name));
        let address = placed_address(graph, self.start.0, self.start.1)?;
        (bodies[id.index()].address, bodies[id.index()].size) = (address, self.size as u32);
        let mark = plan.marks.get(id);
        let is_reached = plan.fate(id) == Fate::Forwarded || mark.contains(Mark::ENTRY_REACHED);
        if is_reached && !plan.treatment(id).contains(Treatment::FORWARD_ENTRY) {
            let place = room_in_padding(survey, plan, id).with_context(|| {
                format!(
                    "no jump fits over the start of `{name}`; linking with --emit-relocs may help"
                )
            })?;
            graft.patches.push(Patch {
                place,
                value: address,
                change: PatchKind::Jump {
                    size: survey.input.isa.forwarder_size as u8,
                },
            });
        }
        Ok(())
    }
}

/// Where a jump can go over a function that is shorter than it, and on into the padding.
fn room_in_padding(survey: &Survey, plan: &Plan, id: FunctionId) -> Option<u64> {
    let (input, function) = (survey.input, &survey.input.functions[id]);
    let place = function.address + survey.input.isa.decoder.target_marker_size(input.code(id));
    let last = place + survey.input.isa.forwarder_size - 1;
    let gaps = &input.functions.gaps;
    let is_free = last >= function.end()
        && !plan.marks.get(id).contains(Mark::ENTRY_KEPT)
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
