//! TODO

pub(crate) mod file;
pub(crate) mod headers;
pub(crate) mod notes;
pub(crate) mod symbols;
