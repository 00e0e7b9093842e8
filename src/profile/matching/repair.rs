//! Fits a translated profile, which was recorded in a rewritten file, to the code of the original.
//!
//! Address translation restores where a branch started and ended, but not the jumps that the
//! rewrite removed in between:
//!
//! ```text
//! original          rewritten       translated record    repaired records
//! A:  je  B         A:  je  C       A -> C               A -> B
//! B:  jmp C                                              B -> C
//! ```
//!
//! Left as it is, `A -> C` would contradict the original code, and the function would lose all its
//! counts as stale.

use rayon::prelude::*;

use crate::analysis::Survey;
use crate::ir::{Site, SiteKind};
use crate::profile::{BoundBranch, BoundProfile, BoundSample};

/// The longest chain of branches that one record is expanded into. It also ends cycles of jumps.
const LONGEST_JUMP_CHAIN: usize = 8;

/// Moves samples to the starts of their instructions, and puts back the skipped jumps.
pub(crate) fn repair(profile: &mut BoundProfile, survey: &Survey) {
    // llvm-bolt's address translation (BAT) is exact only to the block, so a sample may have landed
    // inside an instruction.
    for sample in &mut profile.samples {
        if let Some(id) = survey.input.functions.containing(sample.address) {
            let code = survey.summaries.decoded(id);
            let start = (code.address..=sample.address).rfind(|&it| code.starts_instruction(it));
            sample.address = start.unwrap_or(sample.address);
        }
    }
    BoundSample::sum(&mut profile.samples);
    profile.branches = (profile.branches.par_iter())
        .flat_map_iter(|&branch| restore_jumps(survey, branch).unwrap_or_else(|| vec![branch]))
        .collect();
    BoundBranch::sum(&mut profile.branches);
}

/// Returns the direct jump or conditional branch at `address`, and the address of its function.
fn branch_at<'a>(survey: &'a Survey, address: u64) -> Option<(&'a Site, u64)> {
    let code = (survey.summaries).decoded(survey.input.functions.containing(address)?);
    let is_branch = |site: &&Site| matches!(site.kind, SiteKind::Jump | SiteKind::Branch(_));
    Some((code.sites_at(address).find(is_branch)?, code.address))
}

/// Returns the edges of the original code that `branch` stands for. There are several if the
/// rewrite led it past blocks that are only a jump, and none if the rewrite added it. `None` means
/// that the record should stay as it is.
fn restore_jumps(survey: &Survey, branch: BoundBranch) -> Option<Vec<BoundBranch>> {
    let (site, function) = branch_at(survey, branch.from)?;
    let falls_to = (site.kind != SiteKind::Jump).then_some(function + u64::from(site.end()));
    // Follows padding and unconditional jumps from a successor of the site to the recorded target.
    let path_from = |mut to: u64| {
        let (mut edges, mut from) = (Vec::new(), branch.from);
        for _ in 0..LONGEST_JUMP_CHAIN {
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
    let successors = falls_to.into_iter().chain([site.target(function)]);
    let functions = &survey.input.functions;
    let to = site.target(function);
    let without_path = || match functions.containing(branch.to) {
        _ if !functions.is_code(to) => None,
        // The target of this tail call was folded into an identical function, which the record
        // names instead.
        Some(id) if functions[id].address == branch.to && functions.starting_at(to).is_some() => {
            Some(vec![BoundBranch { to, ..branch }])
        }
        // The record is of a branch that the rewrite added just after this one, and that was
        // translated to the same address.
        Some(id) if functions[id].address == function => {
            let code = survey.summaries.decoded(id);
            code.starts_instruction(branch.to).then(Vec::new)
        }
        _ => None,
    };
    let shortest = successors.filter_map(path_from).min_by_key(Vec::len);
    shortest.or_else(without_path)
}
