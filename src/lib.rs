//! A post-link optimiser for x86-64 ELF executables and shared libraries.
//!
//! [`rewrite`] does the whole job, as [`Options`] ask, and returns a [`Report`].

mod analysis;
mod emit;
mod error;
mod input;
mod ir;
mod layout;
mod merge;
mod metadata;
mod options;
mod output;
mod passes;
mod pipeline;
mod plan;
#[allow(dead_code, unused_imports)]
mod profile;
mod progress;
mod report;
mod summary;
mod x86;

pub use error::Error;
pub use merge::{Profile, merge};
pub use options::{BlockOrder, FunctionOrder, Instrumentation, Options, SplitStrategy};
pub use pipeline::rewrite;
pub use progress::Progress;
pub use report::{
    DynamicStatistics, Fate, FunctionReport, PhaseTime, PinReason, ProfileUse, Report, Tally,
};
