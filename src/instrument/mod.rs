//! Instrumentation: counters in the code, and a start-up routine that maps a file over them.
//! Nothing runs at exit, and the file describes itself, so reading it needs no binary.

mod counters;
pub(crate) mod format;
mod graph;

use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use relace_linker::{
    AddressMap, Batch, BlockId, LinkGraph, Protection, Section, SectionId, SymbolId, Target,
};
use xxhash_rust::xxh3::Xxh3;

use self::counters::Setting;
pub(crate) use self::counters::{Counted, Instrumenter};
use self::format::{FunctionRecord, chunk, encode_chunk, header};
use self::graph::FlagsAtEntries;
use crate::Instrumentation;
use crate::emit::{CodeSections, Patch, Targets};
use crate::input::{FunctionId, Input, build_id};
use crate::metadata::unwind::OwnFrame;
use crate::output::PAGE_SIZE;
use crate::plan::Plan;
use crate::profile::Names;
use crate::start_up::Hook;
use crate::x86::{self, Environment, Recorder, StartUp};

const FEWEST_SLOTS: u32 = 4096;
const SLOT_SIZE: u32 = 16;
const FUNCTIONS_PER_CHUNK: usize = 4096;

/// What the counting code needs before any of it is emitted.
pub(crate) struct Counting<'a> {
    input: &'a Input<'a>,
    options: &'a Instrumentation,
    entries: FlagsAtEntries<'a>,
    hook: Hook,
    recorder: SymbolId,
    /// The counters of the first task; those of the others follow.
    first_counters: SymbolId,
}

