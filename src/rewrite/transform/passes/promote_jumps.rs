//! Lets a jump through a table test for its usual target, and branch there.

use super::promote_calls::{branch_if_equal, is_low, is_usual};
use crate::analysis::Survey;
use crate::ir::{Referent, SiteKind};
use crate::isa::{FlagFate, OptInPasses};
use crate::rewrite::transform::Draft;

/// Returns how many jumps got a test.
pub(crate) fn promote_jumps(draft: &mut Draft, encoder: &dyn OptInPasses, survey: &Survey) -> u64 {
    let (Some(findings), Some(counts)) = (draft.findings, &draft.counts) else {
        return 0;
    };
    let file = &survey.input.file;
    let (edges, mut changes) = (draft.arena.alloc_slice_copy(&counts.indirect), 0);
    // A whole group is looked at for each jump, so the answer is kept.
    let ignores_flags = draft
        .arena
        .alloc_slice_fill_copy(findings.groups.len(), None);
    for (edge, &(index, usual, count)) in edges.iter().enumerate() {
        let block = draft.block(index);
        if is_usual(count, draft.count(index))
            && draft.block(usual).is_entry()
            && let Some(site) = draft.body.sites(&block).last()
            && site.kind == SiteKind::IndirectJump
            && let (address, _) = draft.locate(index, site)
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
                is_low(survey),
            )
        {
            draft.cut(index, address);
            draft.append_guard(index, guard);
            branch_if_equal(draft, encoder, index, usual, count);
            draft
                .counts
                .iter_mut()
                .for_each(|it| it.indirect[edge].2 = 0);
            changes += 1;
        }
    }
    changes
}
