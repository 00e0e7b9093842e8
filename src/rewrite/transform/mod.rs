//! The optimisations, and the order in which they run on a unit.

mod changes;
mod draft;
mod experiment;
pub(crate) mod instrument;
pub(crate) mod ordering;
pub(crate) mod passes;
mod statistics;

use std::ops::Range;

use bumpalo::collections::Vec as ArenaVec;

pub(crate) use self::changes::PassChanges;
pub(crate) use self::draft::{Draft, Purpose, StandIn};
pub(crate) use self::passes::align::{CACHE_LINE, alignment};
use self::passes::bypass_plt::{self, Detours};
use self::passes::inline::{Inliner, Visibility};
pub(crate) use self::passes::order_functions::order_functions;
use self::passes::thread_jumps::{Jumps, thread_jumps};
use self::passes::{
    align_loops, duplicate_tails, invert_loops, order_blocks, peepholes, promote_calls,
    promote_jumps, remove_nops, shorten, spare_branches, split,
};
pub use self::statistics::DynamicStatistics;
use crate::analysis::Survey;
use crate::profile::Heat;
use crate::rewrite::config::{Config, Pass};
use crate::rewrite::plan::Plan;

/// Blocks of one part that are emitted together, in order.
#[derive(Clone, Copy)]
pub(crate) struct FragmentLayout<'a> {
    pub(crate) part: u32,
    /// Its position among the pieces of its part. The first holds the entry.
    pub(crate) ordinal: u32,
    pub(crate) temperature: Temperature,
    pub(crate) blocks: &'a [u32],
    /// Positions in `blocks` that should touch as few cache lines as they can.
    pub(crate) loops: &'a [Range<usize>],
    /// Whether a block that needs a branch and a jump takes the jump more often.
    pub(crate) spares_branches: bool,
}

impl FragmentLayout<'_> {
    /// Whether the branch goes to `next` and the jump to `taken`, if a block with these counts needs both.
    pub(crate) fn branches_to_next(&self, [taken, next]: [u64; 2]) -> bool {
        if self.spares_branches {
            next < taken
        } else {
            next > taken
        }
    }
}

/// Which section a piece goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Temperature {
    Hot,
    Warm,
    Cold,
}

/// The passes of one rewrite, with what they know of the whole program.
pub(crate) struct Optimiser<'a> {
    survey: &'a Survey<'a>,
    plan: &'a Plan<'a>,
    heat: Option<&'a Heat>,
    config: &'a Config<'a>,
    detours: Option<Detours<'a>>,
    visibility: Visibility,
}

impl<'a> Optimiser<'a> {
    pub(crate) fn new(
        survey: &'a Survey<'a>,
        plan: &'a Plan<'a>,
        heat: Option<&'a Heat>,
        config: &'a Config<'a>,
    ) -> Self {
        Self {
            survey,
            plan,
            heat,
            config,
            visibility: match plan.passes.runs(Pass::Inline) {
                true => Visibility::of(survey.input, plan.passes.was_asked_for(Pass::Inline)),
                false => Visibility::default(),
            },
            detours: plan
                .passes
                .runs(Pass::BypassPlt)
                .then(|| Detours::find(survey.input)),
        }
    }

    /// Changes the control flow, lays out the blocks, and then changes single instructions.
    pub(crate) fn optimise<'unit>(
        &'unit self,
        draft: &mut Draft<'unit>,
        changes: &mut PassChanges,
    ) -> &'unit [FragmentLayout<'unit>] {
        let Self {
            survey,
            plan,
            heat,
            config,
            ..
        } = *self;
        let (detours, opt_in) = (self.detours.as_ref(), draft.isa.opt_in_passes);
        let mut run = |pass, apply: &mut dyn FnMut() -> u64| {
            if plan.passes.runs(pass) {
                changes.note(pass, apply());
            }
        };
        run(Pass::ThreadJumps, &mut || thread_jumps(draft, Jumps::Inner));
        run(Pass::ConditionalTailCalls, &mut || {
            thread_jumps(draft, Jumps::TailCalls)
        });
        run(Pass::RemoveUselessBranches, &mut || {
            peepholes::remove_useless_branches(draft)
        });
        run(Pass::Inline, &mut || {
            Inliner {
                survey,
                plan,
                heat,
                detours,
                visibility: &self.visibility,
            }
            .inline(draft)
        });
        run(Pass::PromoteCalls, &mut || {
            opt_in.zip(heat).map_or(0, |(code, heat)| {
                promote_calls::promote_calls(draft, code, survey, heat, detours)
            })
        });
        run(Pass::PromoteJumps, &mut || {
            opt_in.map_or(0, |code| promote_jumps::promote_jumps(draft, code, survey))
        });

        let mut pieces = ArenaVec::new_in(draft.arena);
        let sizes = draft.sizes();
        for order in order_blocks::order_blocks(draft, sizes, config.block_order) {
            let (input, counts) = (survey.input, draft.counts.as_ref());
            experiment::order_blocks(input, &draft.body, counts, config, order);
            split::split(draft, sizes, order, config, &mut pieces);
        }
        run(Pass::InvertLoops, &mut || {
            invert_loops::invert_loops(draft, &mut pieces)
        });
        run(Pass::DuplicateTails, &mut || {
            duplicate_tails::duplicate_tails(draft, &mut pieces)
        });
        run(Pass::AlignLoops, &mut || {
            align_loops::align_loops(draft, &mut pieces)
        });

        run(Pass::SpareBranches, &mut || {
            spare_branches::spare_branches(draft, &mut pieces)
        });

        run(Pass::BypassPlt, &mut || {
            detours.map_or(0, |it| bypass_plt::bypass_plt(draft, it))
        });
        run(Pass::ShortenInstructions, &mut || {
            opt_in.map_or(0, |code| shorten::shorten_instructions(draft, code, survey))
        });
        run(Pass::RemoveNops, &mut || {
            remove_nops::remove_nops(draft, survey)
        });
        run(Pass::TrapAfterJumps, &mut || {
            peepholes::trap_after_jumps(draft)
        });
        draft
            .body
            .insertions
            .sort_by_key(|it| (it.block, it.address));
        pieces.into_bump_slice()
    }
}
