//! Gives instructions their shortest encodings.

use crate::analysis::Survey;
use crate::ir::{SiteKind, Snippet};
use crate::rewrite::transform::Draft;

/// Returns how many instructions shrank. Those that hold an address, or might, are left alone, and
/// so is a function with a SystemTap probe.
pub(crate) fn shorten_instructions(draft: &mut Draft, survey: &Survey) -> u64 {
    let Some(encoder) = draft.isa.opt_in_passes else {
        return 0;
    };
    let mut changes = 0;
    for &index in draft.live_blocks() {
        let block = draft.block(index);
        let part = draft.body.part_of(&block);
        let code = part.code;
        if survey.is_probed(part.id) {
            continue;
        }
        encoder.shorter_encodings(draft.body.bytes(&block), &mut |extent, bytes| {
            let address = block.address + extent.start as u64;
            if code.sites_at(address).all(|it| it.kind == SiteKind::Return)
                && !draft.is_redirected(address)
            {
                let bytes = draft.arena.alloc_slice_copy(bytes);
                draft.replace(
                    index,
                    address,
                    extent.len() as u8,
                    Snippet {
                        bytes,
                        ..Snippet::default()
                    },
                );
                changes += 1;
            }
        });
    }
    changes
}
