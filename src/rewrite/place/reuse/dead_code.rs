//! Finds the bytes of the old code that nothing can reach or read.

use std::ops::Range;

use crate::analysis::{Mark, Survey};
use crate::ir::FunctionId;
use crate::rewrite::plan::{Fate, Plan, Treatment};
use crate::support::ranges::range_at;

/// The dead ranges, by address: the bodies of reclaimed functions, without any jump that was
/// written over their entries, and the padding between two such bodies. No padding that overlaps
/// `excluded` is included.
pub(super) fn find(survey: &Survey, plan: &Plan, excluded: &[Range<u64>]) -> Vec<Range<u64>> {
    let functions = &survey.input.functions;
    let section_of = |address| range_at(&functions.code, address);
    let mut dead: Vec<Range<u64>> = Vec::new();
    for id in functions
        .ids()
        .filter(|&id| plan.fate(id) == Fate::Reclaimed)
    {
        let mut range = functions[id].range();
        if plan.treatment(id).contains(Treatment::FORWARD_ENTRY) {
            range.start += survey.input.isa.forwarder_end(survey.input.code(id));
        }
        // Whether the padding before this function is dead too. A branch into the padding is marked
        // as reaching the entry, and data there would have kept the function from being reclaimed.
        let joins = |last: &&mut Range<u64>| {
            !plan.marks.get(id).contains(Mark::ENTRY_REACHED)
                && last.end == functions[FunctionId(id.0 - 1)].end()
                && section_of(last.start) == section_of(range.start)
                && !(excluded.iter()).any(|it| it.start < range.start && last.end < it.end)
        };
        match dead.last_mut().filter(joins) {
            Some(last) => last.end = range.end,
            None => dead.extend((!range.is_empty()).then_some(range)),
        }
    }
    dead
}
