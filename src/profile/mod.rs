//! Profiles: one model that names code by symbol, and a file for each format.

mod blocks;
mod counts;
mod flows;
pub(crate) mod formats;
mod inference;
pub(crate) mod matching;
mod model;
mod outline;
#[cfg(test)]
mod tests;
mod usage;
mod weights;

pub(crate) use self::blocks::count_blocks;
pub(crate) use self::counts::Counts;
pub(crate) use self::flows::block_flows;
pub use self::flows::{BlockFlow, FlowEdge, FlowKind};
pub(crate) use self::formats::files::read_all;
pub(crate) use self::formats::identity::stated_build_id;
use self::formats::recording::{FallThrough, Recording, Target};
pub(crate) use self::formats::yaml::write_yaml;
use self::formats::yaml::{BlockCounts, CallCounts, FunctionCounts, SuccessorCounts};
pub(crate) use self::matching::attach::Heat;
pub(crate) use self::matching::bind::{BoundBranch, BoundProfile, OUTSIDE, Sample};
pub(crate) use self::matching::subject::{ProfileSource, ProfiledBinary};
pub(crate) use self::model::{NamedLocation, NamedProfile};
pub use self::usage::ProfileUse;
pub(crate) use self::weights::{sum_by_function, weigh};
