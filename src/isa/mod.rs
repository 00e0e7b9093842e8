//! TODO

pub(crate) mod x86_64;
