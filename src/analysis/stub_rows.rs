//! Rows of small functions whose addresses are compared with, or computed from, a neighbour's.

use super::marks::{Mark, Marks};
use super::summaries::Summaries;
use crate::binary::Input;
use crate::ir::{FunctionId, SiteKind};

/// Stubs in a row start at most this many bytes apart.
const WIDEST_STRIDE: u64 = 64;

/// Every stub of such a row keeps its address.
pub(super) fn hold_addresses(input: &Input, summaries: &Summaries, marks: &Marks) {
    let functions = &input.functions;
    let stride = |index: u32| {
        functions[FunctionId(index + 1)].address - functions[FunctionId(index)].address
    };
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

/// An entry of the tables behind Clang's control-flow integrity: a jump, padded with traps.
fn is_cfi_jump_slot(input: &Input, summaries: &Summaries, id: FunctionId) -> bool {
    matches!(input.functions[id].size, 8 | 16)
        && matches!(summaries.decoded(id).sites, [jump, traps @ ..] if jump.kind == SiteKind::Jump
            && !traps.is_empty()
            && traps.iter().all(|site| site.kind == SiteKind::Trap))
}