/// The routines and counters, in the graph.
pub(crate) struct Runtime {
    pub(crate) recorder: OwnFrame,
    hook: Hook,
    start_up: BlockId,
    header: SymbolId,
    code_start: u64,
    chunks: Vec<Vec<u8>>,
    table_size: u32,
    /// Of the table and the counters, in whole pages.
    size: u64,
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
            (1..=x86::NAME_LIMIT as usize).contains(&name.len()) && !name.contains(&0),
            "the counter file needs a name of 1 to {} bytes",
            x86::NAME_LIMIT
        );
        let hook = Hook::find(input)?;
        Ok(Self {
            input,
            options,
            entries: FlagsAtEntries::find(input),
            hook,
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

    /// Adds the routines and the counters after the code. `tasks` are in order.
    pub(crate) fn add_runtime(
        self,
        tasks: Vec<Counted>,
        targets: Targets,
        sections: CodeSections,
        graph: &mut LinkGraph,
    ) -> Result<Runtime> {
        let slots = tasks
            .iter()
            .map(|task| task.sites)
            .sum::<u32>()
            .next_power_of_two()
            .max(FEWEST_SLOTS);
        let (table, size) = self.add_counters(&tasks, slots * SLOT_SIZE, sections.counters, graph);
        let header = graph.add_symbols(1);

        let mut batch = Batch::default();
        let recorder = batch.start_block(sections.injected, 64);
        let settings = Recorder {
            code: [Target::Absolute(self.code_start()), recorder.into()],
            table: table.into(),
            slots,
            is_atomic: self.options.conservative,
        };
        let program = x86::recorder(&settings, &mut batch)?;
        let start_up = batch.start_block(sections.injected, 16);
        let settings = StartUp {
            environment: self.hook.environment,
            continues_at: self.hook.original.map(|address| targets.code(address)),
            header: header.into(),
            counters: table.into(),
            variable: Instrumentation::FILE_VARIABLE,
            name: self.options.file.as_os_str().as_bytes(),
            file_per_process: self.options.file_per_process,
        };
        x86::start_up(&settings, &mut batch)?;
        let appended = graph.append(batch);
        graph.define(self.recorder, appended.block(recorder), 0);
        Ok(Runtime {
            recorder: OwnFrame {
                block: appended.block(recorder),
                common: &x86::RECORDER_UNWIND,
                program,
            },
            hook: self.hook,
            start_up: appended.block(start_up),
            header,
            code_start: self.code_start(),
            chunks: tasks.into_iter().map(|task| task.chunk).collect(),
            table_size: slots * SLOT_SIZE,
            size,
        })
    }

    /// The counters own whole pages. Returns the table's block, which is first, and their size.
    fn add_counters(
        &self,
        tasks: &[Counted],
        table_size: u32,
        section: SectionId,
        graph: &mut LinkGraph,
    ) -> (BlockId, u64) {
        let mut batch = Batch::default();
        let table = batch.zero_block(section, PAGE_SIZE as u32, table_size);
        let mut size = u64::from(table_size);
        for task in tasks {
            batch.zero_block(section, 8, 8 * task.counters);
            size += 8 * u64::from(task.counters);
        }
        batch.zero_block(section, 8, (size.wrapping_neg() % PAGE_SIZE) as u32);
        let appended = graph.append(batch);
        for task in 0..tasks.len() as u32 {
            graph.define(
                self.first_counters.offset(task),
                appended.block(table.offset(task + 1)),
                0,
            );
        }
        (appended.block(table), size.next_multiple_of(PAGE_SIZE))
    }
}

impl Runtime {
    /// Adds the start of the counter file: the header, and what each counter means.
    pub(crate) fn add_description(
        &self,
        input: &Input,
        names: &Names,
        plan: &Plan,
        map: &AddressMap,
        graph: &mut LinkGraph,
    ) {
        let id = build_id(&input.file).map_or(&[][..], |(_, note)| note.content);
        let mut chunks = vec![encode_chunk(chunk::BINARY, self.code_start, id)];
        let ids: Vec<FunctionId> = input.functions.ids().collect();
        chunks.par_extend(ids.par_chunks(FUNCTIONS_PER_CHUNK).map(|ids| {
            let mut payload = Vec::new();
            for &id in ids {
                let (address, size) =
                    (input.functions[id].address, input.functions[id].size.into());
                let pointer = plan.pointer_value(address, map);
                let (name, offset) = names
                    .location(address)
                    .unwrap_or_else(|| (input.name(id), 0));
                FunctionRecord {
                    address,
                    size,
                    pointer,
                    name: &name,
                    offset,
                }
                .encode(&mut payload);
            }
            encode_chunk(chunk::FUNCTIONS, ids.len() as u64, &payload)
        }));
        let chunks = || chunks.iter().chain(&self.chunks);
        let mut identity = Xxh3::new();
        chunks().for_each(|chunk| identity.update(chunk));
        let end = header::SIZE as u64 + chunks().map(|chunk| chunk.len() as u64).sum::<u64>();
        let counters = end.next_multiple_of(PAGE_SIZE);

        let section = graph.add_section(Section::new(".relace.description", Protection::Read));
        let mut batch = Batch::default();
        let block = batch.start_block(section, 8);
        batch.extend(&format::MAGIC);
        batch.extend(&format::VERSION.to_le_bytes());
        batch.extend(&identity.digest128().to_le_bytes());
        for field in [end, counters, self.table_size.into(), counters + self.size] {
            batch.extend(&field.to_le_bytes());
        }
        for chunk in chunks() {
            batch.start_block(section, 1);
            batch.extend(chunk);
        }
        let block = graph.append(batch).block(block);
        graph.define(self.header, block, 0);
    }

    /// Makes the start-up routine run first.
    pub(crate) fn install(&self, graph: &LinkGraph, entry: &mut u64, patches: &mut Vec<Patch>) {
        self.hook.install(
            graph.block_address(self.start_up).unwrap_or_default(),
            entry,
            patches,
        );
    }

    pub(crate) fn warning(&self) -> Option<String> {
        (self.hook.environment == Environment::Unavailable).then(|| {
            format!(
                "the library is not known to be for glibc, so it will not read {}",
                Instrumentation::FILE_VARIABLE
            )
        })
    }
}
