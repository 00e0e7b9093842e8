//! Carries the addresses in a recording of a rewritten file back to the file that it was made from,
//! which is called the input here.
//!
//! A file written with `-enable-bat` has a note that divides its new code into *stretches*, and
//! gives the input address of each. Code that the rewrite did not move has the same address in both
//! files.

use super::branch_stacks;
use crate::analysis::Survey;
use crate::binary::translation::{Translation, TranslationSource};
use crate::profile::formats::Recording;
use crate::profile::{BoundBranch, BoundSample};

/// Returns the samples at their input addresses, sorted and summed.
pub(crate) fn samples(samples: &[BoundSample], translation: &Translation) -> Vec<BoundSample> {
    let to_input = |sample: &BoundSample| BoundSample {
        address: translation.input(sample.address),
        count: sample.count,
    };
    let mut samples = samples.iter().map(to_input).collect();
    BoundSample::sum(&mut samples);
    samples
}

/// Returns the edges that the branch stacks of `recording` show, at their input addresses. `survey`
/// must describe the rewritten file.
pub(crate) fn edges(
    recording: &Recording,
    survey: &Survey,
    translation: &Translation,
) -> Vec<BoundBranch> {
    // Two blocks of the input may have become one straight run of new code. Starting a block at the
    // boundary keeps the edge between them.
    let starts = translation.stretches().iter().filter(|it| it.starts_block);
    let block_starts: Vec<u64> = starts.map(|stretch| stretch.output).collect();
    let mut edges = (branch_stacks::edges(recording, survey, &block_starts).iter())
        .filter_map(|edge| edge_of_input(edge, translation, survey))
        .collect();
    BoundBranch::sum(&mut edges);
    edges
}

/// Translates one edge. Returns `None` if the input has no such edge, because the rewrite added it.
fn edge_of_input(
    edge: &BoundBranch,
    translation: &Translation,
    survey: &Survey,
) -> Option<BoundBranch> {
    let source = translation.stretch_at(edge.from);
    let from = match source {
        // llvm-bolt's note has an entry for every branch, but offsets from an entry need not be the
        // same in both files.
        Some(stretch) if translation.source == TranslationSource::Bolt => stretch.input,
        _ => translation.input(edge.from),
    };
    let functions = &survey.input.functions;
    let holder = functions.containing(edge.from);
    let calls = holder.is_some_and(|id| survey.summaries.decoded(id).calls_at(edge.from));
    let unit = |address| (functions.containing(address)).map(|id| survey.units.leader(id));
    let may_enter_function = calls || unit(edge.from) != unit(edge.to);
    let entered = translation
        .function_entered_at(edge.to)
        .filter(|_| may_enter_function);
    let to = match (entered, translation.stretch_at(edge.to)) {
        (Some(function), _) => function,
        (None, Some(stretch)) if stretch.starts_block && stretch.output == edge.to => stretch.input,
        // No edge of the input leads into the middle of a block.
        (None, Some(_)) => return None,
        (None, None) => edge.to,
    };
    // In new code, the rewrite adds jumps within the sequence that replaces one instruction. In old
    // code, it adds jumps from a function's old body to the copy of that function.
    let is_added_jump = match source {
        Some(stretch) => stretch.copied == 0 && from == to,
        None => {
            entered.is_some() && from.wrapping_sub(to) < survey.input.isa.forwarder_size
                || holder.is_some_and(|id| to != edge.to && functions[id].range().contains(&to))
        }
    };
    (calls || !is_added_jump).then_some(BoundBranch { from, to, ..*edge })
}
