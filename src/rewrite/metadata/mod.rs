//! The tables that name code addresses, written for the new code. `input` reads the old ones.

pub(crate) mod address_translation;
pub(crate) mod dwarf;
mod exceptions;
pub(crate) mod probes;
pub(crate) mod sframe;
pub(crate) mod symbols;
pub(crate) mod unknown_tables;
pub(crate) mod unwind;
