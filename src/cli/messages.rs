//! Prints to the standard streams. Unlike `println!`, nothing here panics when a stream is closed.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind;

/// Prints to stdout. A reader that has gone away is no error.
pub(super) fn print(lines: &[String]) -> Result<()> {
    printed(writeln!(io::stdout(), "{}", lines.join("\n")))
}

/// Turns the result of a write to stdout into ours. A closed pipe, as with `| head`, is no error.
pub(super) fn printed(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

pub(super) fn warn(warning: &str) {
    let _ = writeln!(io::stderr(), "relace: warning: {warning}");
}

pub(super) fn note(note: &str) {
    let _ = writeln!(io::stderr(), "relace: note: {note}");
}

/// Prints lines to stderr as they are.
pub(super) fn details(lines: &str) {
    let _ = writeln!(io::stderr(), "{lines}");
}

pub(super) fn failure(error: &anyhow::Error) -> ExitCode {
    let _ = writeln!(io::stderr(), "relace: error: {}", one_line(error));
    ExitCode::FAILURE
}

/// Prints help, the version, or what is wrong with the command line.
pub(super) fn usage(error: &clap::Error) -> ExitCode {
    if error.use_stderr() && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        let _ = write!(io::stderr(), "relace: ");
    }
    let _ = error.print();
    ExitCode::from(if error.use_stderr() { 2 } else { 0 })
}

/// Returns clap's complaint and tips without the usage, for flags that come from a file.
pub(super) fn without_usage(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let wanted = paragraphs.enumerate();
    let wanted = wanted.filter(|(index, text)| *index == 0 || text.trim().starts_with("tip:"));
    Vec::from_iter(wanted.map(|(_, text)| text.trim())).join("; ")
}

/// Joins an error and its causes into one line. Some, such as those of regular expressions, have
/// several.
pub(super) fn one_line(error: &anyhow::Error) -> String {
    let chain = format!("{error:#}");
    chain.lines().map(str::trim).collect::<Vec<_>>().join(" ")
}
