//! Links objects into a finished binary.
//!
//! A function that is replaced or hooked is rewritten like any other, and that copy is the old
//! function. The address map then names the new code as the place that its entry moved to, so all
//! that would follow the function follows the patch.

mod bindings;
mod callers;
mod constructors;
mod copies;
mod diversions;
mod dynamic;
mod entries;
mod errno;
mod graft;
mod handlers;
mod libraries;
mod lookup;
mod new_code;
mod registers;
mod resemblance;
mod review;
mod stack;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use object::elf;
use relace_linker::{InputFile, LinkError, LinkGraph, Loader};

use self::bindings::Bindings;
use self::diversions::Diversions;
use self::entries::Wrappers;
use self::graft::Sections;
use self::lookup::Lookup;
use self::new_code::NewCode;
use self::review::Review;
use crate::analysis::Survey;
use crate::binary::{Input, read_any_sections};
use crate::rewrite::emit;
use crate::rewrite::metadata::dwarf::{
    CodeMap, DebugInput, DebugOutput, InlinedEntries, Subprograms,
};
use crate::rewrite::options::Options;
use crate::rewrite::place::{self, Additions, Graft};
use crate::rewrite::plan::{self, Plan};
use crate::support::error::Error;
use crate::support::files::OutputFile;
use crate::support::progress::Phases;
use crate::support::threads::in_thread_pool;

/// What [`patch`] links in. Start from [`PatchOptions::default`] and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PatchOptions {
    /// Objects and archives. Each function that they and the binary both define is replaced.
    pub objects: Vec<PathBuf>,
    /// A function of the binary, and one of the objects to call whenever it is entered.
    pub hooks: Vec<(String, String)>,
    /// Folders that are searched first for the libraries that the binary needs.
    pub library_folders: Vec<PathBuf>,
    /// The bytes of arguments on the stack, up to 16 MiB, of the functions whose code and
    /// callers do not show that. Unset, such a function is refused.
    pub stack_arguments: Option<u32>,
    /// Functions, each with the registers in which it returns its value: any of `rax`, `rdx`,
    /// `xmm0` and `xmm1`. A replacement is refused if that matters and nothing else tells.
    pub results: Vec<(String, Vec<String>)>,
    /// Functions to patch even if they have copies that stay as they are, share their code with
    /// another function, or have callers that are not ready for an exception or a return.
    pub inexact: Vec<String>,
    /// The separate debug file of a stripped binary. Its updated copy is `OUTPUT.debug`.
    pub debug_file: Option<PathBuf>,
}

/// What [`patch`] did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PatchReport {
    /// The symbols of the functions that were replaced.
    pub replaced: Vec<String>,
    /// Symbols that the binary did not import before, each with its library.
    pub imported: Vec<(String, String)>,
    /// What [`PatchOptions::inexact`] has let through, and the like.
    pub warnings: Vec<String>,
}

/// Links objects into the executable or shared library at `binary`, and writes it to `output`.
///
/// The objects may use the binary's functions, data and imports. They reach the old version of a
/// function `NAME` as `__real_NAME`. On failure an existing `output` is left as it was.
///
/// ```no_run
/// let mut options = relace::PatchOptions::default();
/// options.objects.push("fix.o".into());
/// let report = relace::patch("server".as_ref(), "server.fixed".as_ref(), &options)?;
/// println!("replaced {:?}", report.replaced);
/// # Ok::<(), relace::Error>(())
/// ```
pub fn patch(binary: &Path, output: &Path, options: &PatchOptions) -> Result<PatchReport, Error> {
    let failed = || format!("cannot patch {}", binary.display());
    in_thread_pool(None, || run(binary, output, options).with_context(failed))
}

