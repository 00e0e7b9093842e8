//! Profiles: one model that names code by symbol, and a file for each format.

mod attach;
mod bind;
mod blocks;
mod counters;
mod counts;
mod fdata;
mod files;
mod flows;
mod identity;
mod inference;
mod mend;
mod model;
mod outline;
mod plt;
mod recording;
mod sampled;
mod stacks;
mod subject;
#[cfg(test)]
mod tests;
mod text;
mod translate;
mod usage;
mod weights;
mod yaml;

pub(crate) use attach::Heat;
pub(crate) use bind::{BoundProfile, Branch, OUTSIDE, Sample};
pub(crate) use blocks::count_blocks;
pub(crate) use counts::Counts;
pub(crate) use files::read_all;
pub(crate) use flows::block_flows;
pub use flows::{BlockFlow, FlowEdge, FlowKind};
pub(crate) use identity::stated_build_id;
pub(crate) use model::{Location, Profile};
use recording::{Recording, Run, Target};
pub(crate) use subject::Subject;
pub use usage::ProfileUse;
pub(crate) use weights::{sum_by_function, weigh};
pub(crate) use yaml::write_yaml;
use yaml::{BlockCounts, CallCounts, FunctionCounts, SuccessorCounts};
