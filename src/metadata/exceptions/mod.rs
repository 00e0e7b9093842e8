//! Exception tables (`.gcc_except_table`): one for each fragment of a function that has one.

mod read;
mod write;

pub(crate) use read::{CallSite, ExceptionTable};
pub(crate) use write::{translate_call_sites, write_table};
