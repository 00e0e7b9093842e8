//! The whole run on damaged ELF files.

#![no_main]

use relace_fuzz::{hot_text, instrumenting, rewrite, save, worst_layout};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = save(bytes);
    if rewrite(&input, worst_layout()) {
        rewrite(&input, instrumenting());
        rewrite(&input, hot_text());
    }
});
