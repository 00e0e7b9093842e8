//! How much of an output the checker proved, and what it had to assume. The JSON report holds this.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

/// What the check of an output established. A *unit* is a function with its `.cold` parts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Proof {
    /// The moved code that was proved to do what the input does, with no assumption of its own.
    pub proved: CodeAmount,
    /// The moved code whose proof needs at least one of the `assumptions`.
    pub assumed: CodeAmount,
    /// Each assumption that was made, with the code that rests on it.
    pub assumptions: BTreeMap<Assumption, AssumedCode>,
    /// The mismatches for which units were pinned before the rewrite ran again. Each shows a fault in
    /// Relace, though not in the output.
    pub rejected: Vec<String>,
}

impl Proof {
    /// The share of the moved code, by size, that was proved with no assumption. It is 1 if nothing
    /// moved.
    pub fn proved_share(&self) -> f64 {
        match self.assumed.bytes {
            0 => 1.0,
            assumed => self.proved.bytes as f64 / (self.proved.bytes + assumed) as f64,
        }
    }
}

/// A number of units and their size in the input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CodeAmount {
    /// How many units.
    pub units: u64,
    /// Their bytes of code.
    pub bytes: u64,
}

/// The code that rests on one assumption.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AssumedCode {
    /// The size in the input of the units that rest on it.
    pub bytes: u64,
    /// One address for each time that it was made: an instruction of the input for each unit, or
    /// else an address in the output.
    pub places: Vec<u64>,
}

/// Something that the checker could neither prove nor refute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Assumption {
    /// No index reaches past the copy of a jump table. Only a saved address map needs this.
    TableBound,
    /// The address of a jump table's copy, and the entries read from it, serve only for jumping.
    TableUse,
    /// The register from which a guarded load counts holds the table that was copied.
    TableBase,
    /// A function that the rewriter found never to return does not return.
    NoReturn,
    /// The code behind an indirect call, an indirect jump or a return does not read the flags.
    DeadFlags,
    /// The system calls of the start-up routine do the program no harm.
    StartUpRoutine,
    /// The program takes `__hot_start` and `__hot_end` only as the bounds of its hot code.
    HotBounds,
    /// The code that `patch` linked in, and the wrappers around it, do what is wanted.
    PatchCode,
}

impl Assumption {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::TableBound => "table_bound",
            Self::TableUse => "table_use",
            Self::TableBase => "table_base",
            Self::NoReturn => "no_return",
            Self::DeadFlags => "dead_flags",
            Self::StartUpRoutine => "start_up_routine",
            Self::HotBounds => "hot_bounds",
            Self::PatchCode => "patch_code",
        }
    }
}

impl fmt::Display for Assumption {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::TableBound => "no index reaches past the copy of a jump table",
            Self::TableUse => "a copied jump table serves only for jumping",
            Self::TableBase => "a guarded load reads the table that was copied",
            Self::NoReturn => "a callee never returns",
            Self::DeadFlags => "the flags are not read after an indirect transfer",
            Self::StartUpRoutine => "the start-up routine's system calls do no harm",
            Self::HotBounds => "__hot_start and __hot_end only bound the hot code",
            Self::PatchCode => "the patch and its wrappers do what is wanted",
        })
    }
}
