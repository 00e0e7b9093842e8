//! The flags that choose the layout and the passes. Most have BOLT's names and values, which this
//! file maps to the library's.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use relace::{BlockOrder, FunctionOrder, Options, Pass, SplitStrategy};

use super::text_file;
use super::values::{Switch, on_or_off};

pub(super) const LAYOUT: &str = "Layout";
const PASSES: &str = "Passes";

#[derive(Args, Debug)]
pub(super) struct PassFlags {
    /// The order of blocks within a function
    #[arg(long, value_name = "ORDER", help_heading = LAYOUT)]
    reorder_blocks: Option<BlockOrderFlag>,

    /// The order of functions
    #[arg(long, value_name = "ORDER", help_heading = LAYOUT)]
    reorder_functions: Option<FunctionOrderFlag>,

    /// The order for -reorder-functions=user: a name on each line
    #[arg(long, value_name = "FILE", help_heading = LAYOUT)]
    pub(super) function_order: Option<PathBuf>,

    /// Move the cold blocks of each function away from the hot ones
    #[arg(long, switch = split_level, help_heading = LAYOUT)]
    split_functions: Option<bool>,

    /// How -split-functions cuts: hot and cold, also warm, or for testing at random or everywhere
    #[arg(long, value_name = "STRATEGY", help_heading = LAYOUT)]
    split_strategy: Option<SplitStrategyFlag>,

    /// Split off every block that never ran, however small
    #[arg(long, switch = on_or_off, help_heading = LAYOUT)]
    split_all_cold: Option<bool>,

    /// Split off landing pads too
    #[arg(long, switch = on_or_off, help_heading = LAYOUT)]
    split_eh: Option<bool>,

    /// Run these passes, whatever the flags below say
    #[arg(long, value_name = "PASS,...", value_delimiter = ',', value_parser = pass(), help_heading = PASSES)]
    pass: Vec<Pass>,

    /// Leave these passes out, whatever any other flag says
    #[arg(long, value_name = "PASS,...", value_delimiter = ',', value_parser = pass(), help_heading = PASSES)]
    #[arg(hide_possible_values = true)]
    no_pass: Vec<Pass>,

    /// Let identical functions share a body; pointers to them stay distinct
    #[arg(long, switch = folding_mode, value_name = "none|safe|all", help_heading = PASSES)]
    icf: Option<bool>,

    /// Test for the usual target of indirect calls, of jumps through tables, or of both
    #[arg(long, alias = "icp", value_name = "KIND", help_heading = PASSES)]
    indirect_call_promotion: Option<PromotionFlag>,

    /// Copy small functions that have no frame into their callers
    #[arg(long, alias = "inline-all", switch = on_or_off, help_heading = PASSES)]
    inline_small_functions: Option<bool>,

    /// Inline nothing
    #[arg(long, switch = on_or_off, help_heading = PASSES)]
    no_inline: Option<bool>,

    /// From `move` on, put copies of jump tables side by side, the hottest first
    #[arg(long, value_name = "MODE", help_heading = PASSES)]
    #[arg(value_parser = choice(&["none", "basic"], &["move", "split", "aggressive"]))]
    jump_tables: Option<bool>,

    /// Call past the PLT, and past GOT slots that hold a function of the same file
    #[arg(long, value_name = "MODE", value_parser = choice(&["none"], &["hot", "all"]), help_heading = PASSES)]
    plt: Option<bool>,

    /// Branch straight to the callee of a tail call
    #[arg(long, switch = on_or_off, help_heading = PASSES)]
    simplify_conditional_tail_calls: Option<bool>,

    /// Small changes at the ends of blocks
    #[arg(long, value_name = "KIND,...", value_delimiter = ',', help_heading = PASSES)]
    peepholes: Vec<PeepholeFlag>,

    /// Give instructions their shortest encodings
    #[arg(long, switch = on_or_off, help_heading = PASSES)]
    shorten_instructions: Option<bool>,

    /// With 0, drop the no-operations within blocks
    #[arg(long, switch = on_or_off, help_heading = PASSES)]
    keep_nops: Option<bool>,

