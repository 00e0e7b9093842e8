//! Checks a profile against the code, and keeps the part that fits.

use std::ops::Range;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::mend::mend;
use crate::analysis::Survey;
use crate::binary::Functions;
use crate::ir::{FunctionId, Site, SiteKind};
use crate::profile::inference::sampled;
use crate::profile::{BoundBranch, BoundProfile, OUTSIDE, ProfileUse, Sample};
use crate::rewrite::transform::ordering::CallArc;

/// A profile of which less than this fits is taken to be of another build.
const LEAST_USABLE_SHARE: f64 = 0.2;

/// The part of a profile that fits the input.
pub(crate) struct Heat {
    /// By source. Both ends are instructions of functions, or outside.
    branches: Vec<BoundBranch>,
    /// How often each function was entered.
    entries: Vec<u64>,
    /// Whether each function ran at all.
    ran: Vec<bool>,
    pub(crate) usage: ProfileUse,
    /// Whether the counts were inferred from plain samples.
    pub(crate) is_inferred: bool,
}

impl Heat {
    pub(crate) fn attach(mut profile: BoundProfile, survey: &Survey) -> Result<Self> {
        if profile.translated {
            mend(&mut profile, survey);
        }
        let functions = &survey.input.functions;
        let BoundProfile {
            mut branches,
            mut samples,
            ..
        } = profile;
        branches
            .par_iter_mut()
            .for_each(|branch| aim_at_inner_target(survey, branch));
        let is_inferred = !samples.is_empty();
        let mut is_stale = vec![false; functions.len()];
        let misfits: Vec<FunctionId> = branches
            .par_iter()
            .filter_map(|branch| misfit(survey, branch))
            .chain(
                samples
                    .par_iter()
                    .filter_map(|sample| stray(survey, sample.address)),
            )
            .collect();
        misfits
            .into_iter()
            .for_each(|id| is_stale[id.index()] = true);
        // Code that has a name but is no function, as assembly may be, neither fits nor contradicts.
        let mut total_count = profile.total_count;
        let mut concerns_function = |addresses: &[u64], count| {
            let concerns = addresses
                .iter()
                .any(|&it| functions.containing(it).is_some());
            total_count = total_count.saturating_sub(if concerns { 0 } else { count });
            concerns
        };
        branches.retain(|branch| {
            let ends = [branch.from, branch.to];
            let is_sound = |&address: &u64| {
                functions
                    .containing(address)
                    .is_none_or(|id| !is_stale[id.index()])
            };
            concerns_function(&ends, branch.count) && ends.iter().all(is_sound) && branch.count > 0
        });
        samples.retain(|sample| {
            concerns_function(&[sample.address], sample.count)
                && functions
                    .containing(sample.address)
                    .is_some_and(|id| !is_stale[id.index()])
        });
        let mut heat = Self {
            branches: Vec::new(),
            entries: vec![0; functions.len()],
            ran: vec![false; functions.len()],
            is_inferred,
            usage: ProfileUse {
                total_count,
                ..ProfileUse::default()
            },
        };
        let counts = branches.iter().map(|branch| branch.count);
        let counts = counts.chain(samples.iter().map(|sample: &Sample| sample.count));
        heat.usage.used_count = counts.fold(0, u64::saturating_add);
        if !samples.is_empty() {
            branches = sampled::infer_branches(&samples, survey);
        }
        branches.iter().for_each(|branch| heat.add(survey, branch));
        heat.branches = branches;
        heat.usage.functions = heat.ran.iter().filter(|&&ran| ran).count() as u64;
        heat.usage.stale_functions = is_stale.iter().filter(|&&stale| stale).count() as u64;
        ensure!(
            heat.usage.total_count == 0 || heat.usage.share() >= LEAST_USABLE_SHARE,
            "only {:.1}% of its counts fit the input; it is probably a profile of another build",
            100.0 * heat.usage.share()
        );
        Ok(heat)
    }

