//! What a rewrite did. The JSON report is this module's types, serialised.

mod describe;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::html::HeatMap;

/// The outcome of a rewrite.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of the JSON layout. Fields may be added without changing it.
    pub version: u32,
    /// Every function that was found.
    pub total: Tally,
    /// Functions that have a new body.
    pub moved: Tally,
    /// Functions that had to stay, by reason.
    pub pinned: BTreeMap<PinReason, Tally>,
    /// Bytes of the code sections that are neither in a function nor padding. They stay.
    pub unidentified_bytes: u64,
    /// Bytes of hot code: what `.text` holds, unless the old code is reused.
    pub hot_bytes: u64,
    /// Bytes of warm code, likewise of `.text.warm`.
    pub warm_bytes: u64,
    /// Bytes of cold code, likewise of `.text.cold`.
    pub cold_bytes: u64,
    /// Bytes of new code that lie where old code was.
    pub reused_bytes: u64,
    /// How many changes each pass made, if it made any.
    pub changes: BTreeMap<crate::Pass, u64>,
    /// How much of the profile fitted the input.
    pub profile: Option<ProfileUse>,
    /// What the profiled run would execute in each layout.
    pub dynamic_statistics: Option<DynamicStatistics>,
    /// Things that the user should know, such as dropped sections.
    pub warnings: Vec<String>,
    /// Wall time of each phase, in order.
    pub phases: Vec<PhaseTime>,
    /// Each function, by input address.
    pub functions: Vec<FunctionReport>,
    #[serde(skip)]
    pub(crate) heat_map: Option<HeatMap>,
}

/// A number of functions and their size in the input.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// How many functions. A compiler-made `.cold` part counts as one.
    pub functions: u64,
    /// Their bytes of code.
    pub bytes: u64,
}

/// How much of a profile fitted the input.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ProfileUse {
    /// The sum of all counts in the profile.
    pub total_count: u64,
    /// The sum of the counts that fit the input's code.
    pub used_count: u64,
    /// Functions that have counts.
    pub functions: u64,
    /// Functions whose counts were dropped because they do not fit the code.
    pub stale_functions: u64,
}

impl ProfileUse {
    /// The share of the counts that was used, from 0 to 1.
    pub fn share(&self) -> f64 {
        self.used_count as f64 / self.total_count.max(1) as f64
    }
}

/// Branches that the profiled run executes in moved functions, as `[before, after]`.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct DynamicStatistics {
    /// Conditional branches executed.
    pub conditional_branches: [u64; 2],
    /// Conditional branches taken.
    pub taken_conditional_branches: [u64; 2],
    /// Unconditional jumps executed.
    pub unconditional_jumps: [u64; 2],
}

/// The wall time of one phase.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PhaseTime {
    /// What the phase does.
    pub name: &'static str,
    /// How long it took.
    pub seconds: f64,
}

/// What became of one function.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FunctionReport {
    /// Its symbol, not demangled, or a name made from its address.
    pub name: String,
    /// Where it starts in the input.
    pub address: u64,
    /// Its size in the input.
    pub size: u64,
    /// What was done with it.
    #[serde(flatten)]
    pub fate: Fate,
    /// Where its new body starts.
    pub output_address: Option<u64>,
    /// How many fragments its new body has.
    pub fragments: u32,
    /// How often the profile saw it entered.
    pub count: u64,
}

/// What is done with a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "fate", content = "reason", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fate {
    /// Not chosen for rewriting. It stays, and its references follow the functions that moved.
    Left,
    /// It keeps its address and every byte.
    Pinned(PinReason),
    /// It has a new body, but pointers to it keep the old address.
    Forwarded,
    /// It has a new body and a new address. The old body may still run.
    Repointed,
    /// It has a new body and a new address, and nothing can reach the old body.
    Reclaimed,
}

impl Fate {
    /// Whether the function has a new body.
    pub fn is_moved(self) -> bool {
        matches!(self, Self::Forwarded | Self::Repointed | Self::Reclaimed)
    }
}

/// Why a function keeps its address and bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum PinReason {
    #[error("skipped on request")]
    Skipped,
    #[error("in an excluded address range")]
    Excluded,
    #[error("belongs to a runtime that keeps its own tables of code addresses")]
    ForeignRuntime,
    #[error("runs into bytes that do not decode")]
    Undecodable,
    #[error("a branch lands inside an instruction")]
    OverlappingInstructions,
    #[error("calls into its own body, so it may use the return address")]
    InnerCall,
    #[error("something depends on the address of one of its instructions")]
    InstructionAddressUsed,
    #[error("the loader or the program writes to its code")]
    ModifiedCode,
    #[error("returns from a signal handler")]
    SignalFrame,
    #[error("its unwind rules cannot be carried over")]
    UnwindRules,
    #[error("its exception table cannot be read")]
    ExceptionTable,
    #[error("grows a split stack")]
    SplitStack,
}
