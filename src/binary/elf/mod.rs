//! x

mod file;
mod headers;
mod notes;
mod symbols;

pub(crate) use self::file::{ADDRESS_LIMIT, Elf, Section, Segment, headers_size};
pub(crate) use self::headers::read_any_sections;
pub(crate) use self::notes::{Note, build_id_note, notes};
pub(crate) use self::symbols::{Symbol, SymbolFacts, SymbolTable};
