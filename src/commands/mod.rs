//! TODO

pub(crate) mod batch;
pub(crate) mod commit;
pub(crate) mod convert;
pub(crate) mod floor;
#[cfg(fuzzing)]
pub mod fuzzing;
pub(crate) mod in_memory;
pub(crate) mod inspect;
pub(crate) mod merge;
pub(crate) mod optimize;
pub(crate) mod patch;
pub(crate) mod report;
pub(crate) mod rewrite;
