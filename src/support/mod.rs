//! TODO

pub(crate) mod disjoint_sets;
pub(crate) mod encoding;
pub(crate) mod error;
pub(crate) mod files;
pub(crate) mod progress;
pub(crate) mod ranges;
pub(crate) mod threads;
