//! Fits a profile that was translated from a rewritten file to the code of the input.

use rayon::prelude::*;

use crate::analysis::Survey;
use crate::ir::{Site, SiteKind};
use crate::profile::{BoundBranch, BoundProfile, Sample};

/// The most jumps in a row that a rewrite is taken to have skipped.
const LONGEST_DETOUR: usize = 8;

pub(crate) fn mend(profile: &mut BoundProfile, survey: &Survey) {
    // llvm-bolt's notes place a sample only within its block.
    for sample in &mut profile.samples {
        if let Some(id) = survey.input.functions.containing(sample.address) {
            let code = survey.summaries.decoded(id);
            let start = (code.address..=sample.address).rfind(|&it| code.starts_instruction(it));
            sample.address = start.unwrap_or(sample.address);
        }
    }
    Sample::sum(&mut profile.samples);
    profile.branches = (profile.branches.par_iter())
        .flat_map_iter(|&branch| restore_jumps(survey, branch).unwrap_or_else(|| vec![branch]))
        .collect();
    BoundBranch::sum(&mut profile.branches);
}

/// The direct jump or branch at `address`, with the address of its function.
fn branch_at<'a>(survey: &'a Survey, address: u64) -> Option<(&'a Site, u64)> {
    let code = (survey.summaries).decoded(survey.input.functions.containing(address)?);
    let is_branch = |site: &&Site| matches!(site.kind, SiteKind::Jump | SiteKind::Branch(_));
    Some((code.sites_at(address).find(is_branch)?, code.address))
}

/// The edges that `branch` stands for: several if it was steered past blocks that are only a jump.
/// `None` leaves it as it is.
fn restore_jumps(survey: &Survey, branch: BoundBranch) -> Option<Vec<BoundBranch>> {
    let (site, function) = branch_at(survey, branch.from)?;
    let falls_to = (site.kind != SiteKind::Jump).then_some(function + u64::from(site.end()));
    let detour = |mut to: u64| {
        let (mut edges, mut from) = (Vec::new(), branch.from);
        for _ in 0..LONGEST_DETOUR {
            let padding = survey
                .input
                .isa
                .decoder
                .nop_length(survey.input.file.bytes_from(to)) as u64;
            if (to..=to + padding).contains(&branch.to) {
                edges.push(BoundBranch { from, ..branch });
                return Some(edges);
            }
            edges.push(BoundBranch { from, to, ..branch });
            from = to + padding;
            let (jump, function) =
                branch_at(survey, from).filter(|it| it.0.kind == SiteKind::Jump)?;
            to = jump.target(function);
        }
        None
    };
    let detours = falls_to.into_iter().chain([site.target(function)]);
    let functions = &survey.input.functions;
    let to = site.target(function);
    let otherwise = || match functions.containing(branch.to) {
        _ if !functions.is_code(to) => None,
        // A tail call of a function that was folded arrives at its twin.
        Some(id) if functions[id].address == branch.to && functions.starting_at(to).is_some() => {
            Some(vec![BoundBranch { to, ..branch }])
        }
        // A branch that the rewrite added was taken for this one, which lay just before it.
        Some(id) if functions[id].address == function => {
            let code = survey.summaries.decoded(id);
            code.starts_instruction(branch.to).then(Vec::new)
        }
        _ => None,
    };
    let shortest = detours.filter_map(detour).min_by_key(Vec::len);
    shortest.or_else(otherwise)
}
