//! Which functions the user and the profile ask to have rewritten.

use anyhow::{Context, Result};

use crate::analysis::Survey;
use crate::input::foreign_code;
use crate::profile::{Heat, Names};
use crate::{Options, PinReason};

/// Ordered so that a unit takes the greatest choice of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Choice {
    Leave,
    Rewrite,
    Pin(PinReason),
}

/// `names` is needed only if the options list functions.
pub(crate) fn select(
    survey: &Survey,
    heat: Option<&Heat>,
    names: Option<&Names>,
    options: &Options,
) -> Result<Vec<Choice>> {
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
    let wanted =
        |id| options.only_functions.is_empty() && cold_stays.is_none_or(|heat| heat.ran(id));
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
    Ok(choices)
}
