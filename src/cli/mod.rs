//! The command line. It uses only the library's public API.

mod convert;
mod ignored_flags;
mod merge;
mod messages;
mod normalise;
mod optimize;
mod progress;
mod rewrite;
mod rewrite_flags;
mod side_file;
mod summary;
mod text_file;
mod verify;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Command, CommandFactory, FromArgMatches, Parser, Subcommand};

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
}

/// What a command line asks for.
#[derive(Debug, Subcommand)]
enum Job {
    #[command(skip)]
    Rewrite(Box<RewriteFlags>),
    /// Profile a training command and apply the best layout, in one step
    Optimize(optimize::OptimizeFlags),
    /// Turn a perf recording into a profile
    Convert(convert::ConvertFlags),
    /// Add up profiles, and write the sum as fdata
    Merge(merge::MergeFlags),
    /// Check a rewritten file against its input
    Verify(verify::VerifyFlags),
}

/// Runs a command line, the program's name included.
pub(crate) fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let outcome = match parse(arguments) {
        Ok(Job::Rewrite(flags)) => rewrite::run(&flags),
        Ok(Job::Optimize(flags)) => optimize::run(&flags),
        Ok(Job::Convert(flags)) => convert::run(&flags),
        Ok(Job::Merge(flags)) => merge::run(&flags),
        Ok(Job::Verify(flags)) => verify::run(&flags),
        Err(usage) => return messages::usage(&usage),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => messages::failure(&error),
    }
}

fn parse(arguments: impl IntoIterator<Item = OsString>) -> Result<Job, clap::Error> {
    let mut arguments = arguments.into_iter();
    let program = arguments.next().unwrap_or_default();
    let arguments = normalise::expand_response_files(arguments)
        .map_err(|error| grammar().error(ErrorKind::Io, messages::one_line(&error)))?;
    let tool = tool_name(program.as_ref());
    let matches = |grammar: Command| {
        let command = (arguments.first()).and_then(|name| grammar.find_subcommand(name));
        let words = normalise::respell(arguments.clone(), command.unwrap_or(&grammar));
        let grammar = grammar.args_override_self(true);
        grammar.try_get_matches_from([program.clone()].into_iter().chain(words))
    };
    let alone = |name| {
        let command = grammar().find_subcommand(name).cloned();
        let command = command.expect("the name is that of a command");
        command.name("relace").version(env!("CARGO_PKG_VERSION"))
    };
    if tool == "merge-fdata" {
        FromArgMatches::from_arg_matches(&matches(alone("merge"))?).map(Job::Merge)
    } else if tool == "perf2bolt" || normalise::has_flag(&arguments, "aggregate-only") {
        FromArgMatches::from_arg_matches(&matches(alone("convert"))?).map(Job::Convert)
    } else {
        let matches = matches(grammar())?;
        match matches.subcommand() {
            Some(_) => Job::from_arg_matches(&matches),
            None => FromArgMatches::from_arg_matches(&matches).map(Job::Rewrite),
        }
    }
}

fn grammar() -> Command {
    let line = CommandLine::command();
    // The commands bring descriptions of their own, which must not replace this one.
    let about = line.get_about().cloned().unwrap_or_default();
    Job::augment_subcommands(line).about(about)
}

/// The name that the program was started under, without a version such as `-22` or `-22.1`.
fn tool_name(program: &Path) -> &str {
    let name = program.file_name().and_then(|name| name.to_str());
    let is_version = |letter: char| letter.is_ascii_digit() || "-.".contains(letter);
    name.unwrap_or_default().trim_end_matches(is_version)
}

#[cfg(test)]
mod tests;
