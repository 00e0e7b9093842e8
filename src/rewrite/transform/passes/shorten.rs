//! Gives instructions their shortest encodings.

use crate::analysis::Survey;
use crate::ir::{SiteKind, Snippet};
use crate::isa::OptInPasses;
use crate::rewrite::transform::Draft;

/// Returns how many shrank. Those that hold an address, or may, keep their size.
pub(crate) fn shorten_instructions(
    draft: &mut Draft,
    encoder: &dyn OptInPasses,
    survey: &Survey,
) -> u64 {
    let mut changes = 0;
    for &index in draft.live() {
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
