//! Parses the arguments of one command, and accepts BOLT's flags among them.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, Command};

use super::bolt_flags::{self, BoltFlag};
use super::normalise::{self, GivenArgument};

pub(super) struct ParsedArguments {
    /// For any command but a plain rewrite, the flags are in the subcommand of these matches.
    pub(super) matches: ArgMatches,
    /// Notes for the user about flags that were accepted and have no effect.
    pub(super) notes: Vec<String>,
    /// The arguments as words, for `batch` and `bench`, which pass flags on.
    pub(super) given: Vec<GivenArgument>,
}

/// Parses the `arguments` that follow the command's name. Those of `bolt_flags` that `command` does
/// not declare are accepted too, and if there are any, so are the options of LLVM's libraries.
pub(super) fn read(
    command: &Command,
    bolt_flags: &[BoltFlag],
    mut arguments: Vec<OsString>,
) -> Result<ParsedArguments, clap::Error> {
    let complete = bolt_flags::accept(command.clone(), bolt_flags).args_override_self(true);
    let mut notes = match bolt_flags {
        [] => Vec::new(),
        _ => bolt_flags::llvm_options::remove(&mut arguments, &complete),
    };
    let given = normalise::respell(arguments, &complete);
    // A command is parsed as a subcommand of `relace`, so that its usage reads `relace NAME`.
    let (grammar, name) = match command.get_name() {
        "relace" => (complete, None),
        name => (
            Command::new("relace")
                .bin_name("relace")
                .subcommand(complete),
            Some(name.into()),
        ),
    };
    let words = name
        .into_iter()
        .chain(given.iter().flat_map(|it| it.words.clone()));
    let matches = grammar.no_binary_name(true).try_get_matches_from(words);
    let matches = matches.map_err(|error| clarify(error, command))?;
    let own = matches.subcommand().map_or(&matches, |it| it.1);
    notes.extend(bolt_flags::notes(command, bolt_flags, own));
    Ok(ParsedArguments {
        matches,
        notes,
        given,
    })
}

/// Rewords those of clap's errors that would mislead.
fn clarify(mut error: clap::Error, command: &Command) -> clap::Error {
    // clap takes any stray word after the input for a subcommand.
    if let Some(word) = error.get(ContextKind::InvalidSubcommand) {
        let message = format!(
            "unexpected argument '{word}': a rewrite takes one input, and a command's name must \
             be spelt right and come first"
        );
        return command.clone().error(ErrorKind::UnknownArgument, message);
    }
    // Drop clap's tip to put `--` before an unknown flag. It is far more often a misspelt flag than
    // a path that starts with a dash.
    error.remove(ContextKind::Suggested);
    error
}
