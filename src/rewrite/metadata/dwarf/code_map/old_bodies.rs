//! Records what became of the old bytes of the functions that moved.

use std::ops::Range;

use super::MappingKind;
use crate::analysis::Survey;
use crate::binary::Input;
use crate::ir::{FunctionId, bits};
use crate::rewrite::plan::{Fate, Plan, Treatment};

/// How many bytes of the input's code share a bit of the bitmap.
const GRANULE: u64 = 4096;
/// A range of more granules than this is searched for without a look at the bitmap.
const MOST_GRANULES: usize = 16;

/// Input addresses of moved functions, which are all of one kind.
pub(super) struct OldBodyRange {
    pub(super) range: Range<u64>,
    /// `None` if the code is reclaimed: nothing can reach it, and it may be overwritten.
    pub(super) kind: Option<MappingKind>,
}

pub(super) struct OldBodies {
    /// Sorted, and disjoint.
    ranges: Vec<OldBodyRange>,
    /// The addresses of all of the input's code.
    code: Range<u64>,
    /// A bit for each granule of `code` that holds a part of `ranges`. Most queries are about code
    /// that is far from any, and this spares them the binary searches.
    touched_granules: Vec<u64>,
}

impl OldBodies {
    pub(super) fn new(survey: &Survey, plan: &Plan) -> Self {
        let (ranges, code) = (
            list_moved(survey, plan),
            survey.input.functions.span.clone(),
        );
        let mut touched_granules =
            vec![0; bits::words_for(((code.end - code.start) / GRANULE) as usize + 1)];
        for granule in ranges.iter().flat_map(|it| granules_of(&code, &it.range)) {
            bits::set(&mut touched_granules, granule);
        }
        Self {
            ranges,
            code,
            touched_granules,
        }
    }

    /// The old bodies that overlap `range`, in order.
    pub(super) fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &OldBodyRange> {
        let ranges = if self.is_near(range) {
            &self.ranges[..]
        } else {
            &[]
        };
        let first = ranges.partition_point(|it| it.range.end <= range.start);
        (ranges[first..].iter()).take_while(|it| it.range.start < range.end)
    }

    /// A quick test that is false only if `range` overlaps no old body.
    pub(super) fn is_near(&self, range: &Range<u64>) -> bool {
        let mut granules = granules_of(&self.code, range);
        granules.len() > MOST_GRANULES || granules.any(|it| bits::get(&self.touched_granules, it))
    }
}

/// The numbers of the granules that hold the part of `range` within `code`, counted from the start
/// of `code`.
fn granules_of(code: &Range<u64>, range: &Range<u64>) -> Range<usize> {
    let offset = |address: u64| address.clamp(code.start, code.end) - code.start;
    (offset(range.start) / GRANULE) as usize..(offset(range.end) / GRANULE) as usize + 1
}

/// Lists the old bodies of moved functions, in order. The padding after a body goes with it, and so
/// does the padding before a reclaimed one, as new code may be written there too.
fn list_moved(survey: &Survey, plan: &Plan) -> Vec<OldBodyRange> {
    let (input, functions) = (survey.input, &survey.input.functions);
    let mut moved: Vec<OldBodyRange> = Vec::new();
    let mut previous_end = functions.span.start;
    for id in functions.ids() {
        let Range { start, end } = functions[id].range();
        let floor = std::mem::replace(&mut previous_end, end);
        if !plan.fate(id).is_moved() {
            continue;
        }
        let (before, after) =
            (functions.gaps).split_at(functions.gaps.partition_point(|gap| gap.end <= start));
        let next = functions
            .at_or_after(end)
            .map_or(functions.span.end, |id| functions[id].address);
        let end = after
            .first()
            .map_or(next, |gap| gap.start.clamp(end, next.max(end)));
        if plan.fate(id) == Fate::Reclaimed {
            let start = before.last().map_or(floor, |gap| gap.end.max(floor));
            push_body(&mut moved, start..end, None);
            continue;
        }
        let mut rest = start..end;
        if plan.treatment(id).contains(Treatment::SHARES_WORK) {
            for jump in forwarding_jumps(input, plan, id, survey.units.leader(id)) {
                push_body(
                    &mut moved,
                    rest.start..jump.start,
                    Some(MappingKind::SharesWork),
                );
                push_body(&mut moved, jump.clone(), Some(MappingKind::Superseded));
                rest.start = jump.end;
            }
            push_body(&mut moved, rest, Some(MappingKind::SharesWork));
        } else {
            push_body(&mut moved, rest, Some(MappingKind::Superseded));
        }
    }
    moved
}

/// Appends a range, or extends the last one if they touch and are of the same kind. Where two kinds
/// overlap, the new range wins.
fn push_body(moved: &mut Vec<OldBodyRange>, range: Range<u64>, kind: Option<MappingKind>) {
    match moved.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if last.range.end >= range.start && last.kind == kind => {
            last.range.end = range.end
        }
        last => {
            if let Some(last) = last {
                last.range.end = last.range.end.min(range.start);
            }
            moved.push(OldBodyRange { range, kind });
        }
    }
}

/// The jumps to the new body that were written over the old body of `id`, in order, each with any
/// `endbr64` before it. They must have no lines: a breakpoint at the start of one would fire twice,
/// and a breakpoint inside one would corrupt it.
fn forwarding_jumps(
    input: &Input,
    plan: &Plan,
    id: FunctionId,
    leader: FunctionId,
) -> Vec<Range<u64>> {
    let (treatment, body) = (plan.treatment(id), input.functions[id].range());
    let entry = (treatment.contains(Treatment::FORWARD_ENTRY)).then_some(body.start);
    let findings = plan
        .findings(leader)
        .filter(|_| treatment.contains(Treatment::FORWARD_LABELS));
    let labels = findings
        .iter()
        .flat_map(|it| it.forwardable_labels.iter().copied());
    let jump_at = |start: u64| {
        start
            ..start
                + input
                    .isa
                    .forwarder_end(input.file.bytes_in(start..body.end))
    };
    entry
        .into_iter()
        .chain(labels.filter(|it| body.contains(it)))
        .map(jump_at)
        .collect()
}
