//! Checks a profile against the code, and spreads its counts over the blocks of a body.

use anyhow::{Result, ensure};
use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;
use rayon::prelude::*;

use super::{BoundProfile, Branch, OUTSIDE};
use crate::ProfileUse;
use crate::analysis::Survey;
use crate::input::{FunctionId, Functions};
use crate::ir::{Body, Decoded, Exit, SiteKind};
use crate::layout::Call;
use crate::x86;

/// A profile of which less than this fits is taken to be of another build.
const LEAST_USABLE_SHARE: f64 = 0.2;

/// The part of a profile that fits the input.
pub(crate) struct Heat {
    /// By source. Both ends are instructions of functions, or outside.
    branches: Vec<Branch>,
    /// How often each function was entered.
    entries: Vec<u64>,
    /// Whether each function ran at all.
    ran: Vec<bool>,
    pub(crate) usage: ProfileUse,
}

/// The counts of one body. A part of which the profile says nothing has zeros throughout.
pub(crate) struct Counts<'a> {
    pub(crate) blocks: &'a mut [u64],
    /// How often each block left by its `taken` and by its `next` destination.
    pub(crate) exits: &'a mut [[u64; 2]],
    /// Indirect jumps within the unit, as (from, to, count).
    pub(crate) indirect: ArenaVec<'a, (u32, u32, u64)>,
    has_records: bool,
}

impl Heat {
    pub(crate) fn attach(profile: BoundProfile, survey: &Survey) -> Result<Self> {
        let functions = &survey.input.functions;
        let mut branches = profile.branches;
        let mut is_stale = vec![false; functions.len()];
        let misfits: Vec<FunctionId> = branches
            .par_iter()
            .filter_map(|branch| misfit(survey, branch))
            .collect();
        misfits
            .into_iter()
            .for_each(|id| is_stale[id.index()] = true);
        let mut heat = Self {
            branches: Vec::new(),
            entries: vec![0; functions.len()],
            ran: vec![false; functions.len()],
            usage: ProfileUse {
                total_count: profile.total_count,
                ..ProfileUse::default()
            },
        };
        branches.retain(|branch| {
            let ends = [branch.from, branch.to].map(|address| functions.containing(address));
            let fits = ends != [None; 2] && ends.iter().flatten().all(|id| !is_stale[id.index()]);
            if fits && branch.count > 0 {
                heat.add(survey, branch, ends);
            }
            fits && branch.count > 0
        });
        heat.branches = branches;
        heat.usage.functions = heat.ran.iter().filter(|&&ran| ran).count() as u64;
        heat.usage.stale_functions = is_stale.iter().filter(|&&stale| stale).count() as u64;
        ensure!(heat.usage.total_count > 0, "it holds no counts");
        ensure!(
            heat.usage.share() >= LEAST_USABLE_SHARE,
            "only {:.1}% of its counts fit the input; it is probably a profile of another build",
            100.0 * heat.usage.share()
        );
        Ok(heat)
    }

    fn add(&mut self, survey: &Survey, branch: &Branch, [from, to]: [Option<FunctionId>; 2]) {
        self.usage.used_count = self.usage.used_count.saturating_add(branch.count);
        [from, to]
            .iter()
            .flatten()
            .for_each(|id| self.ran[id.index()] = true);
        if let Some(to) = to.filter(|&id| survey.input.functions[id].address == branch.to)
            && (from != Some(to) || is_call(&survey.summaries.decoded(to), branch.from))
        {
            self.entries[to.index()] = self.entries[to.index()].saturating_add(branch.count);
        }
    }

    pub(crate) fn ran(&self, id: FunctionId) -> bool {
        self.ran[id.index()]
    }

    pub(crate) fn entry_count(&self, id: FunctionId) -> u64 {
        self.entries[id.index()]
    }

    /// Transfers from one function to another. Nodes are function ids.
    pub(crate) fn calls(&self, functions: &Functions) -> Vec<Call> {
        let call = |branch: &Branch| {
            let (from, to) = (
                functions.containing(branch.from)?,
                functions.containing(branch.to)?,
            );
            let offset = (branch.from - functions[from].address) as u32;
            (from != to).then_some(Call {
                from: from.0,
                to: to.0,
                offset,
                count: branch.count,
            })
        };
        self.branches.par_iter().filter_map(call).collect()
    }

    pub(crate) fn counts<'a>(&self, arena: &'a Bump, body: &Body) -> Counts<'a> {
        let mut counts = Counts {
            blocks: arena.alloc_slice_fill_copy(body.blocks.len(), 0),
            exits: arena.alloc_slice_fill_copy(body.blocks.len(), [0; 2]),
            indirect: ArenaVec::new_in(arena),
            has_records: false,
        };
        let inflow = arena.alloc_slice_fill_copy(body.blocks.len(), 0u64);
        for part in body.parts.iter().filter(|part| self.ran(part.id)) {
            let first = self
                .branches
                .partition_point(|branch| branch.from < part.code.address);
            let own = self.branches[first..]
                .iter()
                .take_while(|branch| branch.from < part.code.end());
            own.for_each(|branch| counts.add(body, branch, inflow));
            let start = &mut counts.blocks[part.blocks.start as usize];
            *start = (*start).max(self.entry_count(part.id));
        }
        counts.settle(body, inflow);
        counts
    }
}