    fn add(&mut self, survey: &Survey, branch: &BoundBranch) {
        let functions = &survey.input.functions;
        let [from, to] = [branch.from, branch.to].map(|address| functions.containing(address));
        [from, to]
            .iter()
            .flatten()
            .for_each(|id| self.ran[id.index()] = true);
        if let Some(to) = to.filter(|&id| survey.input.functions[id].address == branch.to)
            && (from != Some(to) || survey.summaries.decoded(to).calls_at(branch.from))
        {
            self.entries[to.index()] = self.entries[to.index()].saturating_add(branch.count);
        }
    }

    pub(crate) fn ran(&self, id: FunctionId) -> bool {
        self.ran[id.index()]
    }

    /// Their leaders, sorted.
    pub(crate) fn units_that_ran(&self, survey: &Survey) -> Vec<FunctionId> {
        let ran = survey.input.functions.ids().filter(|&id| self.ran(id));
        let mut leaders: Vec<_> = ran.map(|id| survey.units.leader(id)).collect();
        leaders.sort_unstable();
        leaders.dedup();
        leaders
    }

    pub(crate) fn entry_count(&self, id: FunctionId) -> u64 {
        self.entries[id.index()]
    }

    /// The records whose source lies in `range`.
    pub(crate) fn leaving(&self, range: Range<u64>) -> &[BoundBranch] {
        let [start, end] = [range.start, range.end]
            .map(|bound| self.branches.partition_point(|branch| branch.from < bound));
        &self.branches[start..end]
    }

    /// Transfers from one function to another. Nodes are function ids.
    pub(crate) fn calls(&self, functions: &Functions) -> Vec<CallArc> {
        let call = |branch: &BoundBranch| {
            let (from, to) = (
                functions.containing(branch.from)?,
                functions.containing(branch.to)?,
            );
            let offset = (branch.from - functions[from].address) as u32;
            (from != to).then_some(CallArc {
                from: from.0,
                to: to.0,
                offset,
                count: branch.count,
            })
        };
        self.branches.par_iter().filter_map(call).collect()
    }
}

/// The function whose code contradicts a record, if one does.
fn misfit(survey: &Survey, branch: &BoundBranch) -> Option<FunctionId> {
    let functions = &survey.input.functions;
    let decoded = |address| {
        functions
            .containing(address)
            .map(|id| (id, survey.summaries.decoded(id)))
    };
    if let Some((id, code)) = decoded(branch.from) {
        let agrees = |site: &Site| {
            let (target, next) = (
                site.target(code.address),
                code.address + u64::from(site.end()),
            );
            // A record may name the block that follows padding.
            let leads_from = |start: u64| {
                let padding = survey
                    .input
                    .isa
                    .decoder
                    .nop_length(survey.input.file.bytes_from(start));
                (start..=start + padding as u64).contains(&branch.to)
                    // Our counters do not say where code that is no function was entered.
                    || (branch.to == OUTSIDE && functions.containing(start).is_none())
            };
            match site.kind {
                _ if target == branch.to || !functions.is_code(target) => true,
                SiteKind::Jump => leads_from(target),
                SiteKind::Branch(_) => leads_from(next) || leads_from(target),
                _ => true,
            }
        };
        if !code.starts_instruction(branch.from) || !code.sites_at(branch.from).all(agrees) {
            return Some(id);
        }
    }
    stray(survey, branch.to)
}

/// llvm-bolt records a jump into another function, such as a cold part, as one to its start.
fn aim_at_inner_target(survey: &Survey, branch: &mut BoundBranch) {
    let functions = &survey.input.functions;
    let ends = functions
        .containing(branch.from)
        .zip(functions.starting_at(branch.to));
    if let Some((from, to)) = ends.filter(|(from, to)| from != to) {
        let code = survey.summaries.decoded(from);
        let mut targets = code
            .sites_at(branch.from)
            .filter(|site| site.is_direct())
            .map(|site| site.target(code.address));
        branch.to = targets
            .find(|target| functions[to].range().contains(target))
            .unwrap_or(branch.to);
    }
}

/// The function that holds `address`, if no instruction of it starts there.
fn stray(survey: &Survey, address: u64) -> Option<FunctionId> {
    let holder = survey.input.functions.containing(address);
    holder.filter(|&id| !survey.summaries.decoded(id).starts_instruction(address))
}
