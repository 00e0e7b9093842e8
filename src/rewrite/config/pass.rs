//! The passes that can be turned on and off.

use serde::Serialize;

/// An optimisation beyond ordering and splitting. See [`Options::passes`](crate::Options::passes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pass {
    /// Identical functions share one new body, unless their new addresses could be compared.
    FoldFunctions,
    /// An indirect call tests for its usual target, and calls that directly.
    PromoteCalls,
    /// A jump through a table tests for its usual target, and branches there.
    PromoteJumps,
    /// Small functions that have no frame are copied into their callers.
    Inline,
    /// Jump tables of relative entries are copied beside each other, the hottest first.
    MoveJumpTables,
    /// Calls skip the PLT, and the GOT where it can hold only one function of the same file.
    BypassPlt,
    /// A branch to a tail call goes straight to the callee.
    ConditionalTailCalls,
    /// A branch to a jump goes straight to that jump's target.
    ThreadJumps,
    /// A conditional branch whose two ways lead to the same place is dropped.
    RemoveUselessBranches,
    /// A trap after each indirect jump stops the processor from running ahead.
    TrapAfterJumps,
    /// Instructions get their shortest encodings.
    ShortenInstructions,
    /// No-operations within blocks are dropped. Those between blocks are dropped in any case.
    RemoveNops,
    /// A loop that jumps back to its test gets a copy of the test at its end.
    InvertLoops,
    /// A jump to a short block is replaced by a copy of the block.
    DuplicateTails,
    /// Short hot loops start on a cache line, where they then touch one line fewer.
    AlignLoops,
    /// Where a block needs both a conditional branch and a jump, the jump takes the likelier way.
    SpareBranches,
}

impl Pass {
    /// Every pass.
    pub const ALL: &[Self] = &[
        Self::FoldFunctions,
        Self::PromoteCalls,
        Self::PromoteJumps,
        Self::Inline,
        Self::MoveJumpTables,
        Self::BypassPlt,
        Self::ConditionalTailCalls,
        Self::ThreadJumps,
        Self::RemoveUselessBranches,
        Self::TrapAfterJumps,
        Self::ShortenInstructions,
        Self::RemoveNops,
        Self::InvertLoops,
        Self::DuplicateTails,
        Self::AlignLoops,
        Self::SpareBranches,
    ];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::FoldFunctions => "fold-functions",
            Self::PromoteCalls => "promote-calls",
            Self::PromoteJumps => "promote-jumps",
            Self::Inline => "inline",
            Self::MoveJumpTables => "move-jump-tables",
            Self::BypassPlt => "bypass-plt",
            Self::ConditionalTailCalls => "conditional-tail-calls",
            Self::ThreadJumps => "thread-jumps",
            Self::RemoveUselessBranches => "remove-useless-branches",
            Self::TrapAfterJumps => "trap-after-jumps",
            Self::ShortenInstructions => "shorten-instructions",
            Self::RemoveNops => "remove-nops",
            Self::InvertLoops => "invert-loops",
            Self::DuplicateTails => "duplicate-tails",
            Self::AlignLoops => "align-loops",
            Self::SpareBranches => "spare-branches",
        }
    }
}
