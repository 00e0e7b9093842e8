//! A post-link optimiser for x86-64 ELF executables and shared libraries.

mod options;
mod report;

pub use options::{BlockOrder, FunctionOrder, Options, SplitStrategy};
pub use report::{
    DynamicStatistics, Fate, FunctionReport, PhaseTime, PinReason, ProfileUse, Report, Tally,
};
