//! Instrumentation: counters in the code. `start_up` has the routine that maps a file over them.

mod counters;
mod entry_flags;
mod graph;

use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};
use relace_linker::{LinkGraph, SymbolId};

use self::counters::Setting;
pub(crate) use self::counters::{Counted, Instrumenter};
use self::entry_flags::FlagsAtEntries;
use crate::binary::Input;
use crate::isa::COUNTER_FILE_NAME_LIMIT;
use crate::rewrite::config::Instrumentation;

/// What the counting code needs before any of it is emitted.
pub(crate) struct Counting<'a> {
    input: &'a Input<'a>,
    options: &'a Instrumentation,
    entries: FlagsAtEntries<'a>,
    recorder: SymbolId,
    /// The counters of the first task; those of the others follow.
    first_counters: SymbolId,
}

/// What the emitted code counts, and the symbols that it leaves to be defined.
pub(crate) struct Counters {
    pub(crate) recorder: SymbolId,
    /// The counters of the first task; those of the others follow.
    pub(crate) first_counters: SymbolId,
    /// What the keys of the target table count from.
    pub(crate) code_start: u64,
    pub(crate) tasks: Vec<Counted>,
}

impl<'a> Counting<'a> {
    pub(crate) fn prepare(
        input: &'a Input<'a>,
        options: &'a Instrumentation,
        tasks: u32,
        graph: &mut LinkGraph,
    ) -> Result<Self> {
        let name = options.file.as_os_str().as_bytes();
        ensure!(
            (1..=COUNTER_FILE_NAME_LIMIT).contains(&name.len()) && !name.contains(&0),
            "the counter file needs a name of 1 to {} bytes",
            COUNTER_FILE_NAME_LIMIT
        );
        Ok(Self {
            input,
            options,
            entries: FlagsAtEntries::find(input),
            recorder: graph.add_symbols(1),
            first_counters: graph.add_symbols(tasks),
        })
    }

    fn code_start(&self) -> u64 {
        self.input
            .functions
            .code
            .first()
            .map_or(0, |range| range.start)
    }

    pub(crate) fn instrumenter(&self, task: u32) -> Instrumenter<'_> {
        Instrumenter::new(Setting {
            entries: &self.entries,
            counters: self.first_counters.offset(task).into(),
            recorder: self.recorder.into(),
            code_start: self.code_start(),
            is_conservative: self.options.conservative,
        })
    }

    /// `tasks` are in order.
    pub(crate) fn finish(self, tasks: Vec<Counted>) -> Counters {
        Counters {
            code_start: self.code_start(),
            recorder: self.recorder,
            first_counters: self.first_counters,
            tasks,
        }
    }
}
