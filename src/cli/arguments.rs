//! Reads the arguments of one command, with BOLT's flags among them.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, Command};

use super::bolt_flags::{self, Flag};
use super::normalise::{self, Given};

pub(super) struct Arguments {
    /// For a command other than `relace` itself, they hold it as their subcommand.
    pub(super) matches: ArgMatches,
    /// What to say of the flags that will not be heeded.
    pub(super) notes: Vec<String>,
    /// As they were given, for the jobs that pass them on.
    pub(super) given: Vec<Given>,
}

pub(super) fn read(
    command: &Command,
    bolt_flags: &[Flag],
    mut arguments: Vec<OsString>,
) -> Result<Arguments, clap::Error> {
    let complete = bolt_flags::accept(command.clone(), bolt_flags).args_override_self(true);
    let mut notes = match bolt_flags {
        [] => Vec::new(),
        _ => bolt_flags::llvm_options::remove(&mut arguments, &complete),
    };
    let given = normalise::respell(arguments, &complete);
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
    Ok(Arguments {
        matches,
        notes,
        given,
    })
}

fn clarify(mut error: clap::Error, command: &Command) -> clap::Error {
    // To clap, any word after the input is a command.
    if let Some(word) = error.get(ContextKind::InvalidSubcommand) {
        let message = format!(
            "unexpected argument '{word}': a rewrite takes one input, and a command's name must \
             be spelt right and come first"
        );
        return command.clone().error(ErrorKind::UnknownArgument, message);
    }
    // An unknown flag is a misspelt one far more often than a path that starts with a dash.
    error.remove(ContextKind::Suggested);
    error
}
