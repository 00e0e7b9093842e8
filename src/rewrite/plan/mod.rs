//! The plan: each function's fate, decided once from summaries and never changed.

mod fate;
mod folding;
mod liveness;
mod passes;
mod selection;
mod shared_work;

use rayon::prelude::*;
use relace_linker::AddressMap;

pub use self::fate::Fate;
use self::folding::Folds;
use self::liveness::OldBody;
pub(crate) use self::passes::PassSet;
pub(crate) use self::selection::{Request, Selection, select};
use crate::analysis::{Findings, FrozenMarks, Mark, Survey};
use crate::binary::{DescribedCode, Functions};
use crate::ir::{EntryPoint, FunctionId, Roles};
use crate::profile::Heat;
use crate::rewrite::config::{Config, Pass};
use crate::rewrite::warning::Warning;

bitflags::bitflags! {
    /// What happens to a function's old bytes, and what its new address must honour.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Treatment: u8 {
        /// A jump to the new body goes over the old entry.
        const FORWARD_ENTRY = 1;
        /// Its old direct calls and jumps are pointed at new bodies.
        const PATCH_BRANCHES = 1 << 1;
        /// The addresses that its old instructions take follow what was repointed.
        const PATCH_ADDRESSES = 1 << 2;
        /// Its new address becomes a value, so it keeps the alignment of the old one.
        const KEEP_ALIGNMENT = 1 << 3;
        /// The addresses of its labels become those in the new body.
        const MOVE_LABELS = 1 << 4;
/// Its labels keep their addresses, so jumps to the new body go over those that have room.
const FORWARD_LABELS = 1 << 5;
        /// Its old body does part of the work, and not only lead to the new one.
        const SHARES_WORK = 1 << 6;
    }
}

/// Numbers the places in new code that other units can name: each function's start, by its id,
/// and after those the inner entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EntryId(pub(crate) u32);

pub(crate) struct Plan<'a> {
    functions: &'a Functions,
    decisions: Vec<(Fate, Treatment)>,
    pub(crate) marks: FrozenMarks,
    pub(crate) passes: PassSet,
    /// By the unit's leader.
    findings: Vec<Option<Box<Findings>>>,
    /// Inner entries that are called, and labels whose addresses move. Sorted.
    inner_entries: Vec<EntryPoint>,
    pub(crate) folds: Folds,
    described: DescribedCode,
    /// Each function's place in the user's order. Empty if there is none.
    ranks: Vec<u32>,
}

impl<'a> Plan<'a> {
    /// Also returns what was asked for in vain.
    pub(crate) fn make(
        survey: &Survey<'a>,
        heat: Option<&Heat>,
        selection: Selection,
        config: &Config,
    ) -> (Self, Vec<Warning>) {
        let Selection {
            mut marks,
            mut warnings,
            choices,
            ranks,
            leaves_shared_work,
        } = selection;
        let functions = &survey.input.functions;
        let is_selected = |leader: FunctionId| choices[leader.index()] == Request::Rewrite;
        let mut passes = PassSet::wanted(survey, heat, config);
        let findings = survey.inspect(&marks, is_selected, passes.runs(Pass::MoveJumpTables));
        let stays: Vec<Option<Fate>> = (functions.ids())
            .map(|id| match choices[id.index()] {
                Request::Leave => Some(Fate::Left),
                Request::Pin(reason) => Some(Fate::Pinned(reason)),
                Request::Rewrite => findings[survey.units.leader(id).index()]
                    .as_ref()?
                    .pin
                    .map(Fate::Pinned),
            })
            .collect();
        let unsettled = marks.freeze();
        let old_bodies = liveness::settle(survey, &mut marks, &stays);
        let marks = marks.freeze();
        warnings.extend(passes.drop_unsafe(survey, &marks));
        let shares_work =
            shared_work::find(survey, &marks, &stays, &old_bodies, &findings, &unsettled);
        let described = DescribedCode::find(&survey.input.file);
        let is_left = |id| {
            leaves_shared_work
                && survey
                    .units
                    .parts(id)
                    .any(|it| described.covers(&functions[it]))
        };
        let decisions = functions
            .par_ids()
            .map(|id| {
                let leader = survey.units.leader(id).index();
                let (fate, treatment) = decide(
                    survey,
                    id,
                    marks.get(id),
                    stays[id.index()],
                    old_bodies[leader],
                );
                match shares_work[leader] {
                    false => (fate, treatment),
                    // Its old calls stay as they are, and what they lead to is already held.
                    true if is_left(id) => (Fate::Left, treatment & Treatment::PATCH_ADDRESSES),
                    true => (fate, treatment | Treatment::SHARES_WORK),
                }
            })
            .collect();
        let mut plan = Self {
            functions,
            decisions,
            marks,
            passes,
            findings,
            inner_entries: Vec::new(),
            folds: Folds::default(),
            described,
            ranks,
        };
        plan.inner_entries = plan.list_inner_entries();
        if passes.runs(Pass::FoldFunctions) {
            plan.folds = Folds::find(survey, &plan);
        }
        (plan, warnings)
    }