    /// Copy a loop's test to its end, where that saves a jump
    #[arg(long, switch = on_or_off, help_heading = PASSES)]
    loop_inversion_opt: Option<bool>,

    /// Replace jumps to short blocks by copies of them
    #[arg(long, value_name = "MODE", help_heading = PASSES)]
    #[arg(value_parser = choice(&["none"], &["moderate", "aggressive", "cache"]))]
    tail_duplication: Option<bool>,

    /// Start hot loops on a cache line where that saves one
    #[arg(long, switch = on_or_off, help_heading = PASSES)]
    align_blocks: Option<bool>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum BlockOrderFlag {
    None,
    Reverse,
    #[value(alias = "cache")]
    Normal,
    BranchPredictor,
    ClusterShuffle,
    #[value(alias = "cache+")]
    ExtTsp,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum FunctionOrderFlag {
    None,
    ExecCount,
    Hfsort,
    #[value(alias = "hfsort+")]
    Cdsort,
    PettisHansen,
    Random,
    User,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum SplitStrategyFlag {
    Profile2,
    Cdsplit,
    Random2,
    #[value(name = "randomN")]
    RandomN,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum PromotionFlag {
    None,
    Calls,
    JumpTables,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum PeepholeFlag {
    None,
    DoubleJumps,
    TailcallTraps,
    UselessBranches,
    All,
}

fn pass() -> impl TypedValueParser<Value = Pass> {
    let named = |name: String| {
        Pass::ALL
            .iter()
            .copied()
            .find(|it| it.name() == name)
            .ok_or("no such pass")
    };
    PossibleValuesParser::new(Pass::ALL.iter().map(|it| it.name())).try_map(named)
}

/// A parser for a flag for which BOLT has several modes, where Relace only turns the pass `off` or
/// `on`.
fn choice(
    off: &'static [&'static str],
    on: &'static [&'static str],
) -> impl TypedValueParser<Value = bool> {
    PossibleValuesParser::new(off.iter().chain(on).copied())
        .map(move |word| on.contains(&word.as_str()))
}

/// Parses `-split-functions`. BOLT also accepts levels 2 and 3, and treats them as 1.
fn split_level(value: &str) -> Result<bool, &'static str> {
    match value {
        "2" | "3" => Ok(true),
        _ => on_or_off(value).map_err(|_| "expected 0 to 3, false or true"),
    }
}

/// Parses `-icf`. Relace has one way of folding, which is safe, so `all` and `safe` mean the same.
fn folding_mode(value: &str) -> Result<bool, &'static str> {
    match value {
        "none" => Ok(false),
        "all" | "safe" | "" => Ok(true),
        _ => on_or_off(value).map_err(|_| "expected none, safe or all"),
    }
}

impl PassFlags {
    /// Whether any flag speaks of the order of blocks or functions, or of splitting.
    pub(super) fn chooses_layout(&self) -> bool {
        self.reorder_blocks.is_some()
            || self.reorder_functions.is_some()
            || self.function_order.is_some()
            || self.split_functions.is_some()
            || self.split_strategy.is_some()
            || self.split_all_cold.is_some()
            || self.split_eh.is_some()
    }

