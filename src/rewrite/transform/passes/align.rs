//! Chooses the alignment of each fragment.
//!
//! The fragment with a function's entry always gets at least two bytes, as a C++ pointer to a
//! member function uses the lowest bit to mark a virtual call. Further fragments are aligned only
//! for their loops.

use crate::binary::Function;
use crate::rewrite::plan::Treatment;
use crate::rewrite::transform::{FragmentLayout, Temperature};

pub(crate) const CACHE_LINE: u32 = 64;
/// The most padding that starting on a cache line is worth.
const HOT_PADDING_LIMIT: u32 = 32;
/// The exponent of the greatest alignment that is kept. Loaders promise no more than a page.
const LARGEST_ALIGNMENT_LOG: u8 = 12;
/// Without a profile, a function keeps its old alignment up to this exponent, which compilers use.
const USUAL_ALIGNMENT_LOG: u8 = 4;

#[derive(Clone, Copy)]
pub(crate) struct FragmentAlignment {
    pub(crate) bytes: u32,
    /// Past this much padding the fragment is only put at an even address.
    pub(crate) padding_limit: Option<u8>,
}

/// The alignment of a fragment of `function` that is emitted in `size` bytes.
pub(crate) fn fragment_alignment(
    function: &Function,
    treatment: Treatment,
    fragment: &FragmentLayout,
    size: u32,
    is_profiled: bool,
) -> FragmentAlignment {
    let as_before = |largest: u8| 1 << function.alignment_log.clamp(1, largest);
    let (bytes, padding_limit) = if fragment.ordinal > 0 {
        (1, None)
    } else if treatment.contains(Treatment::KEEP_ALIGNMENT) {
        // Programs keep tags in the low bits of function pointers, as C++ member pointers do.
        (as_before(LARGEST_ALIGNMENT_LOG), None)
    } else if fragment.temperature == Temperature::Cold {
        (2, None)
    } else if is_profiled {
        (CACHE_LINE, Some(size.min(HOT_PADDING_LIMIT) as u8))
    } else {
        (as_before(USUAL_ALIGNMENT_LOG), None)
    };
    // The linker can start a loop on a cache line only in a block that is at least as aligned.
    let has_loops = !fragment.loops.is_empty();
    FragmentAlignment {
        bytes: if has_loops {
            bytes.max(CACHE_LINE)
        } else {
            bytes
        },
        padding_limit: padding_limit.filter(|_| !has_loops),
    }
}