    fn list_inner_entries(&self) -> Vec<EntryPoint> {
        let mut entries = Vec::new();
        for id in self.functions.ids().filter(|&id| self.fate(id).is_moved()) {
            let labels_move = self.treatment(id).contains(Treatment::MOVE_LABELS);
            let exposed = if labels_move {
                Roles::CALLED | Roles::LABEL
            } else {
                Roles::CALLED
            };
            entries.extend(
                self.entries(id)
                    .iter()
                    .filter(|entry| exposed.contains(entry.role)),
            );
        }
        entries.sort_unstable();
        entries
    }

    pub(crate) fn fate(&self, id: FunctionId) -> Fate {
        self.decisions[id.index()].0
    }

    /// Whether DWARF in the input itself describes the function.
    pub(crate) fn is_described(&self, id: FunctionId) -> bool {
        self.described.covers(&self.functions[id])
    }

    pub(crate) fn treatment(&self, id: FunctionId) -> Treatment {
        self.decisions[id.index()].1
    }

    /// Its place in the order that the user listed. Unlisted functions come last.
    pub(crate) fn rank(&self, id: FunctionId) -> u32 {
        self.ranks.get(id.index()).copied().unwrap_or(u32::MAX)
    }

    /// Whether `id` moves, is entered only at its start, and has no parts, tables or handlers.
    pub(crate) fn is_self_contained(&self, survey: &Survey, id: FunctionId) -> bool {
        let frame = survey.input.fde(id);
        self.fate(id).is_moved()
            && survey.units.parts(id).nth(1).is_none()
            && self.findings(id).is_none()
            && frame.is_none_or(|frame| frame.exception_table == 0)
    }

    /// `None` unless `leader` leads a unit of which inspection had something to say.
    pub(crate) fn findings(&self, leader: FunctionId) -> Option<&Findings> {
        self.findings[leader.index()].as_deref()
    }

    /// The blocks of a unit that are reached by their address.
    pub(crate) fn entries(&self, leader: FunctionId) -> &[EntryPoint] {
        self.findings(leader)
            .map_or(&[], |findings| &findings.entries)
    }

    pub(crate) fn entry_count(&self) -> u32 {
        (self.decisions.len() + self.inner_entries.len()) as u32
    }

    pub(crate) fn inner_entry(&self, address: u64, role: Roles) -> Option<EntryId> {
        let index = self
            .inner_entries
            .binary_search(&EntryPoint { address, role })
            .ok()?;
        Some(EntryId((self.decisions.len() + index) as u32))
    }

    /// Where a direct call or jump to `address` now goes, if not to the old code.
    #[inline]
    pub(crate) fn moved_code(&self, address: u64) -> Option<EntryId> {
        let id = self
            .functions
            .containing(address)
            .filter(|&id| self.fate(id).is_moved())?;
        if self.functions[id].address == address {
            Some(EntryId(id.0))
        } else {
            self.inner_entry(address, Roles::CALLED)
        }
    }

    /// The value that a pointer holding `address` has in the output, once the code is linked.
    pub(crate) fn pointer_value(&self, address: u64, map: &AddressMap) -> u64 {
        self.moved_pointer(address)
            .and_then(|_| map.output(address))
            .unwrap_or(address)
    }

    /// What a pointer with the value `address` now points to, if not to the old code.
    #[inline]
    pub(crate) fn moved_pointer(&self, address: u64) -> Option<EntryId> {
        let id = self.functions.containing(address)?;
        if self.functions[id].address == address {
            matches!(self.fate(id), Fate::Repointed | Fate::Reclaimed).then_some(EntryId(id.0))
        } else {
            self.inner_entry(address, Roles::LABEL)
        }
    }
}

fn decide(
    survey: &Survey,
    id: FunctionId,
    mark: Mark,
    stays: Option<Fate>,
    old_body: OldBody,
) -> (Fate, Treatment) {
    let is_complete = survey.references.are_complete;
    let is_held = mark.contains(Mark::ADDRESS_HELD) || !is_complete;
    let mut treatment = Treatment::empty();
    // Position-independent code can hold a label's address only where the loader or decoding shows it.
    let labels_are_known = is_complete || survey.input.file.is_position_independent();
    treatment.set(
        Treatment::PATCH_ADDRESSES,
        old_body.may_run && !old_body.is_frozen && labels_are_known,
    );
    if let Some(fate) = stays {
        treatment.set(Treatment::PATCH_BRANCHES, !old_body.is_frozen);
        return (fate, treatment);
    }
    let is_reached = is_held || mark.contains(Mark::ENTRY_REACHED);
    treatment.set(
        Treatment::FORWARD_ENTRY,
        is_reached && liveness::can_forward(survey, id, mark),
    );
    treatment.set(
        Treatment::KEEP_ALIGNMENT,
        !is_held && mark.contains(Mark::ADDRESS_TAKEN),
    );
    let labels_move = labels_are_known && !old_body.holds_labels;
    treatment.set(Treatment::MOVE_LABELS, labels_move);
    treatment.set(
        Treatment::FORWARD_LABELS,
        !labels_are_known && !old_body.is_frozen && !old_body.holds_labels,
    );
    let fate = match (is_held, old_body.may_run) {
        (true, _) => Fate::Forwarded,
        (false, true) => Fate::Repointed,
        (false, false) => Fate::Reclaimed,
    };
    (fate, treatment)
}
