//! Finds the units whose old body would do part of the work, beside a new one.
//!
//! That is safe, but debuggers put a breakpoint in only one body of a function. So such a unit stays
//! where it is if the input holds its DWARF, and its old body is described apart otherwise.

use rayon::prelude::*;

use super::Fate;
use super::liveness::{OldBody, can_forward, unpatched_targets};
use crate::analysis::{Findings, FrozenMarks, FunctionShape, Mark, Survey};
use crate::ir::{FunctionId, Roles};

/// For each leader, whether its unit is to move and yet its old body would work.
///
/// `unsettled` are the marks from before the old bodies were settled. That step marks every entry
/// that any old body calls as reached, although most of those calls never run.
pub(super) fn find(
    survey: &Survey,
    marks: &FrozenMarks,
    stays: &[Option<Fate>],
    old_bodies: &[OldBody],
    findings: &[Option<Box<Findings>>],
    unsettled: &FrozenMarks,
) -> Vec<bool> {
    let (functions, units) = (&survey.input.functions, &survey.units);
    let moves = |id: FunctionId| stays[id.index()].is_none();
    let mut works: Vec<bool> = (functions.par_ids())
        .map(|id| {
            moves(id)
                && units.leader(id) == id
                && old_bodies[id.index()].may_run
                && works_unaided(
                    survey,
                    marks,
                    id,
                    findings[id.index()].as_deref(),
                    unsettled,
                )
        })
        .collect();
    // Old code that works enters further old bodies. Without relocations, any may be entered.
    let runs = |&id: &FunctionId| !moves(id) || works[units.leader(id).index()];
    let mut running: Vec<FunctionId> = match survey.references.are_complete {
        true => functions.par_ids().filter(runs).collect(),
        false => Vec::new(),
    };
    while !running.is_empty() {
        let entered = running.par_iter().flat_map_iter(|&id| {
            let (is_frozen, mut entered) =
                (old_bodies[units.leader(id).index()].is_frozen, Vec::new());
            unpatched_targets(
                survey,
                id,
                !moves(id) && !is_frozen,
                is_frozen,
                |target, _| {
                    let callee = functions.at_or_after(target);
                    entered.extend(
                        callee.filter(|&it| moves(it) && keeps_its_entry(survey, marks, it)),
                    );
                },
            );
            entered
        });
        let leaders = entered
            .map(|id| units.leader(id))
            .collect::<Vec<_>>()
            .into_iter();
        let news = leaders.filter(|it| !std::mem::replace(&mut works[it.index()], true));
        running = news.flat_map(|it| units.parts(it)).collect();
    }
    works
}

/// Whether a call to its old address runs its old body.
fn keeps_its_entry(survey: &Survey, marks: &FrozenMarks, id: FunctionId) -> bool {
    !can_forward(survey, id, marks.get(id)) && !survey.is_split_part(id)
}

/// Whether the old body of a unit works even if no other old code leads to it.
fn works_unaided(
    survey: &Survey,
    marks: &FrozenMarks,
    leader: FunctionId,
    findings: Option<&Findings>,
    unsettled: &FrozenMarks,
) -> bool {
    let parts = || survey.units.parts(leader);
    let has_mark = |id, mark| marks.get(id).intersects(mark);
    let is_entered = |id: FunctionId| {
        (!survey.references.are_complete
            || unsettled.get(id).contains(Mark::ENTRY_REACHED)
            || has_mark(id, Mark::ADDRESS_HELD))
            && keeps_its_entry(survey, marks, id)
    };
    let is_needed = || parts().any(|id| has_mark(id, Mark::BODY_NEEDED | Mark::LABELS_HELD));
    let jumps_indirectly = || {
        parts().any(|id| {
            survey
                .summaries
                .shape(id)
                .contains(FunctionShape::JUMPS_INDIRECTLY)
        })
    };
    let has_inner_callers =
        |findings: &Findings| findings.entries.iter().any(|it| it.role == Roles::CALLED);
    parts().any(is_entered)
        || (is_needed() && (jumps_indirectly() || findings.is_some_and(has_inner_callers)))
        || (!survey.references.are_complete
            && findings.is_some_and(|it| has_old_targets(survey, it)))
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
