//! Turns the functions that move into blocks and edges of the link graph.

mod fragment;
mod patches;
mod sizing;
mod tables;
mod worker;

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::Result;
use bumpalo::Bump;
use rayon::prelude::*;
use relace_linker::{
    AddressMap, Appended, BlockId, LinkGraph, LocalBlock, Protection, Section, SectionId,
};

pub(crate) use self::fragment::Targets;
pub(crate) use self::patches::{Change, Patch, patches};
use self::worker::{Job, Worker};
use crate::analysis::Survey;
use crate::input::FunctionId;
use crate::instrument::{Counting, Runtime};
use crate::metadata::exceptions::CallSite;
use crate::passes::{Changes, Optimiser, Temperature};
use crate::patch::Graft;
use crate::plan::Plan;
use crate::profile::Heat;
use crate::progress::Phase;
use crate::reuse::Reuse;
use crate::start_up::HugePages;
use crate::x86::HUGE_PAGE_SIZE;
use crate::{DynamicStatistics, Options, Pass, passes};

/// Functions per parallel task. Fixed, so that the output does not depend on the threads.
const TASK_SIZE: u32 = 256;

/// A stretch of a fragment, and the input code that it stands for. It ends where the next starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) input: u64,
    pub(crate) offset: u32,
    /// How many bytes are copied from `input`. None are if the code is our own.
    pub(crate) copied: u32,
    /// How far our own code has moved the stack pointer down.
    pub(crate) stack_depth: u16,
    /// Whether our own code does the work of the instruction at `input`.
    pub(crate) stands_in: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct CodeSections {
    pub(crate) hot: SectionId,
    pub(crate) warm: SectionId,
    pub(crate) cold: SectionId,
    /// Instrumentation's routines and counters.
    pub(crate) injected: SectionId,
    pub(crate) counters: SectionId,
    /// Copies of jump tables.
    pub(crate) tables: SectionId,
    pub(crate) address_map: SectionId,
}

impl CodeSections {
    /// The sections whose order matters, as they follow each other.
    pub(crate) fn in_order(self) -> [SectionId; 2] {
        [self.hot, self.warm]
    }
}

/// One linker block of new code: a function, or a piece of one.
pub(crate) struct Fragment {
    block: LocalBlock,
    pub(crate) function: FunctionId,
    /// Its position among the fragments of its function. The first holds the entry.
    pub(crate) ordinal: u32,
    pub(crate) temperature: Temperature,
    unwind_program: [u32; 2],
    call_sites: [u32; 2],
}

/// The fragments of one task. Those of a function are adjacent.
pub(crate) struct Group {
    appended: Appended,
    pub(crate) fragments: Vec<Fragment>,
    unwind_programs: Vec<u8>,
    call_sites: Vec<CallSite>,
}

/// All new code.
pub(crate) struct Code {
    pub(crate) sections: CodeSections,
    pub(crate) groups: Vec<Group>,
    pub(crate) statistics: DynamicStatistics,
    pub(crate) changes: Changes,
    pub(crate) runtime: Option<Runtime>,
    pub(crate) reuse: Reuse,
    pub(crate) graft: Graft,
    pub(crate) huge_pages: Option<HugePages>,
}

impl Group {
    /// The fragments of each function.
    pub(crate) fn functions(&self) -> impl Iterator<Item = &[Fragment]> {
        self.fragments.chunk_by(|a, b| a.function == b.function)
    }

    pub(crate) fn block(&self, fragment: &Fragment) -> BlockId {
        self.appended.block(fragment.block)
    }

    /// Where the linker put a fragment.
    pub(crate) fn range(&self, fragment: &Fragment, graph: &LinkGraph) -> Range<u64> {
        let block = self.block(fragment);
        let address = graph.block_address(block).unwrap_or_default();
        address..address + u64::from(graph.block_size(block))
    }

    pub(crate) fn unwind_program(&self, fragment: &Fragment) -> &[u8] {
        &self.unwind_programs
            [fragment.unwind_program[0] as usize..fragment.unwind_program[1] as usize]
    }

    pub(crate) fn call_sites(&self, fragment: &Fragment) -> &[CallSite] {
        &self.call_sites[fragment.call_sites[0] as usize..fragment.call_sites[1] as usize]
    }
}

/// Where a function's entry fragment went.
#[derive(Clone, Copy, Default)]
pub(crate) struct NewBody {
    pub(crate) address: u64,
    pub(crate) size: u32,
    /// Zero if the function did not move.
    pub(crate) fragments: u32,
}

impl Code {
    /// Where the linker put each fragment.
    pub(crate) fn ranges(&self, graph: &LinkGraph) -> Vec<Range<u64>> {
        let groups = self.groups.iter();
        let ranges =
            groups.flat_map(|group| group.fragments.iter().map(|it| group.range(it, graph)));
        ranges.collect()
    }

    /// For each of `count` functions, once the code is placed.
    pub(crate) fn new_bodies(&self, count: usize, plan: &Plan, graph: &LinkGraph) -> Vec<NewBody> {
        let mut bodies = vec![NewBody::default(); count];
        for group in &self.groups {
            for fragments in group.functions() {
                let Range {
                    start: address,
                    end,
                } = group.range(&fragments[0], graph);
                bodies[fragments[0].function.index()] = NewBody {
                    address,
                    size: (end - address) as u32,
                    fragments: fragments.len() as u32,
                };
                for twin in plan.folds.twins(fragments[0].function) {
                    bodies[twin.index()] = bodies[fragments[0].function.index()];
                }
            }
        }
        bodies
    }

