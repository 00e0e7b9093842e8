//! Checks all that is not an instruction: the ELF structure, the addresses that data and the loader's
//! tables hold, and that no byte of the input has changed for no reason.

mod data;
mod exports;
mod patch;
mod reuse;
pub(crate) mod structure;