impl Counts<'_> {
    /// Whether the profile saw inside the function that `blocks` make up, and not only its entry.
    pub(crate) fn shows_flow(&self, blocks: &[u32]) -> bool {
        self.has_records && blocks.iter().any(|&block| self.blocks[block as usize] > 0)
    }

    fn add(&mut self, body: &Body, branch: &Branch, inflow: &mut [u64]) {
        let Some(from) = body
            .block_at(branch.from)
            .filter(|&it| body.blocks[it as usize].is_live())
        else {
            return;
        };
        let block = &body.blocks[from as usize];
        self.has_records = true;
        // A record may lead into the padding that closes a block.
        let to = body.block_at(branch.to).and_then(|to| {
            let target = &body.blocks[to as usize];
            let is_padding = target.exit == Exit::Fall && branch.to >= target.end();
            if branch.to == target.address {
                Some(to)
            } else {
                target.next.block().filter(|_| is_padding)
            }
        });
        let to = to.map(|to| body.past_padding(to));
        let is_transfer = !is_call(&body.part_of(block).code, branch.from)
            || to != Some(body.part_of(block).blocks.start);
        let leads = |destination: crate::ir::Destination| match destination.block() {
            Some(inside) => Some(inside) == to && is_transfer,
            None => body.address_of(destination) == Some(branch.to),
        };
        let closes = branch.from >= block.end();
        let exit = if leads(block.taken)
            || (closes && branch.to == OUTSIDE && block.taken.block().is_none())
        {
            Some(0)
        } else {
            leads(block.next).then_some(1)
        };
        match (exit, to) {
            (Some(exit), _) => saturate(&mut self.exits[from as usize][exit], branch.count),
            (None, Some(to)) if block.exit == Exit::Indirect && is_transfer => {
                self.indirect.push((from, to, branch.count));
                saturate(&mut inflow[to as usize], branch.count);
            }
            (None, Some(to)) => {
                self.blocks[to as usize] = self.blocks[to as usize].max(branch.count)
            }
            (None, None) => {}
        }
        self.blocks[from as usize] = self.blocks[from as usize].max(branch.count);
    }

    /// Gives each block the larger of what enters and what leaves it. The profiler may have cut
    /// blocks elsewhere than we do, so an only exit without a record takes the block's count.
    fn settle(&mut self, body: &Body, inflow: &mut [u64]) {
        let outflow = |exits: [u64; 2]| exits[0].saturating_add(exits[1]);
        for (index, block) in body.live_blocks() {
            for (destination, count) in [block.taken, block.next]
                .into_iter()
                .zip(self.exits[index as usize])
            {
                destination
                    .block()
                    .into_iter()
                    .for_each(|to| saturate(&mut inflow[to as usize], count));
            }
        }
        for run in self.indirect.chunk_by(|a, b| a.0 == b.0) {
            let total = run
                .iter()
                .fold(0u64, |sum, edge| sum.saturating_add(edge.2));
            self.blocks[run[0].0 as usize] = self.blocks[run[0].0 as usize].max(total);
        }
        for (index, block) in body.live_blocks() {
            let index = index as usize;
            let count = self.blocks[index]
                .max(inflow[index])
                .max(outflow(self.exits[index]));
            self.blocks[index] = count;
            let may_stop = body.sites(block).last().is_some_and(|site| {
                matches!(
                    site.kind,
                    SiteKind::Call | SiteKind::IndirectCall | SiteKind::Trap
                )
            });
            let (exit, destination) = match block.exit {
                Exit::Jump => (0, block.taken),
                Exit::Fall if !may_stop => (1, block.next),
                _ => continue,
            };
            if self.exits[index] == [0; 2] {
                self.exits[index][exit] = count;
                destination
                    .block()
                    .into_iter()
                    .for_each(|to| saturate(&mut inflow[to as usize], count));
            }
        }
    }
}

fn saturate(sum: &mut u64, count: u64) {
    *sum = sum.saturating_add(count);
}

fn is_call(code: &Decoded, address: u64) -> bool {
    code.sites_at(address)
        .any(|site| matches!(site.kind, SiteKind::Call | SiteKind::IndirectCall))
}

/// The function whose code contradicts a record, if one does.
fn misfit(survey: &Survey, branch: &Branch) -> Option<FunctionId> {
    let functions = &survey.input.functions;
    let decoded = |address| {
        functions
            .containing(address)
            .map(|id| (id, survey.summaries.decoded(id)))
    };
    if let Some((id, code)) = decoded(branch.from) {
        let agrees = |site: &crate::ir::Site| {
            let (target, next) = (site.target(code.address), site.end() as usize);
            let falls_to = || {
                let padding = x86::skip_no_operations(&code.bytes[next..]);
                (next..=next + padding).contains(&(branch.to.wrapping_sub(code.address) as usize))
            };
            match site.kind {
                _ if target == branch.to || !functions.is_code(target) => true,
                SiteKind::Jump => false,
                SiteKind::Branch(_) => falls_to(),
                _ => true,
            }
        };
        if !code.starts_instruction(branch.from) || !code.sites_at(branch.from).all(agrees) {
            return Some(id);
        }
    }
    decoded(branch.to)
        .filter(|(_, code)| !code.starts_instruction(branch.to))
        .map(|(id, _)| id)
}