    /// Overrides those of the `options` for which a flag was given. It reads the file of the
    /// function order, so it can fail.
    pub(super) fn apply(&self, options: &mut Options) -> Result<()> {
        options.block_order = match self.reorder_blocks {
            None => options.block_order,
            Some(BlockOrderFlag::None) => BlockOrder::Input,
            Some(BlockOrderFlag::Reverse) => BlockOrder::Reverse,
            Some(BlockOrderFlag::Normal) => BlockOrder::Greedy,
            Some(BlockOrderFlag::BranchPredictor) => BlockOrder::BranchPredictor,
            Some(BlockOrderFlag::ClusterShuffle) => BlockOrder::ShuffledChains,
            Some(BlockOrderFlag::ExtTsp) => BlockOrder::ExtTsp,
        };
        // `-function-order=FILE` implies `-reorder-functions=user`, unless that flag is given too.
        let implied = self
            .function_order
            .as_ref()
            .map(|_| FunctionOrderFlag::User);
        options.function_order = match self.reorder_functions.or(implied) {
            None => options.function_order,
            Some(FunctionOrderFlag::None) => FunctionOrder::Input,
            Some(FunctionOrderFlag::ExecCount) => FunctionOrder::EntryCount,
            Some(FunctionOrderFlag::Hfsort) => FunctionOrder::CallChains,
            Some(FunctionOrderFlag::Cdsort) => FunctionOrder::CdSort,
            Some(FunctionOrderFlag::PettisHansen) => FunctionOrder::PettisHansen,
            Some(FunctionOrderFlag::Random) => FunctionOrder::Random,
            Some(FunctionOrderFlag::User) => {
                let file = self
                    .function_order
                    .as_ref()
                    .context("-reorder-functions=user needs -function-order=FILE")?;
                options.listed_functions = text_file::read(file)?
                    .lines()
                    .map(|line| line.trim().to_owned())
                    .collect();
                FunctionOrder::Listed
            }
        };
        let strategy = match self.split_strategy {
            None => options.split.unwrap_or_default(),
            Some(SplitStrategyFlag::Profile2) => SplitStrategy::HotCold,
            Some(SplitStrategyFlag::Cdsplit) => SplitStrategy::HotWarmCold,
            Some(SplitStrategyFlag::Random2) => SplitStrategy::RandomInTwo,
            Some(SplitStrategyFlag::RandomN) => SplitStrategy::RandomInMany,
            Some(SplitStrategyFlag::All) => SplitStrategy::EveryBlock,
        };
        let splits = self.split_functions.unwrap_or(options.split.is_some());
        options.split = splits.then_some(strategy);
        options.split_all_cold = self.split_all_cold.unwrap_or(options.split_all_cold);
        options.split_landing_pads = self.split_eh.unwrap_or(options.split_landing_pads);
        options.passes.extend(self.bolt_passes());
        options
            .passes
            .extend(self.pass.iter().map(|&pass| (pass, true)));
        options
            .passes
            .extend(self.no_pass.iter().map(|&pass| (pass, false)));
        Ok(())
    }

    /// The passes that BOLT's flags turn on or off. Those that no flag mentions are left out.
    fn bolt_passes(&self) -> impl Iterator<Item = (Pass, bool)> {
        let promotes = |kind| {
            self.indirect_call_promotion
                .map(|it| it == kind || it == PromotionFlag::All)
        };
        let peephole = |kind| {
            let is_on = self
                .peepholes
                .iter()
                .any(|&it| it == kind || it == PeepholeFlag::All);
            (!self.peepholes.is_empty()).then_some(is_on)
        };
        let forbids_inlining = (self.no_inline == Some(true)).then_some(false);
        let choices = [
            (Pass::FoldFunctions, self.icf),
            (Pass::PromoteCalls, promotes(PromotionFlag::Calls)),
            (Pass::PromoteJumps, promotes(PromotionFlag::JumpTables)),
            (
                Pass::Inline,
                forbids_inlining.or(self.inline_small_functions),
            ),
            (Pass::MoveJumpTables, self.jump_tables),
            (Pass::BypassPlt, self.plt),
            (
                Pass::ConditionalTailCalls,
                self.simplify_conditional_tail_calls,
            ),
            (Pass::ThreadJumps, peephole(PeepholeFlag::DoubleJumps)),
            (
                Pass::RemoveUselessBranches,
                peephole(PeepholeFlag::UselessBranches),
            ),
            (Pass::TrapAfterJumps, peephole(PeepholeFlag::TailcallTraps)),
            (Pass::ShortenInstructions, self.shorten_instructions),
            (Pass::RemoveNops, self.keep_nops.map(|keeps| !keeps)),
            (Pass::InvertLoops, self.loop_inversion_opt),
            (Pass::DuplicateTails, self.tail_duplication),
            (Pass::AlignLoops, self.align_blocks),
        ];
        choices
            .into_iter()
            .filter_map(|(pass, choice)| Some((pass, choice?)))
    }
}
