//! Finds the old bodies that can still run, and holds whatever they lead to unpatched.

use super::Fate;
use crate::analysis::{FunctionShape, Mark, Marks, Survey};
use crate::binary::Traits;
use crate::ir::{FunctionId, SiteKind};

/// The state of a unit's old code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct OldBody {
    pub(super) may_run: bool,
    /// Not one of its references is patched.
    pub(super) is_frozen: bool,
    pub(super) holds_labels: bool,
}

/// Whether a jump to the new body can go over the old entry.
pub(super) fn can_forward(survey: &Survey, id: FunctionId, mark: Mark) -> bool {
    let code = survey.input.code(id);
    survey.input.isa.forwarder_end(code) <= code.len() as u64
        && !mark.contains(Mark::ENTRY_KEPT)
        && !survey.input.functions[id]
            .traits
            .contains(Traits::SPLIT_PART)
}

/// The state of each unit, by its leader. `stays` has the fate of each function that does not move.
pub(super) fn settle(survey: &Survey, marks: &mut Marks, stays: &[Option<Fate>]) -> Vec<OldBody> {
    let functions = &survey.input.functions;
    let mut bodies = vec![OldBody::default(); functions.len()];
    let mut pending: Vec<FunctionId> = functions.ids().collect();
    while let Some(id) = pending.pop() {
        let mark = marks.get(id);
        let is_frozen =
            mark.contains(Mark::FROZEN) || matches!(stays[id.index()], Some(Fate::Pinned(_)));
        let may_run = is_frozen
            || stays[id.index()].is_some()
            || !survey.references.are_complete
            || mark.intersects(Mark::ADDRESS_HELD | Mark::BODY_NEEDED | Mark::LABELS_HELD)
            || (mark.contains(Mark::ENTRY_REACHED) && !can_forward(survey, id, mark));
        let body = &mut bodies[survey.units.leader(id).index()];
        let is_news = (may_run && !body.may_run) || (is_frozen && !body.is_frozen);
        body.may_run |= may_run;
        body.is_frozen |= is_frozen;
        body.holds_labels |= mark.contains(Mark::LABELS_HELD);
        // Without relocations every old body stays, and only frozen code can hold more: labels.
        if is_news && (survey.references.are_complete || body.is_frozen) {
            let patches_branches = stays[id.index()].is_some() && !body.is_frozen;
            for part in survey.units.parts(id) {
                follow(
                    survey,
                    marks,
                    part,
                    patches_branches,
                    body.is_frozen,
                    &mut pending,
                );
            }
        }
    }
    bodies
}

/// Marks what the old code of `id` still refers to, and queues it for another look.
fn follow(
    survey: &Survey,
    marks: &mut Marks,
    id: FunctionId,
    patches_branches: bool,
    is_frozen: bool,
    pending: &mut Vec<FunctionId>,
) {
    unpatched_targets(
        survey,
        id,
        patches_branches,
        is_frozen,
        |target, is_address| {
            let Some(other) = survey.input.functions.at_or_after(target) else {
                return;
            };
            let before = marks.get(other);
            if is_address {
                marks.hold(target)
            } else {
                marks.reach(target)
            }
            if marks.get(other) != before {
                pending.push(other);
            }
        },
    );
}

/// Visits each address in other code that the old code of `id` goes on naming, and says whether it
/// takes it as a value.
pub(super) fn unpatched_targets(
    survey: &Survey,
    id: FunctionId,
    patches_branches: bool,
    is_frozen: bool,
    mut note: impl FnMut(u64, bool),
) {
    if let Some(next) = survey.summaries.falls_to(id) {
        note(next, false);
    }
    if patches_branches
        && !survey
            .summaries
            .shape(id)
            .contains(FunctionShape::LEAVES_NARROWLY)
    {
        return;
    }
    let code = survey.summaries.decoded(id);
    for site in code.sites {
        let target = site.target(code.address);
        if site.is_direct() && !(patches_branches && site.is_wide()) {
            if (site.kind == SiteKind::Call || !code.contains(target))
                && survey.input.functions.is_code(target)
            {
                note(target, false);
            }
        } else if is_frozen && site.takes_address() {
            note(target, true);
        }
    }
}
