//! TODO

pub(crate) mod payload;
pub(crate) mod refusals;
pub(crate) mod runtimes;
pub(crate) mod whole_file;
