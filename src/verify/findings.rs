//! The public result of verification, and the log in which the checks collect it.

use std::fmt;

use rayon::prelude::*;

use super::functions::InputCodeSpans;

/// Past this many, more mismatches only cost time and memory.
const MISMATCH_LIMIT: usize = 1000;

/// The outcome of comparing an output with its input.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    /// What is wrong, by address; the first thousand at most. Empty if the output is sound.
    pub mismatches: Vec<Mismatch>,
    /// Whether only the ELF structure was checked: there was no address map, or the output's
    /// headers cannot be read.
    pub is_structure_only: bool,
    /// How much was compared.
    pub checked: Checked,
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

/// An address in the output and its counterpart in the input. In a report, the input address only
/// serves to name the function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AddressPair {
    pub(super) output: u64,
    pub(super) input: u64,
}

impl AddressPair {
    pub(super) fn unmoved(address: u64) -> Self {
        Self {
            output: address,
            input: address,
        }
    }

    /// A place that concerns no function.
    pub(super) fn output_only(output: u64) -> Self {
        Self { output, input: 0 }
    }

    pub(super) fn plus(self, distance: u64) -> Self {
        Self {
            output: self.output + distance,
            input: self.input + distance,
        }
    }
}

/// A pointer at `place` in the output. It held `target` in the input, where the code has since
/// moved, and now holds `value`, which is either the old or the new address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CodePointerUse {
    pub(super) target: u64,
    pub(super) value: u64,
    pub(super) place: u64,
}

/// The problems that checks have found, and the work that they have discovered for later checks.
/// Each parallel task fills a log of its own.
#[derive(Default)]
pub(super) struct CheckLog {
    problems: Vec<(AddressPair, String)>,
    pub(super) checked: Checked,
    /// Points that something leads to, and that are yet to be followed.
    pub(super) entered: Vec<AddressPair>,
    /// Old code that can still run, and is yet to be followed.
    pub(super) reached: Vec<u64>,
    pub(super) pointer_uses: Vec<CodePointerUse>,
    /// Data that may be a jump table, and an instruction of the input that takes its address.
    pub(super) tables: Vec<(u64, u64)>,
}

impl CheckLog {
    #[cold]
    pub(super) fn report(&mut self, place: AddressPair, problem: impl fmt::Display) {
        if self.problems.len() < MISMATCH_LIMIT {
            self.problems.push((place, problem.to_string()));
        }
    }

    pub(super) fn absorb(&mut self, other: Self) {
        self.problems.extend(other.problems);
        self.problems.truncate(MISMATCH_LIMIT);
        self.entered.extend(other.entered);
        self.reached.extend(other.reached);
        self.pointer_uses.extend(other.pointer_uses);
        self.tables.extend(other.tables);
        let (sum, part) = (&mut self.checked, other.checked);
        sum.instructions += part.instructions;
        sum.branches += part.branches;
        sum.references += part.references;
        sum.table_entries += part.table_entries;
        sum.unwind_rows += part.unwind_rows;
        sum.landing_pads += part.landing_pads;
    }

    /// Checks the items `0..count` in parallel. The logs are merged in order, so the result does
    /// not depend on the number of threads.
    pub(super) fn check_each(&mut self, count: usize, check: impl Fn(usize, &mut Self) + Sync) {
        let task_size = count.div_ceil(256).max(1);
        let tasks = (0..count.div_ceil(task_size)).into_par_iter().map(|task| {
            let mut log = Self::default();
            for index in task * task_size..count.min((task + 1) * task_size) {
                check(index, &mut log);
            }
            log
        });
        for log in tasks.collect::<Vec<_>>() {
            self.absorb(log);
        }
    }

    /// `functions` are those of the input, if the code was compared.
    pub(super) fn conclude(self, functions: Option<&InputCodeSpans>) -> Verification {
        let describe = |(place, problem): (AddressPair, String)| Mismatch {
            address: place.output,
            function: functions.and_then(|functions| functions.name_at(place.input)),
            problem,
        };
        let mut mismatches: Vec<_> = self.problems.into_iter().map(describe).collect();
        mismatches.sort();
        mismatches.dedup();
        Verification {
            mismatches,
            is_structure_only: functions.is_none(),
            checked: self.checked,
        }
    }
}
