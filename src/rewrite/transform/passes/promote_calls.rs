//! Lets an indirect call test for its usual target, and call that directly.

use super::bypass_plt::Detours;
use crate::analysis::Survey;
use crate::ir::{Block, Destination, Exit, Referent, SiteKind};
use crate::isa::{CallOrJump, FlagFate, OptInPasses};
use crate::profile::Heat;
use crate::rewrite::transform::Draft;

/// Fewer executions say too little about the target.
const LEAST_COUNT: u64 = 16;

/// Whether a target that took `count` of `total` executions is worth a test.
pub(super) fn is_usual(count: u64, total: u64) -> bool {
    count >= LEAST_COUNT && count >= total - total / 4
}

/// Ends `before` with a branch to `usual`, which `count` of its executions take. The others go on.
pub(super) fn branch_if_equal(
    draft: &mut Draft,
    encoder: &dyn OptInPasses,
    before: u32,
    usual: u32,
    count: u64,
) {
    let (block, total) = (draft.block(before), draft.count(before));
    let others = total.saturating_sub(count);
    *draft.block_mut(before) = Block {
        exit: Exit::Branch(encoder.guard_matched()),
        taken: Destination::inside(usual),
        ..block
    };
    draft.set_counts(before, total, [count, others]);
    if let Some(indirect) = block.next.block() {
        draft.set_counts(
            indirect,
            others,
            draft.exits(indirect).map(|it| it.min(others)),
        );
    }
}

/// Whether all addresses of the output fit an immediate operand.
pub(super) fn is_low(survey: &Survey) -> bool {
    let file = &survey.input.file;
    !file.is_position_independent() && file.memory_end() < 1 << 29
}

/// Returns how many calls got a test. One that `detours` will make direct needs none.
pub(crate) fn promote_calls(
    draft: &mut Draft,
    encoder: &dyn OptInPasses,
    survey: &Survey,
    heat: &Heat,
    detours: Option<&Detours>,
) -> u64 {
    let (file, mut changes) = (&survey.input.file, 0);
    for &(mut index) in draft.live() {
        if draft.count(index) < LEAST_COUNT {
            continue;
        }
        let code = draft.body.part_of(&draft.block(index)).code;
        for site in draft.body.sites(&draft.block(index)) {
            let (address, _) = draft.locate(index, site);
            let end = address + u64::from(site.length);
            if site.kind == SiteKind::IndirectCall
                && code
                    .sites_at(address)
                    .all(|it| matches!(it.kind, SiteKind::IndirectCall | SiteKind::Access))
                && detours.is_none_or(|it| {
                    it.past_slot(draft.arena, CallOrJump::Call, address)
                        .is_none()
                })
                && let Some(usual) = (heat.leaving(address..end).iter())
                    // A call that ends its block also has the record of running into the next.
                    .filter(|it| survey.input.functions.starting_at(it.to).is_some())
                    .max_by_key(|it| it.count)
                && is_usual(usual.count, draft.count(index))
                && draft
                    .isa
                    .semantics
                    .flag_fate(&|it| file.bytes_from(it), end)
                    != FlagFate::Read
                && let Some(guard) = encoder.guard(
                    draft.arena,
                    file.bytes_from(address),
                    address,
                    Referent::Pointer(usual.to),
                    is_low(survey),
                )
            {
                let indirect = draft.cut(index, address);
                let rest = draft.cut(indirect, end);
                let call = draft
                    .isa
                    .encoder
                    .transfer_to(draft.arena, CallOrJump::Call, usual.to);
                let direct =
                    draft.add_stand_in(index, call, Destination::inside(rest), usual.count);
                draft.append_guard(index, guard);
                branch_if_equal(draft, encoder, index, direct, usual.count);
                (index, changes) = (rest, changes + 1);
            }
        }
    }
    changes
}
