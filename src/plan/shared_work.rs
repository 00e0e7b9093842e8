//! Finds the units whose old body would do part of the work, beside a new one.
//!
//! That is safe, but debuggers put a breakpoint in only one body of a function. So such a unit stays
//! where it is if its file has debug information, and its old body is described apart otherwise.

use super::liveness::{OldBody, can_forward};
use crate::analysis::{Findings, Mark, Shape, Survey};
use crate::ir::{FunctionId, Roles};

pub(super) fn old_body_works(
    survey: &Survey,
    leader: FunctionId,
    old_body: OldBody,
    findings: Option<&Findings>,
) -> bool {
    let parts = || survey.units.parts(leader);
    // Without relocations, nothing shows that a function is never called through a pointer.
    let has_mark = |id, mark| survey.marks.get(id).intersects(mark);
    let is_entered = |id| {
        (!survey.references.are_complete || has_mark(id, Mark::ADDRESS_HELD | Mark::ENTRY_REACHED))
            && !can_forward(survey, id)
            && !survey.is_split_part(id)
    };
    let is_needed = || parts().any(|id| has_mark(id, Mark::BODY_NEEDED | Mark::LABELS_HELD));
    let jumps_indirectly =
        || parts().any(|id| survey.summaries.shape(id).contains(Shape::JUMPS_INDIRECTLY));
    let has_inner_callers =
        |findings: &Findings| findings.entries.iter().any(|it| it.role == Roles::CALLED);
    old_body.may_run
        && (parts().any(is_entered)
            || (is_needed() && (jumps_indirectly() || findings.is_some_and(has_inner_callers)))
            || (!survey.references.are_complete
                && findings.is_some_and(|it| has_old_targets(survey, it))))
}

/// Whether, in a file without relocations, a block is still reached at its old address.
fn has_old_targets(survey: &Survey, findings: &Findings) -> bool {
    let file = &survey.input.file;
    let tables = findings.copies.iter();
    let mut copied =
        Vec::from_iter(tables.flat_map(|it| it.entries(file).map(|(_, target)| target)));
    copied.sort_unstable();
    findings.entries.iter().any(|entry| match entry.role {
        Roles::CALLED => true,
        Roles::TABLE_TARGET => copied.binary_search(&entry.address).is_err(),
        Roles::LABEL => {
            !file.is_position_independent()
                && findings.roomy_labels.binary_search(&entry.address).is_err()
        }
        _ => false,
    })
}
