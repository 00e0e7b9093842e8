//! A post-link optimiser for x86-64 ELF executables and shared libraries.
//!
//! [`rewrite`] does the whole job, as [`Options`] ask, and returns a [`Report`].
//! [`optimize`] also makes the profile, by a training run. [`merge`] and [`convert`] prepare profiles.
//! [`rewrite_bytes`] takes its input from memory, and [`batch()`] takes a whole tree.

mod analysis;
mod binary;
mod commands;
mod formats;
mod ir;
mod isa;
mod profile;
mod rewrite;
mod support;
mod verify;

pub use analysis::PinReason;
pub use binary::translation::{Place, Translator};
pub use commands::batch::{BatchAction, BatchFile, BatchOptions, BatchReport, BatchRule, batch};
pub use commands::convert::{Conversion, ConvertOptions, convert};
pub use commands::floor::Floor;
#[cfg(fuzzing)]
pub use commands::fuzzing;
pub use commands::in_memory::rewrite_bytes;
pub use commands::inspect::{InspectOptions, InspectedFunction, inspect};
pub use commands::merge::{Profile, merge};
pub use commands::optimize::{OptimizeOptions, optimize};
pub use commands::patch::{PatchOptions, PatchReport, patch};
pub use commands::rewrite::rewrite;
pub use profile::{BlockFlow, FlowEdge, FlowKind, ProfileUse};
pub use relace_linker as linker;
pub use relace_linker::demangle;
pub use rewrite::config::{
    BlockOrder, FunctionOrder, Instrumentation, Options, Pass, SplitStrategy,
};
pub use rewrite::experiment::{BasicBlock, Experiment, HotFunction, Link};
pub use rewrite::plan::Fate;
pub use rewrite::report::{FunctionReport, Report, Tally};
pub use rewrite::transform::DynamicStatistics;
pub use support::error::Error;
pub use support::files::OutputFile;
pub use support::progress::{PhaseTime, Progress};
pub use verify::{Checked, Mismatch, Verification, verify};

#[cfg(doctest)]
#[doc = include_str!("../docs/install.md")]
struct InstallPage;
