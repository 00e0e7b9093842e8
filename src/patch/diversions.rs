//! Finds the functions that are replaced or hooked.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use relace_linker::{LinkGraph, Loaded, SymbolId, demangle};

use super::graft::Place;
use super::lookup::Lookup;
use super::{PatchOptions, PatchReport};
use crate::analysis::Survey;
use crate::input::{Input, SymbolFacts};
use crate::ir::FunctionId;
use crate::plan::Choice;

/// What compilers add to the name of a copy that they made of a function.
const CLONE_MARKS: [&[u8]; 4] = [b".constprop", b".isra", b".part", b".specialized"];

#[derive(Default)]
pub(super) struct Diversion {
    pub(super) name: String,
    /// The objects' definition, and its size.
    pub(super) replacement: Option<(SymbolId, Place, u64)>,
    /// In the order in which they run.
    pub(super) hooks: Vec<Place>,
}

pub(super) struct Diversions {
    pub(super) all: BTreeMap<FunctionId, Diversion>,
    /// See [`PatchOptions::stack_arguments`].
    pub(super) stack_arguments: Option<u32>,
}

impl Diversions {
    pub(super) fn find(
        lookup: &Lookup,
        loaded: &Loaded,
        request: &PatchOptions,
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
        for (name, hook) in &request.hooks {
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
        let diversions = Self {
            all,
            stack_arguments: request.stack_arguments,
        };
        diversions.warn_of_namesakes(lookup.input, &mut report.warnings);
        Ok(diversions)
    }

    /// Copies of a function escape the patch, and functions that the linker merged with it do not.
    fn warn_of_namesakes(&self, input: &Input, warnings: &mut Vec<String>) {
        let table = input.naming_symbols();
        let by_name: BTreeMap<&[u8], &Diversion> = self
            .all
            .values()
            .map(|it| (it.name.as_bytes(), it))
            .collect();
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
                .and_then(|id| self.all.get(&id));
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
        for part in self.all.keys().flat_map(|&id| survey.units.parts(id)) {
            choices[part.index()] = choices[part.index()].max(Choice::Rewrite);
        }
    }
}
