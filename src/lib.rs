//! A post-link optimiser for x86-64 ELF executables and shared libraries.

#[allow(dead_code)]
mod input;
#[allow(dead_code)]
mod layout;
mod options;
#[allow(dead_code, unused_imports)]
mod profile;
mod report;

pub use options::{BlockOrder, FunctionOrder, Options, SplitStrategy};
pub use report::{
    DynamicStatistics, Fate, FunctionReport, PhaseTime, PinReason, ProfileUse, Report, Tally,
};
