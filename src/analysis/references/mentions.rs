//! References to the inside of functions. Only the function's own control flow can explain one.

use std::ops::Range;

use crate::analysis::marks::{Mark, Marks};
use crate::binary::Input;
use crate::support::ranges::range_at;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mention {
    pub(crate) address: u64,
    pub(crate) kind: MentionKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum MentionKind {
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
pub(crate) fn mentions_in(mentions: &[Mention], range: Range<u64>) -> &[Mention] {
    let first = mentions.partition_point(|mention| mention.address < range.start);
    let count = mentions[first..]
        .iter()
        .take_while(|it| it.address < range.end)
        .count();
    &mentions[first..first + count]
}

/// Notes that a code address is a value, in an instruction or in data.
pub(crate) fn take_address(
    input: &Input,
    marks: &Marks,
    address: u64,
    mentions: &mut Vec<Mention>,
) {
    let functions = &input.functions;
    let Some(id) = functions.containing(address) else {
        marks.hold(address);
        if functions.containing(address.wrapping_sub(1)).is_some()
            && range_at(&functions.gaps, address).is_none()
        {
            mentions.push(Mention {
                address: address - 1,
                kind: MentionKind::End,
            });
        }
        return;
    };
    if functions[id].address == address {
        marks.add(id, Mark::ADDRESS_TAKEN);
    } else {
        mentions.push(Mention {
            address,
            kind: MentionKind::Value,
        });
    }
}

/// Notes a number that may be a code address.
pub(crate) fn suspect_address(
    input: &Input,
    marks: &Marks,
    address: u64,
    mentions: &mut Vec<Mention>,
) {
    let Some(id) = input.functions.containing(address) else {
        return;
    };
    if input.functions[id].address == address {
        marks.add(id, Mark::ADDRESS_TAKEN);
    } else {
        marks.block_starts_at(id, address);
        mentions.push(Mention {
            address,
            kind: MentionKind::Possible,
        });
    }
}
