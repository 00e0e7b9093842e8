//! Works out which functions of the binary the objects replace or hook. It also refuses a
//! definition that would have had an effect in a real link, but cannot have it here.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use relace_linker::{Definition, LinkGraph, Loaded, SymbolId, demangle};

use super::bindings::PatchBindings;
use super::copies::{are_one_function, original_of};
use super::sections::BlockPosition;
use super::{PatchOptions, PatchReport};
use crate::analysis::Survey;
use crate::binary::SymbolFacts;
use crate::formats::output_names::made_up_address;
use crate::ir::FunctionId;
use crate::rewrite::metadata::dwarf::Subprograms;
use crate::rewrite::plan::{MoveRequest, Selection};

/// What is done to one function of the binary: it has a replacement, hooks, or both.
#[derive(Default)]
pub(super) struct PatchedFunction {
    /// The first name by which the objects or the user referred to it. It may have aliases.
    pub(super) name: String,
    pub(super) replacement: Option<ReplacementFunction>,
    /// In the order in which they run.
    pub(super) hooks: Vec<EntryHook>,
}

/// A function of the objects that is called whenever a function of the binary is entered.
pub(super) struct EntryHook {
    pub(super) place: BlockPosition,
    /// The names of the hooked function for which the user asked for this hook.
    names: Vec<String>,
}

/// The objects' definition of a function.
pub(super) struct ReplacementFunction {
    /// Its symbols in the link graph. There are several if the objects define it under aliases.
    pub(super) symbols: Vec<SymbolId>,
    /// The names of those symbols.
    names: Vec<String>,
    pub(super) place: BlockPosition,
    pub(super) size: u64,
}

pub(super) struct PatchedFunctions {
    pub(super) all: BTreeMap<FunctionId, PatchedFunction>,
}

impl PatchedFunction {
    /// For each hook and for the replacement, the names under which it was asked for.
    fn name_lists(&self) -> impl Iterator<Item = &Vec<String>> {
        let hooked = self.hooks.iter().map(|it| &it.names);
        hooked.chain(self.replacement.iter().map(|it| &it.names))
    }

    /// Whether every change to the code at `address` was also asked for under its symbol `name`. If
    /// not, the function `name` would change by accident. Asking by address covers all the names
    /// there.
    pub(super) fn covers(&self, name: &str, address: u64) -> bool {
        let fits = |it: &String| are_one_function(it, name) || made_up_address(it) == Some(address);
        self.name_lists().all(|names| names.iter().any(fits))
    }

    pub(super) fn is_named(&self, name: &str) -> bool {
        self.name_lists().flatten().any(|it| it == name)
    }
}

impl PatchedFunctions {
    /// Matches the objects' definitions and the requested hooks to the binary's functions, and
    /// lists the replaced ones in `report`.
    pub(super) fn find(
        bindings: &PatchBindings,
        subprograms: &Subprograms,
        loaded: &Loaded,
        request: &PatchOptions,
        graph: &LinkGraph,
        report: &mut PatchReport,
    ) -> Result<Self> {
        let lookup = bindings.lookup;
        let mut all: BTreeMap<FunctionId, PatchedFunction> = BTreeMap::new();
        for definition in loaded.definitions().filter(|it| !it.is_weak) {
            let name = &*definition.name;
            // Code is recognised by its section, as hand-written assembly need not mark a symbol as
            // a function.
            let place = BlockPosition::locate(definition.symbol, graph);
            let is_code = |place: &BlockPosition| {
                let section = graph.section(graph.block_section(place.block));
                section.protection() == relace_linker::Protection::ReadExecute
            };
            let old = place.filter(is_code).map(|_| lookup.function(name));
            let Some((id, place)) = old.transpose()?.flatten().zip(place) else {
                check_addition(&definition, bindings, subprograms)?;
                continue;
            };
            let patched = all.entry(id).or_insert_with(|| named(name));
            let replacement = patched
                .replacement
                .get_or_insert_with(|| ReplacementFunction {
                    symbols: Vec::new(),
                    names: Vec::new(),
                    place,
                    size: definition.size,
                });
            ensure!(
                replacement.place == place,
                "`{}` and `{}` are one function in it, so they cannot be replaced by two",
                demangle(name),
                demangle(&patched.name)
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
            let place = (place.and_then(|it| BlockPosition::locate(it.symbol, graph)))
                .with_context(|| format!("no object defines the function `{hook}`"))?;
            let hooks = &mut all.entry(id).or_insert_with(|| named(name)).hooks;
            // If the same hook is given for two names of the same code, it runs once for a call of
            // either.
            match (hooks.iter_mut()).find(|it| it.place == place && !it.names.contains(name)) {
                Some(hook) => hook.names.push(name.clone()),
                None => hooks.push(EntryHook {
                    place,
                    names: vec![name.clone()],
                }),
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

    /// Adjusts the plan so that the patched functions are rewritten, and all others stay where they
    /// are.
    pub(super) fn choose(&self, survey: &Survey, selection: &mut Selection) {
        // A patched function must move, even where a plain rewrite would leave it for a debugger's
        // sake.
        selection.leaves_shared_work = false;
        let choices = &mut selection.choices;
        for choice in choices.iter_mut().filter(|it| **it == MoveRequest::Rewrite) {
            *choice = MoveRequest::Leave;
        }
        for part in self.all.keys().flat_map(|&id| survey.units.parts(id)) {
            choices[part.index()] = choices[part.index()].max(MoveRequest::Rewrite);
        }
    }
}

fn named(name: &str) -> PatchedFunction {
    PatchedFunction {
        name: name.to_owned(),
        ..PatchedFunction::default()
    }
}

/// Checks a definition that replaces no function. Fails if, in a link of the whole program, it
/// would have clashed with or taken the place of something.
fn check_addition(
    definition: &Definition,
    bindings: &PatchBindings,
    subprograms: &Subprograms,
) -> Result<()> {
    let (name, readable) = (&*definition.name, demangle(&definition.name));
    let lookup = bindings.lookup;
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
