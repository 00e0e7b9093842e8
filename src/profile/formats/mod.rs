//! TODO

pub(crate) mod counters;
pub(crate) mod fdata;
pub(crate) mod files;
pub(crate) mod identity;
pub(crate) mod recording;
pub(crate) mod text;
pub(crate) mod yaml;
