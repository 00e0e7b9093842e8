//! BOLT's YAML format, which lists each function's basic blocks with their calls and successors.
//!
//! The format identifies a block by its number and by a hash, and has no field for its address. The
//! hashes are made from LLVM's own opcode names, so we cannot reproduce them. But the low 16 bits
//! of a block's hash are its offset in the function, and that is enough to find the block.

mod read;
mod write;

pub(super) use self::read::parse;
pub(crate) use self::write::{
    BlockCounts, CallCounts, FunctionCounts, SuccessorCounts, write_yaml,
};

const VERSION: u32 = 1;
/// The `profile-origin` of the files that Relace writes. In those, a block's hash is its whole
/// offset.
const OUR_ORIGIN: &str = "relace";

/// `content` must be without a byte-order mark and leading white space.
pub(super) fn is_yaml(content: &[u8]) -> bool {
    ["---", "header:", "%YAML", "#"]
        .iter()
        .any(|start| content.starts_with(start.as_bytes()))
}
