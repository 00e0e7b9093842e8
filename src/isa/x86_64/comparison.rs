//! What a conditional branch asks, which hints at its usual answer.

use iced_x86::{Mnemonic, OpKind};

use super::decoder;
use crate::ir::Condition;

/// The question that a branch, or its inverse, asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BranchQuestion {
    /// Is a boolean, or some bits of a word, zero?
    FlagsClear,
    /// Is a pointer or a number zero?
    Null,
    Equal,
    /// Is one unsigned number less than another?
    Below,
    /// Is it no greater?
    NotAbove,
    Other,
}

/// `before` is the instruction before the branch. Also tells whether a yes takes the branch.
pub(crate) fn question(before: &[u8], condition: Condition) -> (BranchQuestion, bool) {
    const BELOW: u8 = 2;
    const EQUAL: u8 = 4;
    const NOT_ABOVE: u8 = 6;
    let question = match condition.0 & !1 {
        BELOW => BranchQuestion::Below,
        NOT_ABOVE => BranchQuestion::NotAbove,
        EQUAL => {
            let instruction = decoder(before, 0).decode();
            let with_constant = instruction.op1_kind() != OpKind::Register;
            match instruction.mnemonic() {
                Mnemonic::Test if with_constant || instruction.op1_register().size() == 1 => {
                    BranchQuestion::FlagsClear
                }
                Mnemonic::Test => BranchQuestion::Null,
                Mnemonic::Cmp if instruction.try_immediate(1).is_ok_and(|it| it == 0) => {
                    BranchQuestion::Other
                }
                _ => BranchQuestion::Equal,
            }
        }
        _ => BranchQuestion::Other,
    };
    (question, condition.0 & 1 == 0)
}