    /// Puts the hot fragments in the order that the options ask for, and the warm ones likewise.
    pub(crate) fn order(
        &self,
        survey: &Survey,
        plan: &Plan,
        heat: Option<&Heat>,
        options: &Options,
        graph: &mut LinkGraph,
    ) -> Result<()> {
        let [hot, warm] = [Temperature::Hot, Temperature::Warm].map(|wanted| {
            let mut blocks = Vec::new();
            for group in &self.groups {
                let fragments = group.fragments.iter().filter(|it| it.temperature == wanted);
                blocks.extend(fragments.map(|it| (it.function, group.block(it))));
            }
            blocks.sort_by_key(|&(id, _)| id);
            blocks
        });
        let sizes: Vec<_> = hot
            .iter()
            .map(|&(id, block)| (id, graph.block_size(block)))
            .collect();
        let order = passes::order_functions(
            &sizes,
            &survey.input.functions,
            plan,
            heat,
            options.function_order,
        );
        let hot = order.iter().map(|&position| hot[position as usize]);
        let warm_block = |(id, _)| Some(warm[warm.binary_search_by_key(&id, |it| it.0).ok()?].1);
        graph.reorder(
            self.sections.warm,
            hot.clone().filter_map(warm_block).collect(),
        )?;
        Ok(graph.reorder(self.sections.hot, hot.map(|it| it.1).collect())?)
    }
}

/// Lifts, optimises and emits every unit that the plan moves.
pub(crate) fn emit<'a>(
    survey: &'a Survey<'a>,
    plan: &'a Plan<'a>,
    heat: Option<&'a Heat>,
    options: &'a Options,
    phase: &Phase,
    graph: &mut LinkGraph,
) -> Result<Code> {
    let boundary = if options.uses_huge_pages() {
        HUGE_PAGE_SIZE
    } else {
        1
    };
    let sections = CodeSections {
        hot: graph.add_section(Section::new(".text", Protection::ReadExecute).aligned(boundary)),
        warm: graph.add_section(Section::new(".text.warm", Protection::ReadExecute)),
        cold: graph.add_section(Section::new(".text.cold", Protection::ReadExecute)),
        injected: graph.add_section(Section::new(".text.injected", Protection::ReadExecute)),
        counters: graph.add_section(Section::new(".relace.counters", Protection::ReadWrite)),
        tables: graph.add_section(Section::new(".rodata", Protection::Read)),
        address_map: graph
            .add_section(Section::new(AddressMap::SECTION_NAME, Protection::Read).link_only()),
    };
    let targets = Targets {
        plan,
        first_symbol: graph.add_symbols(plan.entry_count()),
    };
    let count = survey.input.functions.len() as u32;
    let instrumentation = options.instrumentation.as_ref();
    let counting = instrumentation
        .map(|it| Counting::prepare(survey.input, it, count.div_ceil(TASK_SIZE), graph))
        .transpose()?;
    let optimiser = Optimiser::new(survey, plan, heat, options);
    let job = Job {
        survey,
        heat,
        options,
        optimiser: &optimiser,
        targets,
        sections,
        counting: counting.as_ref(),
    };
    let mut tasks: Vec<_> = (0..count.div_ceil(TASK_SIZE))
        .into_par_iter()
        .map_init(
            || (Worker::new(job), Bump::new()),
            |(worker, arena), task| {
                let ids = task * TASK_SIZE..count.min((task + 1) * TASK_SIZE);
                phase.advance(ids.len() as u64, count.into());
                worker.emit_all(arena, task, ids)
            },
        )
        .collect();
    let counted = tasks
        .iter_mut()
        .filter_map(|task| task.counted.take())
        .collect();
    let runtime = counting
        .map(|counting| counting.add_runtime(counted, targets, sections, graph))
        .transpose()?;
    let mut code = Code {
        sections,
        runtime,
        reuse: Reuse::default(),
        graft: Graft::default(),
        huge_pages: None,
        groups: Vec::new(),
        statistics: DynamicStatistics::default(),
        changes: Changes::default(),
    };
    let mut tables = Vec::new();
    for task in tasks.into_iter().filter(|task| !task.fragments.is_empty()) {
        let appended = graph.append(task.batch);
        for (symbol, block, offset) in task.definitions {
            graph.define(symbol, appended.block(block), offset);
        }
        code.statistics.add(&task.statistics);
        code.changes.add(&task.changes);
        tables.extend(
            task.tables
                .iter()
                .map(|&(uses, block)| (uses, appended.block(block))),
        );
        code.groups.push(Group {
            appended,
            fragments: task.fragments,
            unwind_programs: task.unwind_programs,
            call_sites: task.call_sites,
        });
    }
    code.changes
        .note(Pass::FoldFunctions, plan.folds.len() as u64);
    if options.runs(Pass::MoveJumpTables) {
        code.changes.note(Pass::MoveJumpTables, tables.len() as u64);
    }
    tables.sort_by_key(|&(uses, _)| Reverse(uses));
    graph.reorder(sections.tables, tables.into_iter().map(|it| it.1).collect())?;
    Ok(code)
}

#[test]
fn a_fragment_takes_32_bytes() {
    assert_eq!(size_of::<Fragment>(), 32);
}
