//! Routines that try an address, and that a signal handler knows by where they fault.
//!
//! HotSpot's `SafeFetch` is one: a load and a return, written by hand. The handler compares the
//! faulting address with the routine's own, so neither a new body nor a copy in a caller will do.

use rayon::prelude::*;

use super::marks::{Mark, Marks};
use super::references::References;
use crate::binary::Input;

/// Pins them. A compiler's getter has the same instructions, but also an unwind entry.
pub(super) fn pin_routines(input: &Input, references: &References, marks: &Marks) {
    let pointers_are_known = references.are_complete || input.file.is_position_independent();
    input.functions.par_ids().for_each(|id| {
        let is_pointed_to = (marks.get(id)).intersects(Mark::ADDRESS_TAKEN | Mark::ADDRESS_HELD);
        if (is_pointed_to || !pointers_are_known)
            && input.fde(id).is_none()
            && input.isa.semantics.is_lone_access(input.code(id))
        {
            marks.add(id, Mark::WATCHED);
        }
    });
}
