//! Profiles: one model that names code by symbol, and a file for each format.

mod attach;
mod bind;
mod fdata;
mod files;
pub(crate) mod inference;
mod model;
mod names;
mod recording;
#[cfg(test)]
mod tests;
mod text;
mod yaml;

pub(crate) use attach::{Counts, Heat};
pub(crate) use bind::{BoundProfile, Branch, OUTSIDE, Sample};
pub(crate) use files::{read, read_all};
pub(crate) use model::{Location, Profile};
pub(crate) use names::{NamedSymbol, Names};
pub(crate) use recording::{Recording, Run, Target};
pub(crate) use yaml::{BlockCounts, CallCounts, FunctionCounts, SuccessorCounts, write_yaml};
