//! Looks for inlined copies of a small function in a binary that has no debug information for it.
//!
//! Inlining changes registers and control flow, but keeps operations, constants and addresses. The
//! *essence* of an instruction is a hash of just those. A short window of another function that has
//! every essence of this one is taken for a copy, unless they are all so common in this binary that
//! chance would explain the match.

use hashbrown::HashMap;
use rayon::prelude::*;

use crate::binary::Input;
use crate::ir::FunctionId;

/// A small program is a poor sample of what is common, so it counts as having at least this many
/// instructions.
const FEWEST_INSTRUCTIONS: f64 = 20_000.0;
/// A match counts if no more than this many are to be expected by chance in the whole binary.
const TOLERATED_CHANCE: f64 = 0.05;
/// Most copies lie in the function's own source file. That is taken to mean at most this many
/// functions away, or in `main`, which compilers place apart.
const NEIGHBOURS: usize = 4;
/// In such a nearby function, a match also counts if no more than this many are to be expected
/// there.
const TOLERATED_CHANCE_NEARBY: f64 = 0.02;
/// The window is twice as long as the function, plus this many instructions, as a copy is
/// interleaved with the code of its host.
const SLACK: usize = 8;

/// Returns the functions that seem to hold an inlined copy of `function`.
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

    // Each other function yields its number of instructions, how often it has each wanted essence,
    // and itself if it matches. Matches are left out of the counts, which are to show what is
    // common.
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
        // A function that is the same from end to end was more likely written twice than inlined.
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
    // The probability that a random window has every wanted essence, if they were independent.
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
