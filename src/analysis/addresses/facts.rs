//! The vocabulary of a walk, which follows one code address forwards through the program.
//!
//! A [`WalkFact`] says where the address is at some instruction, and an [`AddressUse`] records
//! something that the program does with it.
//!
//! ```text
//! lea  work(%rip), %rax     # fact: rax holds Code(work)
//! add  $4, %rax             # fact: rax holds Code(work) at offset 4        use: Offset
//! mov  %rax, 8(%rsp)        # fact: so does the word at 8 from rsp
//! mov  (%rax), %ecx         #                                               use: Read(4)
//! ```

use smallvec::SmallVec;

use crate::ir::{FunctionId, Register};

/// No more facts than this are carried along one path.
pub(super) const FACT_LIMIT: usize = 12;
/// A pointer is taken to lead to a value that is stored within these offsets from it, as a field of
/// a structure is.
pub(super) const FIELD_OFFSETS: std::ops::RangeInclusive<i32> = -16..=256;

/// Where a followed address came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum AddressOrigin {
    /// This address in the code, or one that a linker symbol such as `etext` or `end` gives.
    Code(u64),
    /// Any of the code addresses in the table whose first entry is stored at this address.
    AnyEntry(u64),
    /// The address of data that holds code addresses. It matters only for what is loaded from it.
    Table(u64),
    /// The address to which this function returns.
    ReturnAddress(FunctionId),
    /// The address at which a signal interrupted the program.
    Interrupted,
    /// `si_addr`, which is the interrupted address for some signals, and an address of data for
    /// others.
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

/// How a value may differ from its origin plus its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Drift {
    None,
    /// Low bits were changed, as when an address gets a tag or is rounded down to its page.
    Rounded,
    /// An unknown number was added, or a loop advances it.
    Unknown,
    /// Large-model code names an address by its distance from the GOT. The GOT's own address is yet
    /// to be added.
    AwaitsBase,
}

/// A value that derives from a code address: its origin, plus `offset`, changed as `drift` says.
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

    /// The value after an unknown number is added.
    ///
    /// This is `None` for what looks like a C++ pointer to a member function. Such a pointer is
    /// either an address or one more than an offset into a vtable. Its user subtracts one and adds
    /// the vtable, but only on a path that an address never takes.
    pub(super) fn plus_unknown(self) -> Option<Self> {
        let drift = match self.drift {
            Drift::None if self.offset == -1 => return None,
            Drift::AwaitsBase => Drift::None,
            _ => Drift::Unknown,
        };
        Some(Self { drift, ..self })
    }
}

/// How to get from a register to a value: the offsets of up to two loads. With offsets 8 and 0, the
/// register points to a structure whose field at 8 points to the value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct AccessPath {
    /// The offset of the first load, if there is any.
    pub(super) first: Option<i32>,
    second: Option<i32>,
}

impl AccessPath {
    /// The register holds the value itself.
    pub(super) const DIRECT: Self = Self {
        first: None,
        second: None,
    };

    /// The value is stored at `offset` from where the register points.
    pub(super) fn at(offset: i32) -> Self {
        Self {
            first: Some(offset),
            second: None,
        }
    }

    /// The path from a pointer, once the register is stored at `offset` from it. `None` if that
    /// would take more than two loads.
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

/// Says that `register` holds `value`, or leads to it through memory by `path`. A value in a stack
/// slot is of the second kind, with the stack pointer or frame pointer as the register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct WalkFact {
    pub(super) register: Register,
    pub(super) path: AccessPath,
    pub(super) value: FollowedAddress,
}

/// All that a walk knows at one instruction of one path.
pub(super) type WalkFacts = SmallVec<[WalkFact; 4]>;

/// Something that is done with a value, other than calling it or moving it about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AddressUse {
    /// The address of the instruction that does it.
    pub(super) at: u64,
    pub(super) kind: UseKind,
    pub(super) value: FollowedAddress,
    /// The address of the instruction at which the walk began.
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
    /// So many bytes are written there. Zero means any number.
    Written(u8),
    /// Something is added to it. The value is the sum.
    Offset,
    /// It goes into arithmetic that is not followed, such as a hash.
    Scrambled,
    /// It is tested for equality, or compared with a constant.
    Equated(OperandSide),
    /// It is compared with a register, to learn which is the greater.
    Ordered(OperandSide),
    /// It is an operand of a subtraction whose other operand is no constant.
    Subtracted(OperandSide),
    /// It is called or jumped to, after it was changed.
    Entered,
    /// It goes where the walk cannot follow. This is reported only if an unknown number was added
    /// to it, or if it is a boundary such as `etext`.
    Escaped,
    /// A signal handler overwrites the saved address of the interrupted instruction.
    Replaced,
    /// It is stored in the variable at this address.
    StoredAt(u64),
    /// This function returns it, to callers that the walk did not come from.
    ReturnedBy(FunctionId),
    /// It is seen in a function that installs signal handlers, so it may be a handler.
    Installed,
}

impl UseKind {
    /// Whether such a use hands the value to other code. It then makes sources for the next round
    /// of walks, and demands nothing itself.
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
