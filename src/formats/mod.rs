//! TODO

pub(crate) mod counter_file;
pub(crate) mod output_names;
pub(crate) mod saved_map;
