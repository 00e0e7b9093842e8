//! Finds the units whose old body would do part of the work, beside a new one.
//!
//! Most old bodies that *may* run only forward to the new one. But some really execute: one whose
//! entry has no room for a jump, or one into which an indirect jump of the new body leads back.
//!
//! That is safe, but a debugger puts a breakpoint in only one body of a function, and would miss
//! the other. So such a unit stays where it is if the input holds its DWARF. Otherwise it moves,
//! and is marked so that its old body gets a description of its own. This is a guess at what will
//! happen, and correctness never depends on it.

use rayon::prelude::*;

use super::Fate;
use super::liveness::{OldBody, can_forward, unpatched_targets};
use crate::analysis::{FrozenMarks, FunctionShape, Mark, Survey, UnitFindings};
use crate::ir::{FunctionId, Roles};

/// For each leader, whether its unit is to move and yet its old body would do part of the work.
///
/// `initial_marks` are those from before liveness was worked out. That step marks every entry that
/// any old body calls as reached, although most of those calls never run.
pub(super) fn find(
    survey: &Survey,
    marks: &FrozenMarks,
    stays: &[Option<Fate>],
    old_bodies: &[OldBody],
    findings: &[Option<Box<UnitFindings>>],
    initial_marks: &FrozenMarks,
) -> Vec<bool> {
    let (functions, units) = (&survey.input.functions, &survey.units);
    let moves = |id: FunctionId| stays[id.index()].is_none();
    let mut works: Vec<bool> = (functions.par_ids())
        .map(|id| {
            moves(id)
                && units.leader(id) == id
                && old_bodies[id.index()].may_run
                && runs_without_old_callers(
                    survey,
                    marks,
                    id,
                    findings[id.index()].as_deref(),
                    initial_marks,
                )
        })
        .collect();
    // Old code that runs calls further old entries, so the result spreads in rounds. Without
    // relocations, every entry has already been taken as called.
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
        let newly_running = leaders.filter(|it| !std::mem::replace(&mut works[it.index()], true));
        running = newly_running.flat_map(|it| units.parts(it)).collect();
    }
    works
}

/// Whether a call to the old address of `id` runs the old body, as no jump to the new one is
/// written there.
fn keeps_its_entry(survey: &Survey, marks: &FrozenMarks, id: FunctionId) -> bool {
    !can_forward(survey, id, marks.get(id)) && !survey.is_split_part(id)
}

/// Whether the old body of a unit does part of the work even if no other moved function's old body
/// leads to it.
fn runs_without_old_callers(
    survey: &Survey,
    marks: &FrozenMarks,
    leader: FunctionId,
    findings: Option<&UnitFindings>,
    initial_marks: &FrozenMarks,
) -> bool {
    let parts = || survey.units.parts(leader);
    let has_mark = |id, mark| marks.get(id).intersects(mark);
    let is_entered = |id: FunctionId| {
        (!survey.references.are_complete
            || initial_marks.get(id).contains(Mark::ENTRY_REACHED)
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
        |findings: &UnitFindings| findings.entries.iter().any(|it| it.role == Roles::CALLED);
    parts().any(is_entered)
        || (is_needed() && (jumps_indirectly() || findings.is_some_and(has_inner_callers)))
        || (!survey.references.are_complete
            && findings.is_some_and(|it| has_old_targets(survey, it)))
}

/// Whether, in a file without relocations, a block is still reached at its old address.
fn has_old_targets(survey: &Survey, findings: &UnitFindings) -> bool {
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
                && findings
                    .forwardable_labels
                    .binary_search(&entry.address)
                    .is_err()
        }
        _ => false,
    })
}
