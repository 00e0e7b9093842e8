//! Static branch prediction: guesses how likely a conditional branch is to be taken from the code
//! alone.
//!
//! Each heuristic that applies adds its weight to the logarithm of the odds, so a positive weight
//! favours the taken side. The weights are rounded from a logistic regression on exact counts of
//! Clang at work.

use crate::ir::{Block, BlockIndex, Body, Exit};
use crate::isa::{BranchQuestion, Isa};

/// Returns, for each block, the logarithm of the odds that its conditional branch is taken. A block
/// without one gets zero.
pub(super) fn taken_odds(isa: &Isa, body: &Body) -> Vec<f64> {
    let mut predecessors = vec![0u32; body.blocks.len()];
    for successor in body.blocks.iter().flat_map(Block::successors) {
        predecessors[successor] += 1;
    }
    let odds = |(index, block)| {
        by_shape(body, &predecessors, index).unwrap_or(0.0) + by_condition(isa, body, block)
    };
    body.indexed_blocks().map(odds).collect()
}

/// Sums the heuristics that look at the two successors of a block. Returns `None` unless it has two
/// within the unit.
fn by_shape(body: &Body, predecessors: &[u32], index: BlockIndex) -> Option<f64> {
    let block = |index: BlockIndex| &body.blocks[index];
    let (to_taken, to_next) = (block(index).taken.block()?, block(index).next.block()?);
    let (taken, next) = (block(to_taken), block(to_next));
    let calls = |block| {
        let mut sites = body.sites(block).iter();
        sites.any(|site| site.is_call())
    };
    // Compilers put rare code further on, where nothing falls into it. Such code often jumps back
    // to just after the branch.
    let is_out_of_line =
        to_taken > index && block(BlockIndex(to_taken.0 - 1)).next.block() != Some(to_taken);
    let comes_back = taken.exit == Exit::Jump
        && (taken.taken.block())
            .is_some_and(|to| index < to && to < to_taken && to.0 <= index.0 + 3);
    let skips_one_block = next.exit == Exit::Fall && next.next.block() == Some(to_taken);
    // The weights of this heuristic are not from the regression: a program exits or throws far less
    // often than it goes on.
    let never_returns = |block: &Block| block.exit == Exit::Fall && block.next.block().is_none();
    let heuristics = [
        (is_out_of_line, -0.4),
        (comes_back, -1.5),
        (never_returns(taken), -6.0),
        (never_returns(next), 6.0),
        (skips_one_block, 1.1),
        (to_taken == index, 0.4),
        (calls(taken), -0.65),
        (calls(next), 0.4),
        (taken.exit == Exit::Return, -0.3),
        (next.exit == Exit::Return, -0.45),
        (taken.exit == Exit::Jump, -0.15),
        (next.exit == Exit::Jump, 0.6),
        (predecessors[to_taken] > 3, -0.55),
        (predecessors[to_next] > 1, 0.25),
        (next.taken.block() == Some(to_taken), 0.15),
    ];
    Some(
        heuristics
            .iter()
            .filter(|heuristic| heuristic.0)
            .map(|heuristic| heuristic.1)
            .sum(),
    )
}

/// Returns the weight of what the branch tests, judged by its condition and by the instruction
/// before it.
fn by_condition(isa: &Isa, body: &Body, block: &Block) -> f64 {
    let Exit::Branch(condition) = block.exit else {
        return 0.0;
    };
    let (code, bytes) = (&body.part_of(block).code, body.bytes(block));
    let last = (0..bytes.len()).rfind(|&at| code.starts_instruction(block.address + at as u64));
    let (question, yes_is_taken) = isa
        .semantics
        .branch_question(&bytes[last.unwrap_or(0)..], condition);
    // The first weight is for a branch that is taken if the answer is yes, and the second for one
    // that is taken if it is no.
    let (on_yes, on_no) = match question {
        BranchQuestion::FlagsClear => (0.95, -0.75),
        BranchQuestion::Null => (-0.65, 0.0),
        BranchQuestion::Equal => (-0.3, 0.6),
        BranchQuestion::Below => (0.7, -0.1),
        BranchQuestion::NotAbove => (-0.2, -0.25),
        BranchQuestion::Other => (0.1, 0.1),
    };
    if yes_is_taken { on_yes } else { on_no }
}
