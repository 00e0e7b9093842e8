//! TODO

pub(crate) mod audit;
pub(crate) mod likeness;
