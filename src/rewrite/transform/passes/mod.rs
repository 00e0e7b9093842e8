//! TODO

pub(crate) mod align;
pub(crate) mod align_loops;
pub(crate) mod bypass_plt;
pub(crate) mod duplicate_tails;
pub(crate) mod inline;
pub(crate) mod invert_loops;
pub(crate) mod order_blocks;
pub(crate) mod order_functions;
pub(crate) mod peepholes;
pub(crate) mod promote_calls;
pub(crate) mod promote_jumps;
pub(crate) mod remove_nops;
pub(crate) mod shorten;
pub(crate) mod spare_branches;
pub(crate) mod split;
pub(crate) mod thread_jumps;
