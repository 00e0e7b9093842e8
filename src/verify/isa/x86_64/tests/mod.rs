//! Tests the decoder and the instruction model against two independent authorities.
//!
//! `samples` makes up instructions, and `against_iced` compares our view of them with that of
//! iced-x86. `host` runs code on the real CPU, which `against_cpu` does with single instructions
//! and `recorder` with the routine that counts indirect calls.

mod against_cpu;
mod against_iced;
mod host;
mod recorder;
mod samples;

use crate::verify::isa::model::{REGISTER_LIMIT, StateSet};

/// The bits of RFLAGS that hold the six status flags.
const STATUS_BITS: u64 = 0x8d5;
const EVERYTHING: StateSet = 0xffff | STATUS_BITS << REGISTER_LIMIT;

/// Fails if there are faults, and shows the first one of each kind.
#[track_caller]
fn assert_no_faults(mut faults: Vec<(String, String)>) {
    faults.sort_by(|a, b| a.0.cmp(&b.0));
    faults.dedup_by(|a, b| a.0 == b.0);
    let lines = faults
        .iter()
        .map(|(kind, case)| format!("{kind}: {case}\n"));
    assert!(faults.is_empty(), "\n{}", lines.collect::<String>());
}

/// Fails unless a test really ran at least `least` cases of some kind.
#[track_caller]
fn assert_enough(kind: &str, count: usize, least: usize) {
    println!("{kind}: {count}");
    assert!(count >= least, "only {count} cases of {kind}");
}
