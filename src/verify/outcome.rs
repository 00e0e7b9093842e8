//! The public result of verification.

use std::fmt;

use crate::formats::proof::Proof;

/// The outcome of comparing an output with its input.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    /// What is wrong, by address; the first thousand at most. Empty if the output is sound.
    pub mismatches: Vec<Mismatch>,
    /// Whether only the ELF structure was checked: there was no certificate or address map, or the
    /// output's headers cannot be read.
    pub is_structure_only: bool,
    /// How much was compared.
    pub checked: Checked,
    /// How much of the moved code was proved, and under which assumptions. It holds only if there
    /// are no mismatches.
    pub proof: Proof,
    /// The input addresses where a mismatch lies, and those that it refers to.
    pub(crate) suspects: Vec<u64>,
}

/// One way in which the output is wrong.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Mismatch {
    /// Where in the output. Zero for the file as a whole.
    pub address: u64,
    /// The input's function that it concerns, if any.
    pub function: Option<String>,
    /// What is wrong there.
    pub problem: String,
}

/// Counts of what was compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checked {
    /// Instructions, both copied ones and old ones that can still run.
    pub instructions: u64,
    /// Direct calls, jumps and conditional branches.
    pub branches: u64,
    /// Addresses that instructions use or data holds.
    pub references: u64,
    /// Entries of jump tables.
    pub table_entries: u64,
    /// Stretches of code over which neither file's unwind rules change.
    pub unwind_rows: u64,
    /// Stretches of code that have a landing pad.
    pub landing_pads: u64,
}

impl Checked {
    pub(crate) fn add(&mut self, part: Self) {
        self.instructions += part.instructions;
        self.branches += part.branches;
        self.references += part.references;
        self.table_entries += part.table_entries;
        self.unwind_rows += part.unwind_rows;
        self.landing_pads += part.landing_pads;
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (&self.function, self.address) {
            (Some(function), address) => write!(formatter, "{function} at {address:#x}: ")?,
            (None, 0) => {}
            (None, address) => write!(formatter, "at {address:#x}: ")?,
        }
        formatter.write_str(&self.problem)
    }
}
