//! TODO

pub(crate) mod counter_file;
pub(crate) mod saved_map;
