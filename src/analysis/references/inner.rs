//! References to the inside of functions. Only the function's own control flow can explain one.

use std::ops::Range;

use crate::analysis::marks::{Mark, Marks};
use crate::binary::Input;
use crate::support::ranges::range_at;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::analysis) struct InnerReference {
    pub(crate) address: u64,
    pub(crate) kind: InnerUse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::analysis) enum InnerUse {
    /// A direct jump from another function.
    Jump,
    Call,
    /// The address is taken or stored.
    Value,
    /// A number has this value, and no relocation says whether it is an address.
    Possible,
    /// The address is that of the function's end.
    End,
}

/// The mentions in a range, given all of them in order.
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

/// Notes that a code address is a value, in an instruction or in data.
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

/// Notes a number that may be a code address.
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
