//! How likely a branch is to be taken, by the look of the code alone.
//!
//! Each sign adds to the logarithm of the odds. The weights are rounded from a logistic regression
//! on exact counts of Clang at work.

use crate::ir::{Block, Body, Exit};
use crate::isa::{BranchQuestion, Isa};

/// For each block, the logarithm of the odds that it leaves by its branch.
pub(super) fn taken_odds(isa: &Isa, body: &Body) -> Vec<f64> {
    let mut predecessors = vec![0u32; body.blocks.len()];
    for successor in body.blocks.iter().flat_map(Block::successors) {
        predecessors[successor as usize] += 1;
    }
    let odds = |(index, block)| {
        by_shape(body, &predecessors, index).unwrap_or(0.0) + by_question(isa, body, block)
    };
    (0..).zip(body.blocks.iter()).map(odds).collect()
}

fn by_shape(body: &Body, predecessors: &[u32], index: u32) -> Option<f64> {
    let block = |index: u32| &body.blocks[index as usize];
    let (to_taken, to_next) = (block(index).taken.block()?, block(index).next.block()?);
    let (taken, next) = (block(to_taken), block(to_next));
    let calls = |block| {
        let mut sites = body.sites(block).iter();
        sites.any(|site| site.is_call())
    };
    // Compilers put rare code ahead, where nothing falls into it. It often jumps right back.
    let is_out_of_line = to_taken > index && block(to_taken - 1).next.block() != Some(to_taken);
    let comes_back = taken.exit == Exit::Jump
        && (taken.taken.block()).is_some_and(|to| index < to && to < to_taken && to <= index + 3);
    let skips_one = next.exit == Exit::Fall && next.next.block() == Some(to_taken);
    // Not from the regression: a program ends or throws far less often than it goes on.
    let never_returns = |block: &Block| block.exit == Exit::Fall && block.next.block().is_none();
    let signs = [
        (is_out_of_line, -0.4),
        (comes_back, -1.5),
        (never_returns(taken), -6.0),
        (never_returns(next), 6.0),
        (skips_one, 1.1),
        (to_taken == index, 0.4),
        (calls(taken), -0.65),
        (calls(next), 0.4),
        (taken.exit == Exit::Return, -0.3),
        (next.exit == Exit::Return, -0.45),
        (taken.exit == Exit::Jump, -0.15),
        (next.exit == Exit::Jump, 0.6),
        (predecessors[to_taken as usize] > 3, -0.55),
        (predecessors[to_next as usize] > 1, 0.25),
        (next.taken.block() == Some(to_taken), 0.15),
    ];
    Some(signs.iter().filter(|sign| sign.0).map(|sign| sign.1).sum())
}

fn by_question(isa: &Isa, body: &Body, block: &Block) -> f64 {
    let Exit::Branch(condition) = block.exit else {
        return 0.0;
    };
    let (code, bytes) = (&body.part_of(block).code, body.bytes(block));
    let last = (0..bytes.len()).rfind(|&at| code.starts_instruction(block.address + at as u64));
    let (question, yes_is_taken) = isa
        .semantics
        .question(&bytes[last.unwrap_or(0)..], condition);
    // The odds of a branch that is taken on a yes, and of one that is taken on a no.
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
