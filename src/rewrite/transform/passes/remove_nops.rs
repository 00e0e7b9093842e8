//! Drops the no-operations within blocks.

use crate::analysis::Survey;
use crate::ir::{SiteKind, Snippet};
use crate::rewrite::transform::Draft;

/// Returns how many runs of them went. A function with a probe keeps all: the probe is one.
pub(crate) fn remove_nops(draft: &mut Draft, survey: &Survey) -> u64 {
    let mut changes = 0;
    for &index in draft.live() {
        let block = draft.block(index);
        if survey.is_probed(draft.body.part_of(&block).id) {
            continue;
        }
        for site in draft.body.sites(&block) {
            let (address, _) = draft.locate(index, site);
            // A run may reach into the next block.
            if site.kind == SiteKind::Padding && address + u64::from(site.length) <= block.end() {
                draft.replace(index, address, site.length, Snippet::default());
                changes += 1;
            }
        }
    }
    changes
}
