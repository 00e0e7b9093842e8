//! Prints the IR of a file's functions after one stage of a rewrite, and writes no file.
//!
//! The text is grouped by *unit*: a function with the compiler-made parts (`.cold`) that share its
//! frame. This file runs the stages, `unit_text.rs` prints what they found around the blocks that
//! [`crate::ir::print`] prints, and `symbolizer.rs` names addresses. It may use everything that a
//! rewrite uses.

mod symbolizer;
mod unit_text;

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use bumpalo::Bump;
use relace_linker::InputFile;

use self::symbolizer::{InputSymbolizer, guarded_copy_block};
use self::unit_text::{UnitText, write_heading};
use crate::binary::Input;
use crate::commands::inspect::find;
use crate::ir::FunctionId;
use crate::rewrite::config::{Config, Options};
use crate::rewrite::emit::guard_loads;
use crate::rewrite::metadata::dwarf::open_separate;
use crate::rewrite::pipeline::{Analysed, Planned};
use crate::rewrite::transform::instrument::CounterSetup;
use crate::rewrite::transform::{Draft, Optimiser, PassChanges};
use crate::rewrite::warning::Warning;
use crate::support::error::Error;
use crate::support::progress::Phases;
use crate::support::threads::in_thread_pool;

/// The stage of a rewrite after which [`dump_ir`] prints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IrStage {
    /// The blocks of the input with the profile's counts, and their jump tables. Each function is
    /// examined as if it had been chosen for rewriting.
    Analysis,
    /// Each function's fate, and what happens to its old bytes. Planning changes no block, so none
    /// is printed.
    Plan,
    /// The plan, and the fragments of each new body after the passes or with the counters.
    Transform,
}

/// The result of [`dump_ir`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IrDump {
    /// Whole lines, for a person to read. Their format may change in any release.
    pub text: String,
    /// What a rewrite would have warned of up to that stage.
    pub warnings: Vec<String>,
}

/// Shows how a rewrite of `binary` with `options` sees some of its functions after `stage`.
///
/// Each of `functions` is a profile name, a demangled name with or without parameters, or `0x` and
/// an address in the function. If none is given, all are printed.
///
/// ```no_run
/// let mut options = relace::Options::recommended();
/// options.profile = Some("server.fdata".into());
/// let stage = relace::IrStage::Transform;
/// let dump = relace::dump_ir("server".as_ref(), &options, stage, &["main".into()])?;
/// print!("{}", dump.text);
/// # Ok::<(), relace::Error>(())
/// ```
pub fn dump_ir(
    binary: &Path,
    options: &Options,
    stage: IrStage,
    functions: &[String],
) -> Result<IrDump, Error> {
    let config = Config::resolve(options);
    in_thread_pool(config.threads, || run(binary, &config, stage, functions))
}

fn run(path: &Path, config: &Config, stage: IrStage, functions: &[String]) -> Result<IrDump> {
    let failed = || format!("cannot print the IR of {}", path.display());
    let bytes = InputFile::open(path)?;
    let mut input = Input::read_to_rewrite(&bytes, path).with_context(failed)?;
    let debug_file = config.debug.and_then(|named| named.separate);
    let debug_file = debug_file.map(|path| open_separate(path, &input.file));
    let debug_file = debug_file.transpose()?;
    input.take_names_from(debug_file.as_deref())?;
    let wanted = find_all(&input, functions).with_context(failed)?;

    let phases = &mut Phases::new(&|_| {});
    let analysed = Analysed::new(&input, path, config, phases)?;
    let units = &analysed.survey.units;
    let mut leaders = Vec::from_iter(wanted.into_iter().map(|id| units.leader(id)));
    leaders.sort_unstable();
    leaders.dedup();

    let mut text = String::new();
    let warnings = if stage == IrStage::Analysis {
        write_analysis(&mut text, &analysed, &leaders)?;
        analysed.warnings
    } else {
        let planned = analysed.plan(config, phases)?;
        match stage {
            IrStage::Plan => write_plan(&mut text, &planned, &leaders)?,
            _ => write_transform(&mut text, &planned, config, &leaders)?,
        }
        planned.warnings
    };
    let warnings = warnings.iter().map(Warning::to_string).collect();
    Ok(IrDump { text, warnings })
}

fn find_all(input: &Input, functions: &[String]) -> Result<Vec<FunctionId>> {
    if functions.is_empty() {
        return Ok(input.functions.ids().collect());
    }
    let (names, mut found) = (input.profile_names(), Vec::new());
    for function in functions {
        found.extend(find(input, &names, function)?);
    }
    Ok(found)
}

fn write_analysis(out: &mut String, analysed: &Analysed, leaders: &[FunctionId]) -> fmt::Result {
    let (survey, heat) = (&analysed.survey, analysed.heat.as_ref());
    let names = &InputSymbolizer::new(survey.input);
    // A rewrite inspects while it plans, and only the units that it has chosen. Inspecting one unit
    // can mark another, so all are inspected here, whichever are printed.
    let marks = survey.reopen_marks();
    let findings = survey.inspect(&marks, |_| true, false);
    let (marks, mut arena) = (marks.freeze(), Bump::new());
    for &leader in leaders {
        arena.reset();
        let findings = findings[leader.index()].as_deref();
        let body = survey.lift(&arena, leader, findings.map_or(&[], |it| &it.entries));
        let counts = heat.map(|heat| heat.counts(&arena, &body));
        let draft = Draft::new(survey.input.isa, &arena, body, counts, findings);
        write_heading(out, survey, leader, &marks, None)?;
        let text = UnitText::new(survey, &draft, names);
        text.write_findings(out)?;
        text.write_input_blocks(out)?;
    }
    Ok(())
}

fn write_plan(out: &mut String, planned: &Planned, leaders: &[FunctionId]) -> fmt::Result {
    let Planned { survey, plan, .. } = planned;
    (leaders.iter()).try_for_each(|&it| write_heading(out, survey, it, &plan.marks, Some(plan)))
}

/// Takes each unit through the same steps as a worker in `rewrite::emit` does before it sizes the
/// blocks. The two must be kept in step.
fn write_transform(
    out: &mut String,
    planned: &Planned,
    config: &Config,
    leaders: &[FunctionId],
) -> Result<()> {
    let (survey, plan, heat) = (&planned.survey, &planned.plan, planned.heat.as_ref());
    let (input, mut arena) = (survey.input, Bump::new());
    let optimiser = Optimiser::new(survey, plan, heat, config);
    let counting = (config.instrumentation)
        .map(|options| CounterSetup::prepare(input, options, 1, &mut config.new_graph(input.isa)))
        .transpose()?;
    let mut names = InputSymbolizer::new(input);
    names.recorder = counting.as_ref().map(|it| it.recorder);
    for &leader in leaders {
        write_heading(out, survey, leader, &plan.marks, Some(plan))?;
        if !plan.fate(leader).is_moved() || plan.folds.is_folded(leader) {
            continue;
        }
        arena.reset();
        let mut draft = Draft::lift(survey, plan, heat, &arena, leader);
        let mut changes = PassChanges::default();
        let fragments = match &counting {
            // Each unit's counters are numbered from zero, whichever other units are printed.
            Some(counting) => {
                (counting.instrumenter(0)).instrument(&arena, &mut draft.body, draft.findings)
            }
            None => optimiser.optimise(&mut draft, &mut changes),
        };
        guard_loads(&mut draft, guarded_copy_block(0));
        let text = UnitText::new(survey, &draft, &names);
        text.write_findings(out)?;
        text.write_fragments(out, fragments, &changes)?;
    }
    Ok(())
}
