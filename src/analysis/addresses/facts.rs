//! What a walk knows of a register, and what it reports.

use smallvec::SmallVec;

use crate::ir::{FunctionId, Register};

/// No more facts are carried along one path.
pub(super) const FACT_LIMIT: usize = 12;
/// A callee is handed a pointer if the value lies within these offsets from it.
pub(super) const FIELD_OFFSETS: std::ops::RangeInclusive<i32> = -16..=256;

/// Where a value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum AddressOrigin {
    /// This address in the code, or at one of its ends.
    Code(u64),
    /// Any of the code addresses in the table whose first is stored here.
    AnyEntry(u64),
    /// The address of data that holds code addresses. It matters only for what is loaded from it.
    Table(u64),
    /// The address to which this function returns.
    ReturnAddress(FunctionId),
    /// The address at which a signal interrupted the program.
    Interrupted,
    /// `si_addr`, which for some signals is that address too, and for others one of data.
    SignalAddress,
}

impl AddressOrigin {
    pub(super) fn code_address(self) -> Option<u64> {
        match self {
            Self::Code(address) => Some(address),
            _ => None,
        }
    }
}

/// How far a value may be from its origin and offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Drift {
    None,
    /// Low bits were changed, as when an address gets a tag or is rounded down to its page.
    Rounded,
    /// An unknown number was added, or a loop advances it.
    Unknown,
    /// Large-model code names an address by its distance from the GOT, whose address is yet to be added.
    AwaitsBase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct FollowedAddress {
    pub(super) origin: AddressOrigin,
    /// The sum of the constants that were added.
    pub(super) offset: i32,
    pub(super) drift: Drift,
}

impl FollowedAddress {
    pub(super) fn of(origin: AddressOrigin) -> Self {
        Self {
            origin,
            offset: 0,
            drift: Drift::None,
        }
    }

    pub(super) fn is_unchanged(self) -> bool {
        self.offset == 0 && self.drift == Drift::None
    }

    pub(super) fn plus(self, constant: i64) -> Self {
        let sum = i32::try_from(constant).map(|it| self.offset.checked_add(it));
        match sum {
            Ok(Some(offset)) => Self { offset, ..self },
            _ => Self {
                drift: Drift::Unknown,
                ..self
            },
        }
    }

    /// `None` for a C++ pointer to a member function. Such a pointer is either an address or one
    /// more than an offset into a vtable, so its user subtracts one and adds the vtable, on a path
    /// that an address never takes.
    pub(super) fn plus_unknown(self) -> Option<Self> {
        let drift = match self.drift {
            Drift::None if self.offset == -1 => return None,
            Drift::AwaitsBase => Drift::None,
            _ => Drift::Unknown,
        };
        Some(Self { drift, ..self })
    }
}

/// How to get from a register to a value: the offsets of up to two loads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct AccessPath {
    /// That of the first load.
    pub(super) first: Option<i32>,
    second: Option<i32>,
}

impl AccessPath {
    /// The register holds the value itself.
    pub(super) const DIRECT: Self = Self {
        first: None,
        second: None,
    };

    pub(super) fn at(offset: i32) -> Self {
        Self {
            first: Some(offset),
            second: None,
        }
    }

    /// The path from a pointer to where the register was stored. `None` if that is too long.
    pub(super) fn behind(self, offset: i32) -> Option<Self> {
        self.second.is_none().then_some(Self {
            first: Some(offset),
            second: self.first,
        })
    }

    /// The path from the result of the first load.
    pub(super) fn loaded(self) -> Self {
        Self {
            first: self.second,
            second: None,
        }
    }
}

/// `register` holds `value`, or points to memory that does. A stack slot is the second kind, with
/// the stack pointer as the register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct WalkFact {
    pub(super) register: Register,
    pub(super) path: AccessPath,
    pub(super) value: FollowedAddress,
}

pub(super) type WalkFacts = SmallVec<[WalkFact; 4]>;

/// Something that is done with a value, other than calling it or moving it about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AddressUse {
    /// The instruction that does it.
    pub(super) at: u64,
    pub(super) kind: UseKind,
    pub(super) value: FollowedAddress,
    /// The instruction at which the walk began.
    pub(super) source: u64,
}

/// Which operand of a comparison or subtraction a value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum OperandSide {
    Left,
    Right,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum UseKind {
    /// So many bytes are read at the address. Zero means any number.
    Read(u8),
    Written(u8),
    /// Something is added to it. The value is the sum.
    Offset,
    /// It goes into arithmetic that is not followed, such as a hash.
    Scrambled,
    Equated(OperandSide),
    Ordered(OperandSide),
    Subtracted(OperandSide),
    /// It is called or jumped to, after it was changed.
    Entered,
    /// It goes where the walk cannot follow. Reported only for sums and for the ends of sections.
    Escaped,
    /// The place that holds the interrupted address is overwritten.
    Replaced,
    StoredAt(u64),
    ReturnedBy(FunctionId),
    /// It is seen in a function that installs signal handlers.
    Installed,
}

impl UseKind {
    /// Whether such a use makes sources for the next round, and demands nothing itself.
    pub(super) fn is_handover(self) -> bool {
        matches!(
            self,
            Self::StoredAt(_) | Self::ReturnedBy(_) | Self::Installed
        )
    }

    pub(super) fn side(self) -> Option<OperandSide> {
        match self {
            Self::Equated(side) | Self::Ordered(side) | Self::Subtracted(side) => Some(side),
            _ => None,
        }
    }
}
