//! Encodes the branches that close blocks.

use crate::ir::Condition;

pub(crate) const TRAP: u8 = 0xcc;

pub(crate) const JUMP_OPCODE: u8 = 0xe9;
pub(crate) const ENTRY_JUMP_SIZE: u64 = 5;
const SHORT_JUMP_OPCODE: u8 = 0xeb;
const BRANCH_TARGET_MARK: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// Conditions below this are the CPU's own sixteen.
const FLAG_CONDITIONS: u8 = 16;
/// `jrcxz` and `loop`, which have only an 8-bit reach.
pub(super) const ON_COUNTER: Condition = Condition(FLAG_CONDITIONS);
/// `xbegin`, which has only a 32-bit reach.
pub(super) const ON_ABORT: Condition = Condition(FLAG_CONDITIONS + 1);

/// The opposite condition, if an instruction for it exists.
pub(crate) fn inverse(condition: Condition) -> Option<Condition> {
    (condition.0 < FLAG_CONDITIONS).then_some(Condition(condition.0 ^ 1))
}

/// Where the jump to the new body goes in an old one: indirect calls must still find `endbr64`.
pub(crate) fn entry_jump_offset(code: &[u8]) -> u64 {
    if code.starts_with(&BRANCH_TARGET_MARK) {
        BRANCH_TARGET_MARK.len() as u64
    } else {
        0
    }
}

/// A direct transfer of control whose displacement comes last.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Transfer<'a> {
    Jump,
    /// `opcode` is the input's encoding, which conditions that are not on flags keep.
    Branch {
        condition: Condition,
        opcode: &'a [u8],
    },
}

impl Transfer<'_> {
    pub(crate) fn has_short_form(self) -> bool {
        !matches!(
            self,
            Self::Branch {
                condition: ON_ABORT,
                ..
            }
        )
    }

    /// The size with a displacement of one byte, or of four.
    #[inline]
    pub(crate) fn size(self, short: bool) -> u32 {
        match (self, short) {
            (
                Self::Branch {
                    condition: ON_COUNTER,
                    opcode,
                },
                true,
            ) => opcode.len() as u32 + 1,
            (
                Self::Branch {
                    condition: ON_COUNTER,
                    opcode,
                },
                false,
            ) => opcode.len() as u32 + 8,
            (
                Self::Branch {
                    condition: ON_ABORT,
                    opcode,
                },
                _,
            ) => opcode.len() as u32 + 4,
            (_, true) => 2,
            (Self::Jump, false) => 5,
            (Self::Branch { .. }, false) => 6,
        }
    }

    /// Writes all but the displacement.
    #[inline]
    pub(crate) fn write_opcode(self, short: bool, mut write: impl FnMut(&[u8])) {
        match (self, short) {
            (Self::Jump, true) => write(&[SHORT_JUMP_OPCODE]),
            (Self::Jump, false) => write(&[JUMP_OPCODE]),
            (
                Self::Branch {
                    condition: ON_COUNTER,
                    opcode,
                },
                false,
            ) => {
                // Taken, it hops to a long jump; otherwise the short jump steps over that.
                write(opcode);
                write(&[2, SHORT_JUMP_OPCODE, 5, JUMP_OPCODE]);
            }
            (
                Self::Branch {
                    condition: ON_COUNTER | ON_ABORT,
                    opcode,
                },
                _,
            ) => write(opcode),
            (Self::Branch { condition, .. }, true) => write(&[0x70 | condition.0]),
            (Self::Branch { condition, .. }, false) => write(&[0x0f, 0x80 | condition.0]),
        }
    }
}
