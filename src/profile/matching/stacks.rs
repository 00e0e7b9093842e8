//! Turns branch stacks into the edges that profiles hold: no returns, but fall-throughs.

use bumpalo::Bump;
use rayon::prelude::*;

use crate::analysis::Survey;
use crate::ir::{Body, Exit, SiteKind};
use crate::profile::model::sum_duplicates;
use crate::profile::outline::{Outline, edge_source};
use crate::profile::{BoundBranch, FallThrough, Recording};

/// Blocks also start at the addresses in `cuts`, which are sorted.
pub(crate) fn edges(recording: &Recording, survey: &Survey, cuts: &[u64]) -> Vec<BoundBranch> {
    let (returns, mut edges): (Vec<BoundBranch>, Vec<BoundBranch>) =
        (recording.branches.par_iter()).partition(|branch| is_return(survey, branch));
    // A return shows that the call before its target fell through. So may a run that starts early.
    let over_call = |branch: &BoundBranch| FallThrough {
        start: branch.to.saturating_sub(1),
        end: branch.to,
        count: branch.count,
    };
    let mut over_calls: Vec<FallThrough> = returns.iter().map(over_call).collect();
    over_calls.par_sort_unstable_by_key(|run| run.start);
    let mut falls = fall_throughs(&recording.runs, survey, cuts);
    falls.extend(fall_throughs(&over_calls, survey, cuts));
    sum_duplicates(
        &mut falls,
        |fall| (fall.from, fall.to),
        |kept, fall| kept.count = kept.count.max(fall.count),
    );
    edges.extend(falls);
    BoundBranch::sum(&mut edges);
    edges
}

fn is_return(survey: &Survey, branch: &BoundBranch) -> bool {
    let decoded = |address| {
        let holder = survey.input.functions.containing(address);
        holder.map(|id| survey.summaries.decoded(id))
    };
    if let Some(code) = decoded(branch.from) {
        return code
            .sites_at(branch.from)
            .any(|site| site.kind == SiteKind::Return);
    }
    // From outside, only the target tells.
    decoded(branch.to).is_some_and(|code| code.call_before(branch.to).is_some())
}

/// The summed edges that `runs`, which are sorted by their start, pass over.
fn fall_throughs(runs: &[FallThrough], survey: &Survey, cuts: &[u64]) -> Vec<BoundBranch> {
    let holder = |run: &FallThrough| survey.input.functions.containing(run.start);
    let mut edges: Vec<BoundBranch> = runs
        .par_chunk_by(|a, b| holder(a) == holder(b))
        .map_init(Bump::new, |arena, runs| {
            arena.reset();
            let leader = survey.units.leader(holder(&runs[0])?);
            Some(passed_edges(
                &Outline::with_cuts(survey, arena, leader, cuts).body,
                runs,
            ))
        })
        .flatten()
        .flatten_iter()
        .collect();
    BoundBranch::sum(&mut edges);
    edges
}

/// Drops the runs that the code cannot have made, such as those that an interrupt cut in two.
fn passed_edges(body: &Body, runs: &[FallThrough]) -> Vec<BoundBranch> {
    // For each block, the last one that it can run into.
    let mut furthest: Vec<usize> = (0..body.blocks.len()).collect();
    for (index, pair) in body.blocks.windows(2).enumerate().rev() {
        if matches!(pair[0].exit, Exit::Fall | Exit::Branch(_)) && pair[0].part == pair[1].part {
            furthest[index] = furthest[index + 1];
        }
    }
    let mut changes = vec![0i128; body.blocks.len()];
    for run in runs {
        if let (Some(first), Some(last)) = (body.block_at(run.start), body.block_at(run.end))
            && last as usize <= furthest[first as usize]
        {
            changes[first as usize] += i128::from(run.count);
            changes[last as usize] -= i128::from(run.count);
        }
    }
    let mut passing = 0;
    let edges = body.blocks.windows(2).zip(changes);
    let edges = edges.filter_map(|(pair, change)| {
        passing += change;
        (passing > 0).then(|| {
            BoundBranch::new(
                edge_source(body, &pair[0]),
                pair[1].address,
                u64::try_from(passing).unwrap_or(u64::MAX),
            )
        })
    });
    edges.collect()
}
