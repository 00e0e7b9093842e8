//! Damaged fdata and YAML.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| relace_fuzz::use_as_profile(bytes));
