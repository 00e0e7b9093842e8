//! The way through a rewrite. Each phase borrows earlier results and returns a new value.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use relace_linker::{AddressMap, LinkGraph, Linker, Sequential};

use crate::analysis::Survey;
use crate::emit::{self, Code, NewBody};
use crate::input::{Input, MappedFile};
use crate::metadata::symbols::SymbolWriter;
use crate::metadata::unwind::{self, Frame};
use crate::output::{self, Layout, OutputFile, PAGE_SIZE};
use crate::plan::{self, Plan, Treatment};
use crate::profile::{Heat, Subject};
use crate::progress::{Observer, Phases};
use crate::verify::SignOff;
use crate::{Error, Fate, Options, Progress, Report};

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

pub(crate) fn in_thread_pool<T: Send>(
    threads: Option<usize>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T, Error> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads.unwrap_or(0))
        .build();
    pool.context("cannot start the worker threads")
        .and_then(|pool| pool.install(work))
        .map_err(Error)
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
    let output = OutputFile::create(output_path)?;
    let sign_off = SignOff::prepare(options)?;
    let survey = phases.run("summarise", |_| Survey::take(&input));
    // Counters do not depend on an earlier profile.
    let profile = options
        .profile
        .as_ref()
        .filter(|_| options.instrumentation.is_none());
    let needs_names = profile.is_some()
        || options.instrumentation.is_some()
        || !options.skip_functions.is_empty()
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
    let plan = phases.run("plan", |_| {
        plan::select(&survey, heat, names.as_ref(), options)
            .map(|choices| Plan::make(&survey, &choices))
    })?;

    let mut graph = LinkGraph::new();
    let code = phases
        .run("emit", |phase| {
            emit::emit(&survey, &plan, heat, options, phase, &mut graph)
        })
        .with_context(failed)?;
    phases.run("order functions", |_| {
        code.order(&survey, heat, options, &mut graph)
    })?;
    let map = phases
        .run("link code", |_| link_code(&input, &code, &mut graph))
        .with_context(failed)?;
    let bodies = code.new_bodies(input.functions.len(), &graph);
    let layout = phases
        .run("link tables", |_| {
            if let Some((runtime, names)) = code.runtime.as_ref().zip(names.as_ref()) {
                runtime.add_description(&input, names, &plan, &map, &mut graph);
            }
            link_tables(&survey, &plan, &code, &bodies, &map, options, &mut graph)
        })
        .with_context(failed)?;

    let mut report = Report::describe(&input, &plan, heat, &code, &bodies, &graph, options);
    report.warnings.extend(output::warnings(&input.file));
    phases.run("write", |phase| {
        layout
            .write(&input.file, &mut graph, &output, phase)
            .with_context(|| format!("cannot write {}", output_path.display()))
    })?;
    bytes.ensure_unchanged(input_path)?;
    let mode = output_mode(input_path, &mut report.warnings);
    sign_off.commit(&input.file, output, mode, &map, &mut phases)?;
    report.phases = phases.times;
    Ok(report)
}

/// The first link: it relaxes and places the new code, and resolves the address map.
fn link_code(input: &Input, code: &Code, graph: &mut LinkGraph) -> Result<AddressMap> {
    let distance = output::first_free_page(&input.file) - input.functions.span.start;
    ensure!(
        distance < 1 << 31,
        "2 GiB or more of data follow its code, which puts new code out of reach of the old"
    );
    Linker::new().lay_out(
        graph,
        &mut Sequential::new(output::first_free_page(&input.file), PAGE_SIZE),
    )?;
    Ok(AddressMap::parse(
        &graph.read_section(code.sections.address_map)?,
    )?)
}

/// The second link: everything that names code is built from the map, and joins the same graph.
fn link_tables<'data>(
    survey: &Survey<'data>,
    plan: &Plan,
    code: &Code,
    bodies: &[NewBody],
    map: &AddressMap,
    options: &Options,
    graph: &mut LinkGraph<'data>,
) -> Result<Layout<'data>> {
    let input = survey.input;
    let is_all_traps = |id| {
        plan.fate(id) == Fate::Reclaimed && !plan.treatment(id).contains(Treatment::FORWARD_ENTRY)
    };
    let keeps = |frame: &Frame| {
        !(options.trap_old_code
            && input
                .functions
                .starting_at(frame.address)
                .is_some_and(is_all_traps))
    };
    unwind::write_tables(input, code, map, keeps, graph)?;
    let mut layout = Layout::decide(&input.file, survey.lowest_reference, graph)?;

    let writer = SymbolWriter {
        input,
        plan,
        map,
        bodies,
        placing: layout.placing(),
    };
    let mut patches = emit::patches(survey, plan, map, options.trap_old_code)?;
    patches.extend(writer.dynamic_patches());
    let symbols = writer.tables(code, graph)?;
    if let Some(entry) = plan
        .moved_pointer(layout.entry)
        .and_then(|_| map.output(layout.entry))
    {
        layout.entry = entry;
    }
    if let Some(runtime) = &code.runtime {
        runtime.install(graph, &mut layout.entry, &mut patches);
    }

    layout.add_input(&input.file, patches, graph)?;
    layout.add_unloaded(symbols, map, options);
    Ok(layout)
}

/// The input's permissions. The output belongs to whoever runs us, so it gets no privileges.
fn output_mode(input: &Path, warnings: &mut Vec<String>) -> u32 {
    let metadata = std::fs::metadata(input)
        .ok()
        .filter(|metadata| metadata.is_file());
    let mode = metadata.map_or(0o755, |metadata| metadata.permissions().mode());
    let has_capabilities =
        rustix::fs::getxattr(input, "security.capability", &mut [0u8; 0]).is_ok();
    if mode & 0o6000 != 0 || has_capabilities {
        warnings.push("dropped the input's setuid or setgid bits or capabilities; set them again if they are needed".into());
    }
    mode & 0o777
}
