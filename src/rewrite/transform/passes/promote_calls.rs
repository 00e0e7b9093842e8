//! Indirect call promotion: an indirect call tests for its usual target, and calls that directly.
//!
//! ```text
//! call *%rax        becomes        cmp  $usual, %rax         # the guard
//!                                  jne  1f
//!                                  call usual
//!                              2:  ...
//!                              1:  call *%rax; jmp 2b
//! ```
//!
//! The guard overwrites the flags and nothing else. So the plan drops this pass if any function
//! that a pointer may lead to takes flags as an argument, and a call after which flags are read is
//! left alone.

use super::bypass_plt::PltBypass;
use crate::analysis::Survey;
use crate::ir::{Block, BlockIndex, Destination, Exit, ExitCounts, Referent, SiteKind};
use crate::isa::{CallOrJump, FlagFate, OptInPasses};
use crate::profile::Heat;
use crate::rewrite::transform::Draft;

/// Fewer executions say too little about the target.
const LEAST_COUNT: u64 = 16;

/// Whether a target that took `count` of `total` executions is worth a test.
pub(super) fn is_usual(count: u64, total: u64) -> bool {
    count >= LEAST_COUNT && count >= total - total / 4
}

/// Ends `before`, whose last code is a guard, with a branch to `usual` that `count` of its
/// executions take. The others fall through to the original indirect call or jump.
pub(super) fn branch_if_equal(
    draft: &mut Draft,
    encoder: &dyn OptInPasses,
    before: BlockIndex,
    usual: BlockIndex,
    count: u64,
) {
    let (block, total) = (draft.block(before), draft.count(before));
    let others = total.saturating_sub(count);
    *draft.block_mut(before) = Block {
        exit: Exit::Branch(encoder.guard_matched()),
        taken: Destination::inside(usual),
        ..block
    };
    let (taken, next) = (count, others);
    draft.set_counts(before, total, ExitCounts { taken, next });
    if let Some(indirect) = block.next.block() {
        draft.set_counts(
            indirect,
            others,
            draft.exits(indirect).map(|it| it.min(others)),
        );
    }
}

/// Whether the addresses of the output will fit an immediate operand. The limit leaves room for new
/// code.
pub(super) fn addresses_fit_immediate(survey: &Survey) -> bool {
    let file = &survey.input.file;
    !file.is_position_independent() && file.memory_end() < 1 << 29
}

/// Returns how many calls got a guard. A call that `plt_bypass` will make direct needs none.
pub(crate) fn promote_calls(
    draft: &mut Draft,
    survey: &Survey,
    heat: Option<&Heat>,
    plt_bypass: Option<&PltBypass>,
) -> u64 {
    let (Some(encoder), Some(heat)) = (draft.isa.opt_in_passes, heat) else {
        return 0;
    };
    let (file, mut changes) = (&survey.input.file, 0);
    for &(mut index) in draft.live_blocks() {
        if draft.count(index) < LEAST_COUNT {
            continue;
        }
        let code = draft.body.part_of(&draft.block(index)).code;
        for site in draft.body.sites(&draft.block(index)) {
            let (address, _) = draft.site_addresses(index, site);
            let end = address + u64::from(site.length);
            if site.kind == SiteKind::IndirectCall
                && code
                    .sites_at(address)
                    .all(|it| matches!(it.kind, SiteKind::IndirectCall | SiteKind::Access))
                && plt_bypass.is_none_or(|it| {
                    it.skip_got(draft.arena, CallOrJump::Call, address)
                        .is_none()
                })
                && let Some(usual) = (heat.branches_from(address..end).iter())
                    // A call that ends its block also has a profile record for falling through to
                    // the next.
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
                    addresses_fit_immediate(survey),
                )
            {
                let indirect = draft.split_block(index, address);
                let rest = draft.split_block(indirect, end);
                let call = draft
                    .isa
                    .encoder
                    .transfer_to(draft.arena, CallOrJump::Call, usual.to);
                let direct =
                    draft.add_snippet_block(index, call, Destination::inside(rest), usual.count);
                draft.append_guard(index, guard);
                branch_if_equal(draft, encoder, index, direct, usual.count);
                (index, changes) = (rest, changes + 1);
            }
        }
    }
    changes
}
