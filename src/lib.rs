//! A post-link optimiser for x86-64 ELF executables and shared libraries.
//!
//! [`rewrite`] does the whole job, as [`Options`] ask, and returns a [`Report`].
//! [`optimize`] also makes the profile, by a training run. [`merge`] and [`convert`] prepare profiles.
//! [`rewrite_bytes`] takes its input from memory, and [`batch()`] takes a whole tree.

mod analysis;
mod batch;
mod convert;
mod counter_file;
mod disjoint;
mod emit;
mod encoding;
mod error;
mod experiment;
mod floor;
#[cfg(fuzzing)]
pub mod fuzzing;
mod html;
mod in_memory;
mod input;
mod inspect;
mod instrument;
mod ir;
mod layout;
mod links;
mod merge;
mod metadata;
mod optimize;
mod options;
mod output;
mod passes;
mod patch;
mod pipeline;
mod plan;
mod profile;
mod progress;
mod ranges;
mod report;
mod reuse;
mod start_up;
mod threads;
mod translation;
mod verify;
mod x86;

pub use analysis::PinReason;
pub use batch::{BatchAction, BatchFile, BatchOptions, BatchReport, BatchRule, batch};
pub use convert::{Conversion, ConvertOptions, convert};
pub use error::Error;
pub use experiment::{BasicBlock, Experiment, HotFunction, Link};
pub use floor::Floor;
pub use in_memory::rewrite_bytes;
pub use inspect::{InspectOptions, InspectedFunction, inspect};
pub use merge::{Profile, merge};
pub use optimize::{OptimizeOptions, optimize};
pub use options::{BlockOrder, FunctionOrder, Instrumentation, Options, Pass, SplitStrategy};
pub use output::OutputFile;
pub use passes::DynamicStatistics;
pub use patch::{PatchOptions, PatchReport, patch};
pub use pipeline::rewrite;
pub use plan::Fate;
pub use profile::{BlockFlow, FlowEdge, FlowKind, ProfileUse};
pub use progress::{PhaseTime, Progress};
pub use relace_linker as linker;
pub use relace_linker::demangle;
pub use report::{FunctionReport, Report, Tally};
pub use translation::{Place, Translator};
pub use verify::{Checked, Mismatch, Verification, verify};

#[cfg(doctest)]
#[doc = include_str!("../docs/install.md")]
struct InstallPage;
