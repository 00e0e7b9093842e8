//! Pins routines that try an address, and that a signal handler recognises by where they fault.
//!
//! HotSpot's `SafeFetch` is such a routine: a load and a return, written in assembly. The handler
//! compares the address of the faulting instruction with the routine's own, so the load must run
//! neither in a new body nor inlined into a caller.

use rayon::prelude::*;

use super::marks::{Mark, Marks};
use super::references::References;
use crate::binary::Input;

/// Pins each function that is one memory access and a return, and whose address the program may
/// know. A compiler's getter has the same instructions, but it also has an FDE.
pub(super) fn pin_routines(input: &Input, references: &References, marks: &Marks) {
    let pointers_are_known = references.are_complete || input.file.is_position_independent();
    input.functions.par_ids().for_each(|id| {
        let is_pointed_to = (marks.get(id)).intersects(Mark::ADDRESS_TAKEN | Mark::ADDRESS_HELD);
        if (is_pointed_to || !pointers_are_known)
            && input.fde(id).is_none()
            && input.isa.semantics.is_lone_access(input.code(id))
        {
            marks.add(id, Mark::POSITION_OBSERVED);
        }
    });
}
