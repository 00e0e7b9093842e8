//! Finds rows of small, evenly spaced functions that the program treats as an array.
//!
//! A program may reach stub `n` as `first + n * stride`, and Clang's control-flow integrity checks
//! that a pointer lies within a row of jumps. Neither names the other stubs of the row, and both
//! would break if one of them got a new address.

use super::marks::{Mark, Marks};
use super::summaries::Summaries;
use crate::binary::Input;
use crate::ir::{FunctionId, SiteKind};

/// Stubs in a row start at most this many bytes apart.
const WIDEST_STRIDE: u64 = 64;

/// Holds the address of every function in a row, if the address of any member takes part in
/// arithmetic or any member is a slot for control-flow integrity.
pub(super) fn hold_addresses(input: &Input, summaries: &Summaries, marks: &Marks) {
    let functions = &input.functions;
    let stride = |index: u32| {
        functions[FunctionId(index + 1)].address - functions[FunctionId(index)].address
    };
    // Pair `n` is functions `n` and `n + 1`, and a row is a run of pairs with the same stride.
    let pairs: Vec<u32> = (0..functions.len().saturating_sub(1) as u32).collect();
    for row in pairs
        .chunk_by(|&a, &b| stride(a) == stride(b))
        .filter(|row| stride(row[0]) <= WIDEST_STRIDE)
    {
        let members = (row[0]..=row[0] + row.len() as u32).map(FunctionId);
        if members.clone().any(|id| {
            marks.get(id).contains(Mark::COMPUTED_WITH) || is_cfi_jump_slot(input, summaries, id)
        }) {
            members.for_each(|id| marks.add(id, Mark::ADDRESS_HELD));
        }
    }
}

/// Whether `id` looks like an entry of the jump tables behind Clang's control-flow integrity: a
/// jump, padded with traps.
fn is_cfi_jump_slot(input: &Input, summaries: &Summaries, id: FunctionId) -> bool {
    matches!(input.functions[id].size, 8 | 16)
        && matches!(summaries.decoded(id).sites, [jump, traps @ ..] if jump.kind == SiteKind::Jump
            && !traps.is_empty()
            && traps.iter().all(|site| site.kind == SiteKind::Trap))
}
