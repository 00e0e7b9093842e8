//! Infers the branch and call counts of a whole binary from its plain samples.
//!
//! Inference works on one *unit* at a time, which is a function with its `.cold` parts. It starts
//! with the units that have samples. But most functions that ran have none, and each of them that
//! is left behind keeps a page of old code in use. So the units that the sampled ones probably call
//! get counts too, from the prior alone, and so do their callees in turn.
//!
//! `unit.rs` builds the graph of one unit and turns the result into branch records. `odds.rs`
//! guesses the prior odds of each conditional branch.

mod odds;
mod unit;

use std::collections::BTreeMap;

use bumpalo::Bump;
use rayon::prelude::*;

use self::unit::InferredUnit;
use crate::analysis::Survey;
use crate::ir::FunctionId;
use crate::profile::{BoundBranch, BoundSample, add_count};

/// A unit without samples gets counts only if it is at most this many calls away from a sampled
/// one.
const CALL_DEPTH: u32 = 3;
/// A unit without samples gets counts only if the inferred calls to it add up to this much.
const LEAST_COUNT: u64 = 8;
/// The counts of a unit without samples are kept so low that they predict fewer samples than this.
const UNSEEN_SAMPLES: f64 = 0.3;

/// The key is the unit's leader, which is the function that stands for it.
type InferredUnits = BTreeMap<FunctionId, InferredUnit>;

/// Returns the branches that an exact profile might have held, sorted and summed. `samples` must be
/// sorted, and must all lie in functions.
pub(crate) fn infer_branches(samples: &[BoundSample], survey: &Survey) -> Vec<BoundBranch> {
    let sampled = samples
        .iter()
        .filter_map(|sample| unit_at(survey, sample.address));
    let mut flows = InferredUnits::new();
    let mut newest = infer_all(survey, samples, sampled.map(|id| (id, None)).collect());
    for _ in 0..CALL_DEPTH {
        let mut callees = calls_by_unit(survey, &newest);
        flows.append(&mut newest);
        callees.retain(|id, &mut count| count >= LEAST_COUNT && !flows.contains_key(id));
        newest = infer_all(
            survey,
            samples,
            callees.into_iter().map(|(id, it)| (id, Some(it))).collect(),
        );
    }
    flows.append(&mut newest);
    join_units(survey, flows)
}

fn unit_at(survey: &Survey, address: u64) -> Option<FunctionId> {
    let holder = survey.input.functions.containing(address);
    holder.map(|id| survey.units.leader(id))
}

/// Infers the counts of `units` in parallel. A sampled unit maps to `None`, and any other to the
/// entry count that its callers suggest.
fn infer_all(
    survey: &Survey,
    samples: &[BoundSample],
    units: BTreeMap<FunctionId, Option<u64>>,
) -> InferredUnits {
    units
        .into_par_iter()
        .map_init(Bump::new, |arena, (leader, suggested)| {
            arena.reset();
            let mut flow = InferredUnit::infer(survey, arena, leader, samples);
            if let Some(count) = suggested {
                // The unit was inferred as if it had one sample, so this is the number of samples
                // that the suggested count predicts. It had none, so the number is damped.
                let expected = count as f64 / flow.entry.count as f64;
                flow.scale(expected / (1.0 + expected / UNSEEN_SAMPLES));
            }
            (leader, flow)
        })
        .collect()
}

/// Returns how often the units in `flows` call each unit.
fn calls_by_unit(survey: &Survey, flows: &InferredUnits) -> BTreeMap<FunctionId, u64> {
    let mut sums = BTreeMap::<_, u64>::new();
    for call in flows.values().flat_map(|flow| &flow.calls) {
        if let Some(callee) = unit_at(survey, call.to) {
            add_count(sums.entry(callee).or_default(), call.count);
        }
    }
    sums
}

/// Lists the branches of all units, and makes the calls to each unit agree with its entry count,
/// for which its own samples are the best evidence. Calls that exceed the entry count are scaled
/// down, and a shortfall is made up by a branch from outside the binary.
fn join_units(survey: &Survey, flows: InferredUnits) -> Vec<BoundBranch> {
    let called = calls_by_unit(survey, &flows);
    let mut branches = Vec::new();
    for (id, flow) in &flows {
        branches.extend(&flow.edges);
        branches.extend(flow.calls.iter().filter_map(|call| {
            let callee = unit_at(survey, call.to)?;
            let share = flows.get(&callee)?.entry.count as f64 / called[&callee] as f64;
            let count = (call.count as f64 * share.min(1.0)).ceil() as u64;
            Some(BoundBranch { count, ..*call })
        }));
        let count = flow
            .entry
            .count
            .saturating_sub(called.get(id).copied().unwrap_or(0));
        branches.extend((count > 0).then_some(BoundBranch {
            count,
            ..flow.entry
        }));
    }
    BoundBranch::sum(&mut branches);
    branches
}