fn run(binary: &Path, output: &Path, request: &PatchOptions) -> Result<PatchReport> {
    let bytes = InputFile::open(binary)?;
    let debug_file = request
        .debug_file
        .as_ref()
        .map(InputFile::open)
        .transpose()?;
    let mut input = Input::read_to_rewrite(&bytes, binary)?;
    if let Some(debug_file) = &debug_file {
        input.take_names_from(debug_file)?;
    }
    let options = &Options {
        debug_file: request.debug_file.clone(),
        ..Options::default()
    };
    let objects = request.objects.iter().map(InputFile::open);
    let objects = objects.collect::<Result<Vec<_>, _>>()?;
    let mut output = OutputFile::succeeding(output, binary)?;
    let debug = DebugInput::open(binary, &input.file, &output, options)?;
    let scratch = std::path::absolute(output.destination())?.with_file_name("");
    let debug_file = request
        .debug_file
        .as_ref()
        .map(InputFile::open)
        .transpose()?;
    let described = debug_file.as_deref().map(read_any_sections).transpose()?;
    let described = described.as_ref().unwrap_or(&input.file.sections);
    let subprograms = &Subprograms::read(described, &scratch)?;
    let survey = Survey::take(&input);
    let lookup = Lookup::new(&input);

    let mut graph = LinkGraph::new();
    let mut loader = Loader::new();
    for object in &objects {
        loader.add(object.input());
    }
    for (_, hook) in &request.hooks {
        loader.require(hook);
    }
    let mut bindings = Bindings::new(&lookup, binary, &request.library_folders);
    let loaded = loader.load(&mut graph, |request, graph| {
        bindings.answer(request, graph).map_err(LinkError::other)
    })?;
    let mut segments = input.file.segments.iter();
    let has_plain_stack =
        segments.any(|it| it.kind == elf::PT_GNU_STACK && it.flags.0 & elf::PF_X.0 == 0);
    if let Some(object) = loaded
        .objects_needing_executable_stack()
        .next()
        .filter(|_| has_plain_stack)
    {
        bail!("{object} needs an executable stack, and the binary has none");
    }
    let new_constructors = constructors::list(&loaded, &graph)?;
    let mut sections = Sections::gather(&loaded, &mut graph)?;
    let mut report = PatchReport::default();
    let diversions = Diversions::find(
        &bindings,
        subprograms,
        &loaded,
        request,
        &graph,
        &mut report,
    )?;
    let review = Review {
        survey: &survey,
        diversions: &diversions,
        bindings: &bindings,
        subprograms,
        new_code: &NewCode::read(input.isa, &sections, loaded.names(&graph).labels(), &graph),
        request,
    };
    let wrappings = review.run(&mut report.warnings)?;
    let errno_locator = errno::add_locator(&diversions, &mut bindings, &sections, &mut graph)?;

    let mut selection = plan::select(&survey, None, None, options)?;
    diversions.choose(&survey, &mut selection.choices);
    selection.leaves_shared_work = false;
    let plan = Plan::make(&survey, selection, options);
    let mut phases = Phases::new(&|_| {});
    let code = phases.run("emit", |phase| {
        emit::emit(&survey, &plan, None, options, phase, &mut graph)
    })?;
    sections.add_constants(&mut graph)?;
    let mut graft = Graft::new(&sections, &loaded, &graph);
    let wrappers = Wrappers {
        wrappings,
        errno_locator,
        sections: &sections,
    };
    let entries = diversions.divert(&survey, &plan, &code, wrappers, &mut graft, &mut graph)?;
    bindings.adopt(&entries, &mut graph);
    let start_up = constructors::add(
        &new_constructors,
        &mut bindings,
        &sections,
        &mut graft,
        &mut graph,
    )?;
    let pointers = bindings.pointers(&sections, &graph)?;

    let mut placed = place::link_code(&input, &plan, &code, options, &mut graph)?;
    bindings.define(&plan, &placed.map, &mut graph);
    for entry in &entries {
        entry.complete(&survey, &plan, &mut placed.bodies, &mut graft, &graph)?;
    }
    let mut relocations = dynamic::relocations(&pointers, &graph);
    if let Some(start_up) = start_up {
        start_up.install(&input.file, &graph, &mut relocations, &mut graft);
    }
    dynamic::extend(&input, &relocations, &bindings.new_imports, &mut graft)?;
    let additions = Additions {
        graft,
        ..Additions::default()
    };
    let mut layout = place::link_tables(
        &survey, &plan, &code, &placed, &additions, options, &mut graph,
    )?;
    let mut debug = match &debug {
        Some(debug) => {
            let translate = || CodeMap::new(&survey, &plan, &placed.map, &code, &graph);
            let inlined = InlinedEntries::find(&code, &graph);
            debug.update(&input, &inlined, translate, &mut layout)?
        }
        None => DebugOutput::default(),
    };
    report.warnings.append(&mut debug.warnings);
    report
        .warnings
        .extend(place::warnings(&input, &plan, &layout));
    let imports = bindings.new_imports.into_iter();
    report.imported = imports.map(|it| (it.name, it.library)).collect();
    phases.run("write", |phase| {
        place::write(&input, &code, layout, options, &mut graph, &output, phase)
    })?;
    report.warnings.extend(debug.complete(&output)?);
    bytes.ensure_unchanged()?;
    report.warnings.extend(output.place()?);
    debug.commit(output.mode()?)?;
    Ok(report)
}
