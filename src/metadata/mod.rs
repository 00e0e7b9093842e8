//! The tables that name code addresses, each read from the input and written for the new code.

pub(crate) mod dwarf;
pub(crate) mod exceptions;
mod hot_marks;
mod note;
pub(crate) mod probes;
pub(crate) mod saved_map;
pub(crate) mod symbols;
pub(crate) mod translation;
pub(crate) mod unknown_tables;
pub(crate) mod unwind;
