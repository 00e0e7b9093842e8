//! Damaged state files of a batch.

#![no_main]

use relace::BatchOptions;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut options = BatchOptions::default();
    options.state = Some(relace_fuzz::save(bytes));
    options.threads = Some(1);
    // Each input then meets the same output tree.
    options.dry_run = true;
    let rule = |_: &_| Ok(Some(relace_fuzz::worst_layout()));
    relace::batch(
        "tree".as_ref(),
        "tree.new".as_ref(),
        &options,
        &rule,
        &|_| {},
    )
    .ok();
});
