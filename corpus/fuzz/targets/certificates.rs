//! The checker, on a damaged output or with a damaged certificate.

#![no_main]

use std::path::Path;

use relace_fuzz::save;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (input, damaged) = (Path::new("whole_run/gcc-stripped"), save(bytes));
    let (output, certificate) = match bytes.starts_with(b"{") {
        true => (Path::new("proved"), damaged.as_path()),
        false => (damaged.as_path(), Path::new("certificate")),
    };
    drop(relace::verify_certificate(input, output, certificate));
});
