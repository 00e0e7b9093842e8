//! The command line. It uses only the library's public API.

mod ignored_flags;
mod merge;
mod messages;
mod normalise;
mod progress;
mod rewrite;
mod rewrite_flags;
mod side_file;
mod summary;
mod text_file;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use rewrite_flags::RewriteFlags;

const EXAMPLES: &str = "\
Flags take one dash or two, and `=VALUE` or a separate value. @FILE reads arguments from a file.

Examples:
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
    /// Add up profiles, and write the sum as fdata
    Merge(merge::MergeFlags),
}

/// Runs a command line, the program's name included.
pub(crate) fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let outcome = match parse(arguments) {
        Ok(Job::Rewrite(flags)) => rewrite::run(&flags),
        Ok(Job::Merge(flags)) => merge::run(&flags),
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
    let line = CommandLine::command();
    // The commands bring descriptions of their own, which must not replace this one.
    let about = line.get_about().cloned().unwrap_or_default();
    let mut grammar = Job::augment_subcommands(line).about(about);
    let arguments = normalise::expand_response_files(arguments)
        .map_err(|error| grammar.error(ErrorKind::Io, messages::one_line(&error)))?;
    let command = arguments
        .first()
        .and_then(|name| grammar.find_subcommand(name));
    let arguments = normalise::respell(arguments, command.unwrap_or(&grammar));
    let matches = grammar.try_get_matches_from([program].into_iter().chain(arguments))?;
    match matches.subcommand() {
        Some(_) => Job::from_arg_matches(&matches),
        None => Ok(Job::Rewrite(
            RewriteFlags::from_arg_matches(&matches)?.into(),
        )),
    }
}

#[cfg(test)]
mod tests;
