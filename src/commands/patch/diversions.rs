//! Finds the functions that are replaced or hooked.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use relace_linker::{Definition, LinkGraph, Loaded, SymbolId, demangle};

use super::bindings::Bindings;
use super::copies::{are_one_function, original_of};
use super::graft::Place;
use super::lookup::Lookup;
use super::{PatchOptions, PatchReport};
use crate::analysis::Survey;
use crate::binary::SymbolFacts;
use crate::formats::output_names::made_up_address;
use crate::ir::FunctionId;
use crate::rewrite::metadata::dwarf::Subprograms;
use crate::rewrite::plan::{Request, Selection};

#[derive(Default)]
pub(super) struct Diversion {
    /// The first of the names by which the user meant it.
    pub(super) name: String,
    pub(super) replacement: Option<Replacement>,
    /// In the order in which they run, each with the names that it was asked for.
    pub(super) hooks: Vec<(Place, Vec<String>)>,
}

/// The objects' definition of a function.
pub(super) struct Replacement {
    /// It has several if it is defined under aliases.
    pub(super) symbols: Vec<SymbolId>,
    names: Vec<String>,
    pub(super) place: Place,
    pub(super) size: u64,
}

pub(super) struct Diversions {
    pub(super) all: BTreeMap<FunctionId, Diversion>,
}

impl Diversion {
    fn lists(&self) -> impl Iterator<Item = &Vec<String>> {
        let hooked = self.hooks.iter().map(|it| &it.1);
        hooked.chain(self.replacement.iter().map(|it| &it.names))
    }

    /// Whether all that is done to the code at `address` was asked for its symbol `name` too.
    pub(super) fn covers(&self, name: &str, address: u64) -> bool {
        let fits = |it: &String| are_one_function(it, name) || made_up_address(it) == Some(address);
        self.lists().all(|names| names.iter().any(fits))
    }

    pub(super) fn is_named(&self, name: &str) -> bool {
        self.lists().flatten().any(|it| it == name)
    }
}

impl Diversions {
    pub(super) fn find(
        bindings: &Bindings,
        subprograms: &Subprograms,
        loaded: &Loaded,
        request: &PatchOptions,
        graph: &LinkGraph,
        report: &mut PatchReport,
    ) -> Result<Self> {
        let lookup = bindings.lookup;
        let mut all: BTreeMap<FunctionId, Diversion> = BTreeMap::new();
        for definition in loaded.definitions().filter(|it| !it.is_weak) {
            let name = &*definition.name;
            // Assembly need not say that a symbol is a function.
            let place = graph.locate(definition.symbol);
            let is_code = |(block, _): &Place| {
                let section = graph.section(graph.block_section(*block));
                section.protection() == relace_linker::Protection::ReadExecute
            };
            let old = place.filter(is_code).map(|_| lookup.function(name));
            let Some((id, place)) = old.transpose()?.flatten().zip(place) else {
                check_addition(&definition, bindings, subprograms)?;
                continue;
            };
            let diversion = all.entry(id).or_insert_with(|| named(name));
            let replacement = diversion.replacement.get_or_insert_with(|| Replacement {
                symbols: Vec::new(),
                names: Vec::new(),
                place,
                size: definition.size,
            });
            ensure!(
                replacement.place == place,
                "`{}` and `{}` are one function in it, so they cannot be replaced by two",
                demangle(name),
                demangle(&diversion.name)
            );
            replacement.symbols.push(definition.symbol);
            replacement.names.push(name.to_owned());
            report.replaced.push(name.to_owned());
        }
        for (name, hook) in &request.hooks {
            let why = match lookup.is_imported(name) {
                true => "it only imports that",
                false => "it has no function of that name",
            };
            let id =
                (lookup.function(name)?).with_context(|| format!("cannot hook `{name}`: {why}"))?;
            let place = loaded.definition(hook).filter(|it| it.is_function);
            let place = (place.and_then(|it| graph.locate(it.symbol)))
                .with_context(|| format!("no object defines the function `{hook}`"))?;
            let hooks = &mut all.entry(id).or_insert_with(|| named(name)).hooks;
            // One hook for two names of the same code runs once for a call of either.
            match (hooks.iter_mut()).find(|it| it.0 == place && !it.1.contains(name)) {
                Some((_, names)) => names.push(name.clone()),
                None => hooks.push((place, vec![name.clone()])),
            }
        }
        ensure!(
            !all.is_empty(),
            "the objects define none of its functions, and nothing is hooked; \
             a function that was inlined everywhere, or whose name was stripped, cannot be found, \
             and a weak or inline definition replaces nothing"
        );
        for name in (request.inexact.iter()).chain(request.results.iter().map(|it| &it.0)) {
            ensure!(
                all.values().any(|it| it.is_named(name)),
                "`{name}` is neither replaced nor hooked"
            );
        }
        Ok(Self { all })
    }

    /// Leaves all other functions where they are.
    pub(super) fn choose(&self, survey: &Survey, selection: &mut Selection) {
        // A function that is replaced must move, even if a debugger then misses its old body.
        selection.leaves_shared_work = false;
        let choices = &mut selection.choices;
        for choice in choices.iter_mut().filter(|it| **it == Request::Rewrite) {
            *choice = Request::Leave;
        }
        for part in self.all.keys().flat_map(|&id| survey.units.parts(id)) {
            choices[part.index()] = choices[part.index()].max(Request::Rewrite);
        }
    }
}

fn named(name: &str) -> Diversion {
    Diversion {
        name: name.to_owned(),
        ..Diversion::default()
    }
}

/// Fails if a definition that replaces nothing here would have done so in a link of the whole.
fn check_addition(
    definition: &Definition,
    bindings: &Bindings,
    subprograms: &Subprograms,
) -> Result<()> {
    let (name, readable) = (&*definition.name, demangle(&definition.name));
    let lookup: &Lookup = bindings.lookup;
    let own = lookup.definition(name).ok().flatten();
    ensure!(
        own.is_none_or(|it| it.is_local()),
        "both it and the patch define the variable `{readable}`; declare that extern"
    );
    ensure!(
        !lookup.is_imported(name),
        "it only imports `{readable}`, so that cannot be replaced here; patch the library that \
         defines it, or give the patch's own another name"
    );
    if !definition.is_hidden
        && let Some(library) = bindings.libraries().users.get(name)
    {
        bail!(
            "{library} would go on without the patch's `{readable}`; make that static, or give it another name"
        );
    }
    let table = &lookup.input.symbols;
    let is_clone =
        |symbol| str::from_utf8(table.name(symbol)).is_ok_and(|it| original_of(it) == Some(name));
    ensure!(
        !definition.is_function
            || !(subprograms.is_inlined(name) || table.symbols.iter().any(is_clone)),
        "it has only inlined or specialised copies of `{readable}`, which cannot be replaced; \
         replace its callers, and make the patch's `{readable}` static"
    );
    Ok(())
}
