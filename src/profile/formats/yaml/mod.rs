//! BOLT's YAML format, which counts by basic block.
//!
//! Its hashes are made from LLVM's own opcode names and cannot be reproduced. The low 16 bits of a
//! block's hash are its offset, though, and those place it.

mod read;
mod write;

pub(crate) use self::read::parse;
pub(crate) use self::write::{
    BlockCounts, CallCounts, FunctionCounts, SuccessorCounts, write_yaml,
};

const VERSION: u32 = 1;
/// In files of this origin, a block's hash is its whole offset.
const OUR_ORIGIN: &str = "relace";

pub(super) fn is_yaml(content: &[u8]) -> bool {
    ["---", "header:", "%YAML", "#"]
        .iter()
        .any(|start| content.starts_with(start.as_bytes()))
}
