//! The way through a rewrite. Each phase borrows earlier results and returns a new value.

use std::path::Path;

use anyhow::{Context, Result};
use relace_linker::{InputFile, LinkGraph};

use crate::analysis::Survey;
use crate::binary::Input;
use crate::commands::commit::SignOff;
use crate::profile::ProfiledBinary;
use crate::rewrite::emit;
use crate::rewrite::metadata::dwarf::{CodeMap, DebugInput, DebugOutput, InlinedEntries};
use crate::rewrite::options::{FunctionOrder, Options};
use crate::rewrite::place::reuse::Prospect;
use crate::rewrite::place::{self, Additions};
use crate::rewrite::plan::{self, Plan};
use crate::rewrite::report::{HeatMap, Report};
use crate::rewrite::runtime::{HotText, StartUp};
use crate::support::error::Error;
use crate::support::files::OutputFile;
use crate::support::progress::{Observer, Phases, Progress};
use crate::support::threads::in_thread_pool;

/// Rewrites the executable or shared library at `input` into `output`, which may be the same path.
///
/// On failure no file is created, and an existing `output` is left as it was. `progress` is called
/// at the start of each phase and during long ones, from any thread.
///
/// ```no_run
/// let mut options = relace::Options::default();
/// options.profile = Some("server.fdata".into());
/// options.block_order = relace::BlockOrder::ExtTsp;
/// let report = relace::rewrite("server".as_ref(), "server.fast".as_ref(), &options, &|_| {})?;
/// println!("{} functions moved", report.moved.functions);
/// # Ok::<(), relace::Error>(())
/// ```
pub fn rewrite(
    input: &Path,
    output: &Path,
    options: &Options,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Report, Error> {
    in_thread_pool(options.threads, || run(input, output, options, progress))
}

fn run(
    input_path: &Path,
    output_path: &Path,
    options: &Options,
    progress: Observer,
) -> Result<Report> {
    let mut phases = Phases::new(progress);
    let failed = || format!("cannot rewrite {}", input_path.display());
    let bytes = InputFile::open(input_path)?;
    let debug_file = options
        .debug_file
        .as_ref()
        .map(InputFile::open)
        .transpose()?;
    let mut input = phases
        .run("find functions", |_| {
            Input::read_to_rewrite(&bytes, input_path)
        })
        .with_context(failed)?;
    let mut output = OutputFile::succeeding(output_path, input_path)?;
    let sign_off = SignOff::prepare(input_path, options)?;
    let debug = DebugInput::open(input_path, &input.file, &output, options)?;
    if let Some(debug_file) = &debug_file {
        input.take_names_from(debug_file)?;
    }

    // Counters do not depend on an earlier profile.
    let profile = options
        .profile
        .as_ref()
        .filter(|_| options.instrumentation.is_none());
    let needs_names = profile.is_some()
        || !options.skip_functions.is_empty()
        || options.function_order == FunctionOrder::Listed
        || !options.only_functions.is_empty();
    // Listing the names is work for one thread, which the survey's tasks fill in around.
    let (names, survey) = phases.run("summarise", |_| {
        rayon::join(
            || needs_names.then(|| input.profile_names()),
            || Survey::take(&input),
        )
    });
    let heat = phases.run("read profile", |_| {
        let heat = profile.zip(names.as_ref()).map(|(path, names)| {
            ProfiledBinary::new(input_path, &input, names)
                .of_any_build(options.ignore_build_id)
                .read_heat(path, options.plain_samples, &survey)
        });
        heat.transpose()
    })?;
    let heat = heat.as_ref();
    let (plan, prospect, hot_text, unmatched) = phases.run("plan", |_| -> Result<_> {
        let mut selection = plan::select(&survey, heat, names.as_ref(), options)?;
        let hot_text = HotText::find(&survey, options, &mut selection)?;
        let prospect = Prospect::open(&survey, heat, options, &mut selection.choices);
        let unmatched = std::mem::take(&mut selection.warnings);
        Ok((
            Plan::make(&survey, selection, options),
            prospect,
            hot_text,
            unmatched,
        ))
    })?;

    let mut graph = LinkGraph::new();
    let code = phases
        .run("emit", |phase| {
            emit::emit(&survey, &plan, heat, options, phase, &mut graph)
        })
        .with_context(failed)?;
    phases.run("order functions", |_| {
        code.order(&survey, &plan, heat, options, &mut graph)
    })?;
    let (additions, placed) = phases
        .run("link code", |_| -> Result<_> {
            let mut additions = Additions {
                reuse: prospect.fill(&survey, &plan, &code, options, &mut graph)?,
                start_up: StartUp::add(&input, &plan, &code, options, &mut graph)?,
                ..Additions::default()
            };
            let placed = place::link_code(&input, &plan, &code, options, &mut graph)?;
            additions.graft.patches = hot_text.patches(input.isa, &code, &graph);
            Ok((additions, placed))
        })
        .with_context(failed)?;
    let (map, reuse) = (&placed.map, &additions.reuse);
    let mut layout = phases
        .run("link tables", |_| {
            place::link_tables(
                &survey, &plan, &code, &placed, &additions, options, &mut graph,
            )
        })
        .with_context(failed)?;

    let mut debug = match &debug {
        Some(debug) => phases.run("debug information", |_| {
            let translate = || CodeMap::new(&survey, &plan, map, &code, &graph);
            debug.update(
                &input,
                &InlinedEntries::find(&code, &graph),
                translate,
                &mut layout,
            )
        })?,
        None => DebugOutput::default(),
    };

    let mut report = Report::describe(&input, &plan, heat, &code, &placed.bodies, options);
    report.describe_placement(&code, &additions, &graph);
    report.heat_map = (heat.filter(|_| options.heat_map))
        .map(|heat| HeatMap::draw(&survey, &plan, heat, &code, reuse, map, &graph));
    report.warnings.extend(unmatched);
    report.warnings.append(&mut debug.warnings);
    report
        .warnings
        .extend(place::warnings(&input, &plan, &layout));
    phases.run("write", |phase| {
        place::write(&input, &code, layout, options, &mut graph, &output, phase)
            .with_context(|| format!("cannot write {}", output_path.display()))
    })?;
    report.warnings.extend(debug.complete(&output)?);
    bytes.ensure_unchanged()?;
    let reused = reuse.new_code(&graph);
    let lost = sign_off.commit(&input.file, &mut output, map, &reused, &mut phases)?;
    report.warnings.extend(lost);
    debug.commit(output.mode()?)?;
    report.phases = phases.times;
    Ok(report)
}
