//! The structure of a 64-bit, little-endian ELF file, as plain views of its bytes.
//!
//! `headers` reads the ELF header and the tables of segments and sections, and refuses numbers that
//! are out of range. `file` checks that they agree with each other, and finds bytes by their
//! address. `symbols` and `notes` read the sections of those kinds. They use the `object` crate for
//! the layout of records, and `isa` to recognise the CPU.

mod file;
mod headers;
mod notes;
mod symbols;

pub(crate) use self::file::{ADDRESS_LIMIT, Elf, Section, Segment, headers_size};
pub(crate) use self::headers::read_any_sections;
pub(crate) use self::notes::{Note, build_id_note, notes};
pub(crate) use self::symbols::{Symbol, SymbolFacts, SymbolTable};
