//! Aligns fragments.

use crate::binary::Function;
use crate::rewrite::plan::Treatment;
use crate::rewrite::transform::{FragmentLayout, Temperature};

pub(crate) const CACHE_LINE: u32 = 64;
/// The most padding that starting on a cache line is worth.
const HOT_PADDING_LIMIT: u32 = 32;
/// Loaders promise no more than a page.
const LARGEST_LOG: u8 = 12;
const USUAL_LOG: u8 = 4;

#[derive(Clone, Copy)]
pub(crate) struct Alignment {
    pub(crate) bytes: u32,
    /// Past this much padding the fragment is only put at an even address.
    pub(crate) padding_limit: Option<u8>,
}

pub(crate) fn alignment(
    function: &Function,
    treatment: Treatment,
    piece: &FragmentLayout,
    size: u32,
    is_profiled: bool,
) -> Alignment {
    let as_before = |largest: u8| 1 << function.alignment_log.clamp(1, largest);
    let (bytes, padding_limit) = if piece.ordinal > 0 {
        (1, None)
    } else if treatment.contains(Treatment::KEEP_ALIGNMENT) {
        // Programs keep tags in the low bits of function pointers, as C++ member pointers do.
        (as_before(LARGEST_LOG), None)
    } else if piece.temperature == Temperature::Cold {
        (2, None)
    } else if is_profiled {
        (CACHE_LINE, Some(size.min(HOT_PADDING_LIMIT) as u8))
    } else {
        (as_before(USUAL_LOG), None)
    };
    // The padding before a loop counts from the start of a line.
    let has_loops = !piece.loops.is_empty();
    Alignment {
        bytes: if has_loops {
            bytes.max(CACHE_LINE)
        } else {
            bytes
        },
        padding_limit: padding_limit.filter(|_| !has_loops),
    }
}
