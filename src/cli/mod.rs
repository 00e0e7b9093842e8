//! The command line. It uses only the library's public API.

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
mod rewrite;
mod rewrite_flags;
mod shims;
mod side_file;
mod signals;
mod summary;
mod switch;
mod text_file;
mod verify;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};
use clap::{Command, CommandFactory, FromArgMatches, Parser, Subcommand};

use graph_flags::GraphFlags;
use rewrite_flags::RewriteFlags;

const EXAMPLES: &str = "\
Flags take one dash or two, and `=VALUE` or a separate value. @FILE reads arguments from a file.

Examples:
  Make a program faster, by training on a typical run:
    relace optimize app -o app.fast -- {} typical-input.txt

  Lay out a program by its profile:
    relace app -o app.fast -data app.fdata -reorder-blocks=ext-tsp -reorder-functions=cdsort \\
      -split-functions -split-all-cold -split-eh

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

/// A job, and what to say of the flags that it will not heed.
struct Request {
    job: Job,
    notes: Vec<String>,
    /// The arguments, for the jobs that pass them on.
    given: Vec<normalise::Given>,
}

/// Runs a command line, the program's name included.
pub(crate) fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let mut given = Vec::new();
    let job = parse(arguments).map(|request| {
        request.notes.iter().for_each(|note| messages::note(note));
        given = request.given;
        request.job
    });
    let outcome = match job {
        Ok(Job::Rewrite(flags, graph)) => rewrite::run(&flags, *graph),
        Ok(Job::Optimize(flags)) => optimize::run(&flags),
        Ok(Job::Batch(flags)) => batch::run(&flags, &given),
        Ok(Job::Bench(flags)) => bench::run(&flags, &given),
        Ok(Job::Convert(flags)) => convert::run(&flags),
        Ok(Job::Merge(flags)) => merge::run(&flags),
        Ok(Job::Inspect(flags)) => inspect::run(&flags),
        Ok(Job::Map(flags)) => map::run(&flags),
        Ok(Job::Verify(flags)) => verify::run(&flags),
        Ok(Job::Link(flags)) => link::run(&flags),
        Ok(Job::Patch(flags)) => patch::run(&flags),
        Ok(Job::Shims(flags)) => shims::run(&flags),
        Ok(Job::Completions(flags)) => manual::completions(&flags),
        Ok(Job::Man) => manual::man(),
        Err(usage) => return messages::usage(&usage),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => messages::failure(&error),
    }
}

fn parse(arguments: impl IntoIterator<Item = OsString>) -> Result<Request, clap::Error> {
    let mut arguments = arguments.into_iter();
    let program = arguments.next().unwrap_or_default();
    let mut arguments = normalise::expand_response_files(arguments)
        .map_err(|error| grammar().error(ErrorKind::Io, messages::one_line(&error)))?;
    let grammar = grammar();
    let named = (arguments.first()).and_then(|name| grammar.find_subcommand(name));
    let tool = Path::new(&program).file_name().unwrap_or_default();
    let tool = tool.to_string_lossy();
    let alone = |name| {
        let command = grammar.find_subcommand(name).cloned();
        let command = command.expect("the name is that of a command");
        command
            .version(env!("CARGO_PKG_VERSION"))
            .display_name("relace")
    };
    // A version such as `-22` may follow the name of one of BOLT's tools.
    let command = if tool.starts_with("merge-fdata") {
        alone("merge")
    } else if tool.starts_with("perf2bolt") {
        alone("convert")
    } else if let Some(named) = named {
        arguments.remove(0);
        named.clone()
    } else if normalise::has_flag(&arguments, "aggregate-only") {
        alone("convert")
    } else {
        grammar.clone()
    };
    parse_as(command, arguments)
}

/// Reads the `arguments` of `command`, which is the whole grammar or one of its commands.
fn parse_as(command: Command, arguments: Vec<OsString>) -> Result<Request, clap::Error> {
    let name = command.get_name();
    let bolt_flags = match name {
        "relace" | "optimize" | "batch" | "bench" | "convert" => bolt_flags::LLVM_BOLT,
        "merge" => bolt_flags::MERGE_FDATA,
        _ => &[],
    };
    let complete = bolt_flags::accept(command.clone(), bolt_flags);
    let arguments = match name {
        "optimize" => [optimize::default_flags(&arguments), arguments].concat(),
        _ => arguments,
    };
    let given = normalise::respell(arguments, &complete);
    let words = given.iter().flat_map(|it| it.words.clone());
    let complete = complete.args_override_self(true);
    let (job, matches);
    if name == "relace" {
        matches = complete
            .no_binary_name(true)
            .try_get_matches_from(words)
            .map_err(plain_tips)?;
        job = Job::Rewrite(
            FromArgMatches::from_arg_matches(&matches)?,
            FromArgMatches::from_arg_matches(&matches)?,
        );
    } else {
        let holder = Command::new("relace")
            .bin_name("relace")
            .no_binary_name(true);
        let words = [name.into()].into_iter().chain(words);
        let outer = holder.subcommand(complete);
        let mut outer = outer.try_get_matches_from(words).map_err(plain_tips)?;
        job = Job::from_arg_matches(&outer)?;
        matches = outer.remove_subcommand().unwrap_or_default().1;
    }
    let notes = bolt_flags::notes(&command, bolt_flags, &matches);
    Ok(Request { job, notes, given })
}

/// An unknown flag is a misspelt one far more often than a path that starts with a dash.
fn plain_tips(mut error: clap::Error) -> clap::Error {
    error.remove(ContextKind::Suggested);
    error
}

fn grammar() -> Command {
    let line = CommandLine::command();
    // The commands bring descriptions of their own, which must not replace this one.
    let about = line.get_about().cloned().unwrap_or_default();
    Job::augment_subcommands(line).about(about)
}

#[cfg(test)]
mod tests;
