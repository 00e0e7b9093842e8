//! Turns the functions that move into blocks and edges of the link graph.

mod call_sites;
mod code;
mod fragment;
mod order;
mod patches;
mod sizing;
mod tables;
mod targets;
mod unwind;
mod veneers;
mod worker;

use std::cmp::Reverse;

use anyhow::Result;
use bumpalo::Bump;
use rayon::prelude::*;
use relace_linker::{AddressMap, LinkGraph, Protection, Section};

pub(crate) use self::code::{
    Code, CodeSections, Fragment, FragmentGroup, NewBody, Span, placed_address,
};
pub(crate) use self::patches::{Patch, PatchKind, patches};
pub(crate) use self::targets::Targets;
pub(crate) use self::unwind::{AnchoredRows, RoutineUnwind, record_rows};
pub(crate) use self::veneers::{VeneerTarget, veneer_targets};
use self::worker::{Job, Worker};
use crate::analysis::Survey;
use crate::binary::probes;
use crate::formats::output_names::{COUNTERS_SECTION, INJECTED_CODE_SECTION};
use crate::profile::Heat;
use crate::rewrite::config::{Config, Pass, SplitStrategy};
use crate::rewrite::plan::Plan;
use crate::rewrite::transform::instrument::Counting;
use crate::rewrite::transform::{DynamicStatistics, Optimiser, PassChanges};
use crate::support::progress::Phase;
use crate::support::threads::TASKS_AT_ONCE;

/// Functions per parallel task. Fixed, so that the output does not depend on the threads.
const TASK_SIZE: u32 = 256;

/// Lifts, optimises and emits every unit that the plan moves.
pub(crate) fn emit<'a>(
    survey: &'a Survey<'a>,
    plan: &'a Plan<'a>,
    heat: Option<&'a Heat>,
    config: &'a Config<'a>,
    phase: &Phase,
    graph: &mut LinkGraph,
) -> Result<Code> {
    let boundary = if config.aligns_hot_code() {
        survey.input.isa.huge_page_size
    } else {
        1
    };
    let sections = CodeSections {
        hot: graph.add_section(Section::new(".text", Protection::ReadExecute).aligned(boundary)),
        warm: graph.add_section(Section::new(".text.warm", Protection::ReadExecute)),
        cold: graph.add_section(Section::new(".text.cold", Protection::ReadExecute)),
        injected: graph.add_section(Section::new(INJECTED_CODE_SECTION, Protection::ReadExecute)),
        counters: graph.add_section(Section::new(COUNTERS_SECTION, Protection::ReadWrite)),
        tables: graph.add_section(Section::new(".rodata", Protection::Read)),
        address_map: graph
            .add_section(Section::new(AddressMap::SECTION_NAME, Protection::Read).link_only()),
    };
    let targets = Targets {
        plan,
        first_symbol: graph.add_symbols(plan.entry_count()),
    };
    let count = survey.input.functions.len() as u32;
    let instrumentation = config.instrumentation;
    let counting = instrumentation
        .map(|it| Counting::prepare(survey.input, it, count.div_ceil(TASK_SIZE), graph))
        .transpose()?;
    let optimiser = Optimiser::new(survey, plan, heat, config);
    let job = Job {
        survey,
        heat,
        config,
        optimiser: &optimiser,
        targets,
        sections,
        largest_with_veneers: graph.arch().largest_block_with_veneers(),
        counting: counting.as_ref(),
        maps_every_run: config.maps_every_run || probes::are_in(&survey.input.file),
    };
    let mut tasks: Vec<_> = (0..count.div_ceil(TASK_SIZE))
        .into_par_iter()
        .with_max_len(TASKS_AT_ONCE)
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
    let mut code = Code {
        sections,
        counters: counting.map(|counting| counting.finish(counted)),
        first_symbol: targets.first_symbol,
        is_three_way: config.split == Some(SplitStrategy::HotWarmCold),
        groups: Vec::new(),
        statistics: DynamicStatistics::default(),
        changes: PassChanges::default(),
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
        code.groups.push(FragmentGroup {
            appended,
            fragments: task.fragments,
            unwind_rows: task.unwind_rows,
            call_sites: task.call_sites,
            stand_ins: task.stand_ins,
        });
    }
    code.changes
        .note(Pass::FoldFunctions, plan.folds.len() as u64);
    if plan.passes.runs(Pass::MoveJumpTables) {
        code.changes.note(Pass::MoveJumpTables, tables.len() as u64);
    }
    tables.sort_by_key(|&(uses, _)| Reverse(uses));
    graph.reorder(sections.tables, tables.into_iter().map(|it| it.1).collect())?;
    Ok(code)
}
