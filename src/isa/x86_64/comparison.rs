//! What a conditional branch asks, which hints at its usual answer.

use iced_x86::{Mnemonic, OpKind};

use super::decoder;
use crate::ir::Condition;
use crate::isa::semantics::BranchQuestion;

pub(super) fn question(before: &[u8], condition: Condition) -> (BranchQuestion, bool) {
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
