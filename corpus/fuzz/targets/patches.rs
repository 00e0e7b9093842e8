//! `patch`, on a damaged binary with its DWARF, or with a damaged object.

#![no_main]

use std::path::Path;

use relace_fuzz::{patch, save};

/// The low byte of `e_type` in an ELF header, and its value in an object.
const TYPE_OFFSET: usize = 16;
const ET_REL: u8 = 1;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes.get(TYPE_OFFSET) {
    Some(&ET_REL) => patch(Path::new("patient"), &save(bytes)),
    _ => patch(&save(bytes), Path::new("fix.o")),
});
