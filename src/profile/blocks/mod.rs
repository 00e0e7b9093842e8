//! Counts on basic blocks.
//!
//! A profile holds branches between addresses and knows nothing of blocks. The files here work on
//! one *unit* at a time, which is a function together with the compiler-made parts (`.cold`) that
//! share its frame.
//!
//! - `outline.rs` cuts a unit into blocks, for the callers that have no lifted body of their own.
//! - `counts.rs` spreads the profile's branches over the blocks and edges of a body.
//! - `flows.rs`, `weights.rs` and `yaml_counts.rs` restate those counts for `relace inspect`, for
//!   heat maps and for the YAML writer.
//!
//! Besides the types of `profile`, this folder uses `ir` and `analysis`.

mod counts;
mod flows;
mod outline;
mod weights;
mod yaml_counts;

pub(crate) use self::counts::BodyCounts;
pub(crate) use self::flows::block_flows;
pub use self::flows::{BlockFlow, FlowEdge, FlowKind};
pub(super) use self::outline::{UnitOutline, edge_source, instruction_count};
pub(crate) use self::weights::{block_weights, sum_by_function};
pub(crate) use self::yaml_counts::count_blocks;
