//! Which functions the user and the profile ask to have rewritten.

use anyhow::{Context, Result, ensure};

use crate::analysis::Survey;
use crate::input::{Functions, Names, foreign_code};
use crate::ir::FunctionId;
use crate::profile::Heat;
use crate::{FunctionOrder, Options, PinReason};

/// Ordered so that a unit takes the greatest choice of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Choice {
    Leave,
    Rewrite,
    Pin(PinReason),
}

pub(crate) struct Selection {
    /// By function, and the same for all of a unit.
    pub(crate) choices: Vec<Choice>,
    /// Each function's place in the user's order. Empty if there is none.
    pub(super) ranks: Vec<u32>,
}

/// `names` is needed only if the options list functions.
pub(crate) fn select(
    survey: &Survey,
    heat: Option<&Heat>,
    names: Option<&Names>,
    options: &Options,
) -> Result<Selection> {
    let functions = &survey.input.functions;
    let matching = |patterns: &[String]| -> Result<Vec<_>> {
        let addresses = names
            .filter(|_| !patterns.is_empty())
            .map(|names| names.matching(patterns))
            .transpose()?;
        Ok(addresses
            .into_iter()
            .flatten()
            .filter_map(|address| functions.containing(address))
            .collect())
    };
    let cold_stays = heat.filter(|_| options.lite.unwrap_or(true));
    let ranks = names.map_or(Ok(Vec::new()), |names| rank(functions, names, options))?;
    let is_listed = |id: FunctionId| ranks.get(id.index()).is_some_and(|&rank| rank < u32::MAX);
    let wanted = |id| {
        options.only_functions.is_empty()
            && cold_stays.is_none_or(|heat| heat.ran(id) || is_listed(id))
    };
    let mut choices: Vec<Choice> = functions
        .ids()
        .map(|id| {
            if wanted(id) {
                Choice::Rewrite
            } else {
                Choice::Leave
            }
        })
        .collect();
    for id in
        matching(&options.only_functions).context("cannot use the list of functions to rewrite")?
    {
        choices[id.index()] = Choice::Rewrite;
    }
    for id in
        matching(&options.skip_functions).context("cannot use the list of functions to skip")?
    {
        choices[id.index()] = Choice::Pin(PinReason::Skipped);
    }
    let foreign = foreign_code(survey.input)
        .into_iter()
        .map(|range| (range, PinReason::ForeignRuntime));
    for (range, reason) in foreign.chain(
        options
            .excluded_ranges
            .iter()
            .map(|range| (range.clone(), PinReason::Excluded)),
    ) {
        survey.exclude(&range);
        functions
            .overlapping(range)
            .for_each(|id| choices[id.index()] = Choice::Pin(reason));
    }
    for id in functions.ids() {
        let leader = survey.units.leader(id).index();
        choices[leader] = choices[leader].max(choices[id.index()]);
    }
    for id in functions.ids() {
        choices[id.index()] = choices[survey.units.leader(id).index()];
    }
    Ok(Selection { choices, ranks })
}

/// A bare name stands for every local function that has it.
fn rank(functions: &Functions, names: &Names, options: &Options) -> Result<Vec<u32>> {
    if options.function_order != FunctionOrder::Listed {
        return Ok(Vec::new());
    }
    let mut ranks = vec![u32::MAX; functions.len()];
    for (rank, name) in (0..).zip(&options.listed_functions) {
        let locals = (1..).map_while(|number| names.address(format!("{name}/{number}").as_bytes()));
        let addresses = names.address(name.as_bytes()).into_iter().chain(locals);
        for id in addresses.filter_map(|it| functions.containing(it)) {
            ranks[id.index()] = ranks[id.index()].min(rank);
        }
    }
    ensure!(
        ranks.iter().any(|&it| it < u32::MAX),
        "the function order names no function of the input"
    );
    Ok(ranks)
}
