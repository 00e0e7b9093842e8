//! Promotes jumps through jump tables: the jump tests for its usual target, and branches there
//! directly.
//!
//! The test overwrites the flags. That is safe only if they merely describe the addition that just
//! made the target's address, or if every possible target overwrites them before it reads them.

use super::promote_calls::{addresses_fit_immediate, branch_if_equal, is_usual};
use crate::analysis::Survey;
use crate::ir::{Referent, SiteKind};
use crate::isa::FlagFate;
use crate::rewrite::transform::Draft;

/// Returns how many jumps got a guard.
pub(crate) fn promote_jumps(draft: &mut Draft, survey: &Survey) -> u64 {
    let (Some(encoder), Some(findings), Some(counts)) =
        (draft.isa.opt_in_passes, draft.findings, &draft.counts)
    else {
        return 0;
    };
    let file = &survey.input.file;
    let (edges, mut changes) = (draft.arena.alloc_slice_copy(&counts.indirect), 0);
    // By group of possible targets: whether all of them overwrite the flags. Many jumps may share a
    // group.
    let ignores_flags = draft
        .arena
        .alloc_slice_fill_copy(findings.groups.len(), None);
    for (edge, &(index, usual, count)) in edges.iter().enumerate() {
        let block = draft.block(index);
        if is_usual(count, draft.count(index))
            && draft.block(usual).is_entry()
            && let Some(site) = draft.body.sites(&block).last()
            && site.kind == SiteKind::IndirectJump
            && let (address, _) = draft.site_addresses(index, site)
            && !draft.is_redirected(address)
            && draft.body.part_of(&block).code.sites_at(address).count() == 1
            && let Some(group) = findings.group_of(address)
            && (encoder.jumps_to_sum(draft.body.bytes(&block))
                || *ignores_flags[group as usize].get_or_insert_with(|| {
                    let mut targets = findings.groups[group as usize].iter();
                    targets.all(|&it| {
                        draft.isa.semantics.flag_fate(&|it| file.bytes_from(it), it)
                            == FlagFate::Overwritten
                    })
                }))
            && let Some(guard) = encoder.guard(
                draft.arena,
                file.bytes_from(address),
                address,
                Referent::Block(usual),
                addresses_fit_immediate(survey),
            )
        {
            draft.split_block(index, address);
            draft.append_guard(index, guard);
            branch_if_equal(draft, encoder, index, usual, count);
            // Those executions now take the new branch, and no longer the indirect jump.
            draft
                .counts
                .iter_mut()
                .for_each(|it| it.indirect[edge].2 = 0);
            changes += 1;
        }
    }
    changes
}
