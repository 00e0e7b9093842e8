//! Looks for inlined copies of small functions, where no debug information tells of them.
//!
//! Inlining changes registers and control flow, but keeps operations, constants and addresses. A
//! stretch of code that has all those of a function is taken for a copy, unless they are so common
//! in this binary that chance would explain it.

use hashbrown::HashMap;
use rayon::prelude::*;

use crate::binary::Input;
use crate::ir::FunctionId;

/// A small program shows too little of what is common, so it counts as having this many instructions.
const FEWEST_INSTRUCTIONS: f64 = 20_000.0;
/// The number of chance matches that may be expected in the whole binary.
const TOLERATED_CHANCE: f64 = 0.05;
/// Most copies lie in the function's own source file: this many functions away at most, or in
/// `main`, which compilers place apart. There, this chance of a match in each is tolerated.
const NEIGHBOURS: usize = 4;
const TOLERATED_CHANCE_NEARBY: f64 = 0.02;
/// A copy may be interleaved with this many instructions of its host, besides as many as its own.
const SLACK: usize = 8;

/// The functions that seem to hold a copy of `function`.
pub(super) fn hosts(input: &Input, function: FunctionId) -> Vec<FunctionId> {
    let essences = |id: FunctionId| {
        let mut reader = input.isa.patching.effect_reader();
        let all = reader.all(input.code(id), input.functions[id].address);
        Vec::from_iter(all.map(|(_, it)| (it.essence, it.length, it.writes)))
    };
    let own = essences(function);
    let window = 2 * own.len() + SLACK;
    let mut wanted = HashMap::new();
    for essence in own.iter().filter_map(|it| it.0) {
        let index = wanted.len();
        wanted.entry(essence).or_insert(index);
    }
    if wanted.len() < 2 {
        return Vec::new();
    }

    let others = input.functions.par_ids().filter(|&id| id != function);
    let scans = others.map(|id| {
        let code = essences(id);
        let (mut counts, mut last) = (vec![0u32; wanted.len()], vec![None; wanted.len()]);
        let mut is_host = false;
        for (position, (essence, ..)) in code.iter().enumerate() {
            if let Some(&index) = essence.as_ref().and_then(|it| wanted.get(it)) {
                (counts[index], last[index]) = (counts[index] + 1, Some(position));
                is_host |= last
                    .iter()
                    .all(|it| it.is_some_and(|it| position - it < window));
            }
        }
        // A function that is the same from end to end was more likely written twice.
        let hosts = Vec::from_iter((is_host && code != own).then_some((id, code.len())));
        if !hosts.is_empty() {
            counts.fill(0);
        }
        (code.len(), counts, hosts)
    });
    let nothing = || (0, vec![0; wanted.len()], Vec::new());
    let (instructions, counts, hosts) = scans.reduce(nothing, |mut all, more| {
        all.1
            .iter_mut()
            .zip(more.1)
            .for_each(|(sum, count)| *sum += count);
        (all.0 + more.0, all.1, [all.2, more.2].concat())
    });
    let instructions = (instructions as f64).max(FEWEST_INSTRUCTIONS);
    let in_window =
        |&count: &u32| ((f64::from(count) + 0.5) * window as f64 / instructions).min(1.0);
    let chance: f64 = counts.iter().map(in_window).product();
    let is_telling = |&(host, length): &(FunctionId, usize)| {
        let is_near =
            host.index().abs_diff(function.index()) <= NEIGHBOURS || *input.name(host) == *b"main";
        chance * instructions <= TOLERATED_CHANCE
            || is_near && chance * length as f64 <= TOLERATED_CHANCE_NEARBY
    };
    hosts
        .into_iter()
        .filter(is_telling)
        .map(|it| it.0)
        .collect()
}
