//! Drops the no-operations inside basic blocks. Those between blocks were dropped by lifting.

use crate::analysis::Survey;
use crate::ir::{SiteKind, Snippet};
use crate::rewrite::transform::Draft;

/// Returns how many runs of no-operations were dropped. A function with a SystemTap probe keeps
/// them all, because the probe is a `nop`.
pub(crate) fn remove_nops(draft: &mut Draft, survey: &Survey) -> u64 {
    let mut changes = 0;
    for &index in draft.live_blocks() {
        let block = draft.block(index);
        if survey.is_probed(draft.body.part_of(&block).id) {
            continue;
        }
        for site in draft.body.sites(&block) {
            let (address, _) = draft.site_addresses(index, site);
            // A run that goes on into the next block is left alone.
            if site.kind == SiteKind::Padding && address + u64::from(site.length) <= block.end() {
                draft.replace(index, address, site.length, Snippet::default());
                changes += 1;
            }
        }
    }
    changes
}
