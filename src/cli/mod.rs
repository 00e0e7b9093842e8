//! The command line. It uses only the library's public API.

mod arguments;
mod batch;
mod bench;
mod bolt_flags;
mod convert;
mod graph_flags;
mod inspect;
mod link;
mod manual;
mod map;
mod merge;
mod messages;
mod normalise;
mod optimize;
mod pass_flags;
mod patch;
mod progress;
mod recording_flags;
mod rewrite;
mod rewrite_flags;
mod run_files;
mod shims;
mod side_file;
mod signals;
mod summary;
mod text_file;
mod values;
mod verify;

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Command, CommandFactory, FromArgMatches, Parser, Subcommand};

use arguments::Arguments;
use graph_flags::GraphFlags;
use rewrite_flags::RewriteFlags;

const EXAMPLES: &str = "\
Flags take one dash or two, and `=VALUE` or a separate value. @FILE reads arguments from a file.

Examples:
  Make a program faster, by training on a typical run:
    relace optimize app -o app.fast -- {} typical-input.txt

  Lay out a program by its profile, in the recommended way:
    relace app -o app.fast -data app.fdata

  Choose the layout yourself. Once one order or splitting flag is given, the others are off:
    relace app -o app.fast -data app.fdata -reorder-blocks=ext-tsp -split-functions

  Rewrite every function but two, and list what became of each:
    relace app -o app.new -lite=0 -skip-funcs='main,helper/.*' --report app.json";

/// Lays out the code of an x86-64 ELF executable or shared library so that it runs faster.
#[derive(Parser)]
#[command(name = "relace", version, after_help = EXAMPLES)]
#[command(
    override_usage = "relace INPUT -o OUTPUT [-data PROFILE] [FLAGS]\n       relace COMMAND ..."
)]
#[command(args_override_self = true, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(disable_help_subcommand = true)]
struct CommandLine {
    #[command(flatten)]
    rewrite: RewriteFlags,
    #[command(flatten)]
    graph: GraphFlags,
}

/// What a command line asks for.
#[derive(Debug, Subcommand)]
enum Job {
    #[command(skip)]
    Rewrite(Box<RewriteFlags>, Box<GraphFlags>),
    /// Profile a training command and apply the best layout, in one step
    #[command(alias = "optimise")]
    Optimize(Box<optimize::OptimizeFlags>),
    /// Mirror a tree, with its binaries rewritten
    Batch(Box<batch::BatchFlags>),
    /// Measure the time and memory of a rewrite, also beside another rewriter
    Bench(Box<bench::BenchFlags>),
    /// Turn a perf recording into a profile
    Convert(convert::ConvertFlags),
    /// Add up profiles, and write the sum as fdata
    Merge(merge::MergeFlags),
    /// List a file's functions, or print the blocks of one with their counts
    Inspect(inspect::InspectFlags),
    /// Translate addresses between a rewritten file and its input
    Map(map::MapFlags),
    /// Check a rewritten file against its input
    Verify(verify::VerifyFlags),
    /// Link objects and archives into memory, and run them
    Link(Box<link::LinkFlags>),
    /// Link objects into a finished binary, to replace or hook its functions
    Patch(patch::PatchFlags),
    /// Make links called llvm-bolt, perf2bolt and merge-fdata, for scripts that call those
    Shims(shims::ShimsFlags),
    /// Print a script that completes relace's commands and flags in a shell
    Completions(manual::CompletionsFlags),
    /// Print the manual page, as roff
    Man,
}

/// Runs a command line, the program's name included.
pub(crate) fn run(words: impl IntoIterator<Item = OsString>) -> ExitCode {
    let (job, Arguments { notes, given, .. }) = match parse(words) {
        Ok(request) => request,
        Err(usage) => return messages::usage(&usage),
    };
    notes.iter().for_each(|note| messages::note(note));
    let outcome = match job {
        Job::Rewrite(flags, graph) => rewrite::run(&flags, *graph),
        Job::Optimize(flags) => optimize::run(&flags),
        Job::Batch(flags) => batch::run(&flags, &given),
        Job::Bench(flags) => bench::run(&flags, &given),
        Job::Convert(flags) => convert::run(&flags),
        Job::Merge(flags) => merge::run(&flags),
        Job::Inspect(flags) => inspect::run(&flags),
        Job::Map(flags) => map::run(&flags),
        Job::Verify(flags) => verify::run(&flags),
        Job::Link(flags) => link::run(&flags),
        Job::Patch(flags) => patch::run(&flags),
        Job::Shims(flags) => shims::run(&flags),
        Job::Completions(flags) => manual::completions(&flags, grammar()),
        Job::Man => manual::man(grammar()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => messages::failure(&error),
    }
}

fn parse(words: impl IntoIterator<Item = OsString>) -> Result<(Job, Arguments), clap::Error> {
    let mut words = words.into_iter();
    let program = words.next().unwrap_or_default();
    let mut words = normalise::expand_response_files(words)
        .map_err(|error| grammar().error(ErrorKind::Io, messages::one_line(&error)))?;
    let command = choose_command(program.as_ref(), &mut words);
    let bolt_flags = match command.get_name() {
        "relace" | "optimize" | "batch" | "bench" | "convert" => bolt_flags::LLVM_BOLT,
        "merge" => bolt_flags::MERGE_FDATA,
        _ => &[],
    };
    let arguments = arguments::read(&command, bolt_flags, words)?;
    let matches = &arguments.matches;
    let job = match matches.subcommand() {
        Some(_) => Job::from_arg_matches(matches)?,
        None => {
            let mut flags = RewriteFlags::from_arg_matches(matches)?;
            flags.may_imply_layout = !tool_name(program.as_ref()).starts_with("llvm-bolt");
            Job::Rewrite(flags.into(), FromArgMatches::from_arg_matches(matches)?)
        }
    };
    Ok((job, arguments))
}

/// The whole grammar, or the command that the `program`'s name or the `words` ask for. A word that
/// names it is taken away.
fn choose_command(program: &Path, words: &mut Vec<OsString>) -> Command {
    let grammar = grammar();
    let tool = tool_name(program);
    let alone = |name| {
        let command = grammar.find_subcommand(name).cloned();
        let command = command.expect("the name is that of a command");
        command
            .version(env!("CARGO_PKG_VERSION"))
            .display_name("relace")
    };
    // A version such as `-22` may follow the name of one of BOLT's tools.
    if tool.starts_with("merge-fdata") {
        alone("merge")
    } else if tool.starts_with("perf2bolt") {
        alone("convert")
    } else if words[..] == ["help"] {
        words[0] = "--help".into();
        grammar
    } else if let Some(named) = words.first().and_then(|it| grammar.find_subcommand(it)) {
        words.remove(0);
        named.clone()
    } else if normalise::last_value(words, "aggregate-only")
        .is_some_and(|value| values::on_or_off(value) != Ok(false))
    {
        alone("convert")
    } else {
        grammar
    }
}

fn tool_name(program: &Path) -> Cow<'_, str> {
    program.file_name().unwrap_or_default().to_string_lossy()
}

fn grammar() -> Command {
    let line = CommandLine::command();
    // The commands bring descriptions of their own, which must not replace this one.
    let about = line.get_about().cloned().unwrap_or_default();
    Job::augment_subcommands(line).about(about)
}

#[cfg(test)]
mod tests;
