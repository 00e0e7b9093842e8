//! Carries what was recorded in a rewritten file back to the addresses of its input.

use super::stacks;
use crate::analysis::Survey;
use crate::binary::translation::{Translation, TranslationSource};
use crate::profile::{BoundBranch, Recording, Sample};

pub(crate) fn samples(samples: &[Sample], translation: &Translation) -> Vec<Sample> {
    let back = |sample: &Sample| Sample {
        address: translation.input(sample.address),
        count: sample.count,
    };
    let mut samples = samples.iter().map(back).collect();
    Sample::sum(&mut samples);
    samples
}

/// `survey` is of the rewritten file.
pub(crate) fn edges(
    recording: &Recording,
    survey: &Survey,
    translation: &Translation,
) -> Vec<BoundBranch> {
    // New code may run from one of the input's blocks into another where no branch leads.
    let starts = translation.stretches().iter().filter(|it| it.starts_block);
    let cuts: Vec<u64> = starts.map(|stretch| stretch.output).collect();
    let mut edges = (stacks::edges(recording, survey, &cuts).iter())
        .filter_map(|edge| edge_of_input(edge, translation, survey))
        .collect();
    BoundBranch::sum(&mut edges);
    edges
}

/// `None` for an edge that only the rewrite made.
fn edge_of_input(
    edge: &BoundBranch,
    translation: &Translation,
    survey: &Survey,
) -> Option<BoundBranch> {
    let source = translation.stretch_at(edge.from);
    let from = match source {
        // llvm-bolt lists every branch, and keeps no distances between them.
        Some(stretch) if translation.source == TranslationSource::Bolt => stretch.input,
        _ => translation.input(edge.from),
    };
    let functions = &survey.input.functions;
    let holder = functions.containing(edge.from);
    let calls = holder.is_some_and(|id| survey.summaries.decoded(id).calls_at(edge.from));
    let unit = |address| (functions.containing(address)).map(|id| survey.units.leader(id));
    let enters = calls || unit(edge.from) != unit(edge.to);
    let entered = translation.function_entered_at(edge.to).filter(|_| enters);
    let to = match (entered, translation.stretch_at(edge.to)) {
        (Some(function), _) => function,
        (None, Some(stretch)) if stretch.starts_block && stretch.output == edge.to => stretch.input,
        (None, Some(_)) => return None,
        (None, None) => edge.to,
    };
    // A jump within what one instruction became, or from an old body to its copy.
    let stays = match source {
        Some(stretch) => stretch.copied == 0 && from == to,
        None => {
            entered.is_some() && from.wrapping_sub(to) < survey.input.isa.forwarder_size
                || holder.is_some_and(|id| to != edge.to && functions[id].range().contains(&to))
        }
    };
    (calls || !stays).then_some(BoundBranch { from, to, ..*edge })
}
