//! References that lead past the start of a function.
//!
//! Such an address may be a label of a computed goto, a second entry, data among the code, or a
//! mark on one instruction. Only the function's own control flow can tell which, so the survey just
//! lists these references, and inspection judges them.

use std::ops::Range;

use crate::analysis::marks::{Mark, Marks};
use crate::binary::Input;
use crate::support::ranges::range_at;

/// A reference to `address`, which lies inside a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::analysis) struct InnerReference {
    pub(crate) address: u64,
    pub(crate) kind: InnerUse,
}

/// How an inner address is referred to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::analysis) enum InnerUse {
    /// A direct jump from another function.
    Jump,
    /// A direct call from another function.
    Call,
    /// The address is taken or stored.
    Value,
    /// A number has this value, and no relocation says whether it is an address.
    Possible,
    /// The address just past the function is taken or stored, and nothing starts there. The
    /// reference records the function's last byte, so that it is found with that function.
    End,
}

/// Those of the sorted `inner_references` that lead into `range`.
pub(in crate::analysis) fn inner_references_in(
    inner_references: &[InnerReference],
    range: Range<u64>,
) -> &[InnerReference] {
    let first = inner_references.partition_point(|reference| reference.address < range.start);
    let count = inner_references[first..]
        .iter()
        .take_while(|it| it.address < range.end)
        .count();
    &inner_references[first..first + count]
}

/// Notes that an instruction takes the code address `address`, or that data holds it.
pub(in crate::analysis) fn note_taken_address(
    input: &Input,
    marks: &Marks,
    address: u64,
    inner_references: &mut Vec<InnerReference>,
) {
    let functions = &input.functions;
    let Some(id) = functions.containing(address) else {
        marks.hold(address);
        if functions.containing(address.wrapping_sub(1)).is_some()
            && range_at(&functions.gaps, address).is_none()
        {
            inner_references.push(InnerReference {
                address: address - 1,
                kind: InnerUse::End,
            });
        }
        return;
    };
    if functions[id].address == address {
        marks.add(id, Mark::ADDRESS_TAKEN);
    } else {
        inner_references.push(InnerReference {
            address,
            kind: InnerUse::Value,
        });
    }
}

/// Notes a number that lies in the code, and that no relocation shows to be an address.
pub(in crate::analysis) fn note_possible_address(
    input: &Input,
    marks: &Marks,
    address: u64,
    inner_references: &mut Vec<InnerReference>,
) {
    let Some(id) = input.functions.containing(address) else {
        return;
    };
    if input.functions[id].address == address {
        marks.add(id, Mark::ADDRESS_TAKEN);
    } else {
        marks.note_block_start(id, address);
        inner_references.push(InnerReference {
            address,
            kind: InnerUse::Possible,
        });
    }
}
