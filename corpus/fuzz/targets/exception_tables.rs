//! A sound program with a damaged `.gcc_except_table`.

#![no_main]

use std::fs;
use std::ops::Range;
use std::sync::LazyLock;

use object::{Object, ObjectSection};
use relace::fuzzing::read_exception_tables;
use relace_fuzz::{PROGRAM, rewrite, save, worst_layout};

/// The program, and where its tables are.
static HOST: LazyLock<(Vec<u8>, Range<usize>)> = LazyLock::new(|| {
    let bytes = fs::read(PROGRAM).expect("`fuzz/run` has built the program");
    let file = object::File::parse(&*bytes).expect("the program is sound");
    let section = file.section_by_name(".gcc_except_table");
    let (start, size) = section
        .and_then(|it| it.file_range())
        .expect("it has tables");
    (bytes, start as usize..(start + size) as usize)
});

libfuzzer_sys::fuzz_target!(|tables: &[u8]| {
    let (mut bytes, range) = HOST.clone();
    for (old, new) in bytes[range].iter_mut().zip(tables) {
        *old = *new;
    }
    // A table that was accepted has to be written again, for each fragment.
    if read_exception_tables(&bytes) > 0 {
        rewrite(&save(&bytes), worst_layout());
    }
});
