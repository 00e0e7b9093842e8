//! Branch and call counts from plain samples, for the whole binary.
//!
//! Most functions that ran have no sample. Left behind, each would keep a page of old code in use,
//! so the functions that the sampled ones probably call get counts as well.

mod odds;
mod unit;

use std::collections::BTreeMap;

use bumpalo::Bump;
use rayon::prelude::*;

use self::unit::Flow;
use crate::analysis::Survey;
use crate::ir::FunctionId;
use crate::profile::{BoundBranch, Sample};

/// How many calls away from sampled code a unit may be.
const DEPTH: u32 = 3;
/// A unit with a lower suggested count stays where it is.
const LEAST_COUNT: u64 = 8;
/// The most samples that a unit with none can be expected to have.
const UNSEEN_SAMPLES: f64 = 0.3;

/// By the leader of each unit.
type Flows = BTreeMap<FunctionId, Flow>;

/// `samples` are sorted, and lie in functions.
pub(crate) fn infer_branches(samples: &[Sample], survey: &Survey) -> Vec<BoundBranch> {
    let sampled = samples
        .iter()
        .filter_map(|sample| unit_at(survey, sample.address));
    let mut flows = Flows::new();
    let mut newest = infer_all(survey, samples, sampled.map(|id| (id, None)).collect());
    for _ in 0..DEPTH {
        let mut wanted = calls_by_unit(survey, &newest);
        flows.append(&mut newest);
        wanted.retain(|id, &mut count| count >= LEAST_COUNT && !flows.contains_key(id));
        newest = infer_all(
            survey,
            samples,
            wanted.into_iter().map(|(id, it)| (id, Some(it))).collect(),
        );
    }
    flows.append(&mut newest);
    join(survey, flows)
}

fn unit_at(survey: &Survey, address: u64) -> Option<FunctionId> {
    let holder = survey.input.functions.containing(address);
    holder.map(|id| survey.units.leader(id))
}

/// A unit with no samples comes with the count that its callers suggest.
fn infer_all(
    survey: &Survey,
    samples: &[Sample],
    units: BTreeMap<FunctionId, Option<u64>>,
) -> Flows {
    units
        .into_par_iter()
        .map_init(Bump::new, |arena, (leader, suggested)| {
            arena.reset();
            let mut flow = Flow::infer(survey, arena, leader, samples);
            if let Some(count) = suggested {
                // In samples. Having had none, the unit cannot be expected to have many.
                let expected = count as f64 / flow.entry.count as f64;
                flow.scale(expected / (1.0 + expected / UNSEEN_SAMPLES));
            }
            (leader, flow)
        })
        .collect()
}

/// How often `flows` call each unit.
fn calls_by_unit(survey: &Survey, flows: &Flows) -> BTreeMap<FunctionId, u64> {
    let mut sums = BTreeMap::<_, u64>::new();
    for call in flows.values().flat_map(|flow| &flow.calls) {
        if let Some(callee) = unit_at(survey, call.to) {
            let sum = sums.entry(callee).or_default();
            *sum = sum.saturating_add(call.count);
        }
    }
    sums
}

/// Makes the calls of each unit add up to its entries, which its own samples show best.
fn join(survey: &Survey, flows: Flows) -> Vec<BoundBranch> {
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
