//! The way through a rewrite. Each phase borrows earlier results and returns a new value.

use std::path::Path;

use anyhow::{Context, Result};
use relace_linker::LinkGraph;

use crate::analysis::Survey;
use crate::experiment::{self, Link};
use crate::html::HeatMap;
use crate::input::{Input, MappedFile};
use crate::metadata::dwarf::{DebugInput, DebugOutput, Translation};
use crate::metadata::{probes, unknown_tables};
use crate::output::{self, OutputFile};
use crate::plan::{self, Plan};
use crate::profile::{Heat, Subject};
use crate::progress::{Observer, Phases};
use crate::reuse::Prospect;
use crate::start_up::HugePages;
use crate::threads::in_thread_pool;
use crate::verify::SignOff;
use crate::{Error, FunctionOrder, Options, Progress, Report, emit, links};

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
    let bytes = MappedFile::open(input_path)?;
    let input = phases
        .run("find functions", |_| Input::read(&bytes))
        .with_context(failed)?;
    let options = &Options {
        has_probes: probes::are_in(&input.file),
        ..options.clone()
    };
    let output = OutputFile::create(output_path)?;
    let sign_off = SignOff::prepare(options)?;
    let debug = DebugInput::open(input_path, &input.file, &output, options)?;
    let survey = phases.run("summarise", |_| Survey::take(&input));
    // Counters do not depend on an earlier profile.
    let profile = options
        .profile
        .as_ref()
        .filter(|_| options.instrumentation.is_none());
    let needs_names = profile.is_some()
        || options.instrumentation.is_some()
        || !options.skip_functions.is_empty()
        || options.function_order == FunctionOrder::Listed
        || !options.only_functions.is_empty();
    let (names, heat) = phases.run("read profile", |_| -> Result<_> {
        let names = needs_names.then(|| input.profile_names());
        let heat = profile.zip(names.as_ref()).map(|(path, names)| {
            let subject = Subject::new(input_path, &input, names);
            let profile = subject
                .read(path, options.plain_samples, || &survey)?
                .profile;
            Heat::attach(profile.bind(names), &survey)
                .with_context(|| format!("cannot use the profile {}", path.display()))
        });
        let heat = heat.transpose()?;
        Ok((names, heat))
    })?;
    let heat = heat.as_ref();
    let (plan, prospect) = phases.run("plan", |_| -> Result<_> {
        let mut selection = plan::select(&survey, heat, names.as_ref(), options)?;
        let prospect = Prospect::open(&survey, heat, options, &mut selection.choices);
        Ok((Plan::make(&survey, selection, options), prospect))
    })?;

    let mut graph = LinkGraph::new();
    let mut code = phases
        .run("emit", |phase| {
            emit::emit(&survey, &plan, heat, options, phase, &mut graph)
        })
        .with_context(failed)?;
    phases.run("order functions", |_| {
        code.order(&survey, &plan, heat, options, &mut graph)?;
        experiment::order_functions(&input, &code, heat, options, &mut graph)
    })?;
    let map = phases
        .run("link code", |_| {
            code.reuse = prospect.fill(&survey, &plan, code.sections, options, &mut graph)?;
            if options.uses_huge_pages() {
                code.huge_pages = HugePages::add(&input, code.sections, &mut graph)?;
            }
            links::link_code(&input, &code, options, &mut graph)
        })
        .with_context(failed)?;
    let bodies = code.new_bodies(input.functions.len(), &plan, &graph);
    let mut layout = phases
        .run("link tables", |_| {
            if let Some((runtime, names)) = code.runtime.as_ref().zip(names.as_ref()) {
                runtime.add_description(&input, names, &plan, &map, &mut graph);
            }
            links::link_tables(&survey, &plan, &code, &bodies, &map, options, &mut graph)
        })
        .with_context(failed)?;

    let mut debug = match &debug {
        Some(debug) => phases.run("debug information", |_| {
            let translate = || Translation::new(&input, &plan, &map, code.ranges(&graph));
            debug.update(&input.file, translate, &mut layout)
        })?,
        None => DebugOutput::default(),
    };

    let mut report = Report::describe(&input, &plan, heat, &code, &bodies, &graph, options);
    report.heat_map = (heat.filter(|_| options.heat_map))
        .map(|heat| HeatMap::draw(&survey, &plan, heat, &code, &map, &graph));
    report.warnings.append(&mut debug.warnings);
    report.warnings.extend(layout.warnings(&input.file));
    let stale = unknown_tables::warnings(&input, &plan, |it| layout.keeps_unchanged(it));
    report.warnings.extend(stale);
    phases.run("write", |phase| {
        let linker = experiment::linker(Link::Image, &input, &code, options);
        layout
            .write(&input.file, linker, &mut graph, &output, phase)
            .with_context(|| format!("cannot write {}", output_path.display()))
    })?;
    debug.complete(&output)?;
    bytes.ensure_unchanged(input_path)?;
    let mode = output::permissions_for(input_path, &mut report.warnings);
    let reused = code.reuse.new_code(&graph);
    sign_off.commit(&input.file, output, mode, &map, &reused, &mut phases)?;
    debug.commit(mode)?;
    report.phases = phases.times;
    Ok(report)
}
