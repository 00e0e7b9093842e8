//! What a comparison and the conditional branch after it say about their operands.

use iced_x86::{Code, ConditionCode, FlowControl, Mnemonic, OpKind};

use super::decoder;
use crate::ir::Condition;
use crate::isa::BranchQuestion;

// The numbers of the conditions of `jb`, `je` and `jbe`. Setting the lowest bit negates each.
const BELOW: u8 = 2;
pub(super) const EQUAL: u8 = 4;
const NOT_ABOVE: u8 = 6;

pub(super) fn branch_question(before: &[u8], condition: Condition) -> (BranchQuestion, bool) {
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

pub(super) fn asks_for_order(bytes: &[u8]) -> bool {
    /// A compiler may schedule this many other instructions before it uses the flags.
    const HORIZON: usize = 12;
    for instruction in decoder(bytes, 0).into_iter().take(HORIZON) {
        let is_equality = matches!(
            instruction.condition_code(),
            ConditionCode::e | ConditionCode::ne
        );
        if instruction.rflags_read() != 0 && !is_equality {
            return true;
        }
        let goes_on = matches!(
            instruction.flow_control(),
            FlowControl::Next | FlowControl::ConditionalBranch
        );
        if instruction.rflags_modified() != 0 || !goes_on || instruction.code() == Code::INVALID {
            break;
        }
    }
    false
}

pub(super) fn implied_maximum(condition: Condition, is_taken: bool, limit: u64) -> Option<u64> {
    // If the branch was not taken, the inverse of its condition holds.
    match condition.0 ^ u8::from(!is_taken) {
        BELOW => limit.checked_sub(1),
        NOT_ABOVE => Some(limit),
        _ => None,
    }
}
