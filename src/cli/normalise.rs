//! Turns a command line in LLVM's conventions into one that clap reads.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::text_file;

/// Ends the recursion of a file that names itself.
const MAX_NESTING: usize = 16;

/// Replaces each `@FILE` before `--` with the words of that file, split as a shell would.
pub(super) fn expand_response_files(
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<Vec<OsString>> {
    let mut expanded = Vec::new();
    let mut pending: Vec<_> = arguments.into_iter().map(|word| (word, 0)).collect();
    pending.reverse();
    let mut literal = false;
    while let Some((word, depth)) = pending.pop() {
        literal |= word == "--";
        let Some(name) = word.as_bytes().strip_prefix(b"@").filter(|_| !literal) else {
            expanded.push(word);
            continue;
        };
        let path = Path::new(OsStr::from_bytes(name));
        let name = path.display();
        ensure!(
            depth < MAX_NESTING,
            "@{name} is nested more than {MAX_NESTING} files deep"
        );
        let words = shlex::split(&text_file::lines(path)?.join("\n"))
            .with_context(|| format!("@{name} ends inside a quotation or an escape"))?;
        pending.extend(words.into_iter().rev().map(|word| (word.into(), depth + 1)));
    }
    Ok(expanded)
}

/// Gives one-letter flags one dash and all others two, and drops empty arguments.
pub(super) fn respell(arguments: Vec<OsString>, grammar: &clap::Command) -> Vec<OsString> {
    let mut respelt = Vec::new();
    let mut arguments = arguments.into_iter().peekable();
    while let Some(argument) = arguments.next() {
        match argument.as_bytes() {
            b"" => {}
            b"--" => {
                respelt.push(argument);
                respelt.extend(&mut arguments);
            }
            [b'-', b'-', flag @ ..] | [b'-', flag @ ..] if !flag.is_empty() => {
                let is_letter = matches!(flag, [_] | [_, b'=', ..]);
                let dashes: &[u8] = if is_letter { b"-" } else { b"--" };
                respelt.push(OsString::from_vec([dashes, flag].concat()));
                // An empty value stays, or the flag would take the argument after it.
                if takes_separate_value(grammar, flag) {
                    respelt.extend(arguments.next_if(|value| value.is_empty()));
                }
            }
            _ => respelt.push(argument),
        }
    }
    respelt
}

/// Whether the switch `name` stands before any `--`.
pub(super) fn has_flag(arguments: &[OsString], name: &str) -> bool {
    let flags = arguments.iter().take_while(|&word| word != "--");
    let mut flags = flags.filter_map(|word| word.to_str()?.strip_prefix('-'));
    flags.any(|flag| flag.trim_start_matches('-') == name)
}

fn takes_separate_value(grammar: &clap::Command, name: &[u8]) -> bool {
    grammar.get_arguments().any(|flag| {
        let is_named = match *name {
            [letter] => flag.get_short() == Some(letter.into()),
            _ => flag.get_long().map(str::as_bytes) == Some(name),
        };
        is_named && flag.get_action().takes_values() && !flag.is_require_equals_set()
    })
}
