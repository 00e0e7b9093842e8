//! TODO

pub(crate) mod config;
pub(crate) mod emit;
pub(crate) mod experiment;
pub(crate) mod metadata;
pub(crate) mod output;
pub(crate) mod pipeline;
pub(crate) mod place;
pub(crate) mod plan;
pub(crate) mod report;
pub(crate) mod runtime;
pub(crate) mod transform;
pub(crate) mod warning;
