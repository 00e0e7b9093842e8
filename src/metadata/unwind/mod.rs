//! Unwind rules, and the output's `.eh_frame` and its header.

mod program;
mod rules;
mod write;

pub(crate) use program::write_program;
pub(crate) use rules::Rules;
pub(crate) use write::{OwnFrame, write_tables};
