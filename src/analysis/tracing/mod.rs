//! TODO

pub(crate) mod tracer;
pub(crate) mod uses;
pub(crate) mod values;
