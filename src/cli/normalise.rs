//! Turns a command line in LLVM's conventions into one that clap reads.
//!
//! LLVM's tools take `-lite=0` and `--o out`, where clap wants `--lite=0` and `-o out`. They also
//! read more arguments from a response file, `@FILE`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::{Arg, Command};

use super::text_file;

/// How deep response files may be nested. It ends the recursion of a file that names itself.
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
        let words = shlex::split(&text_file::read(path)?)
            .with_context(|| format!("@{name} ends inside a quotation or an escape"))?;
        pending.extend(words.into_iter().rev().map(|word| (word.into(), depth + 1)));
    }
    Ok(expanded)
}

/// A flag with its value, or arguments that are not flags.
pub(super) struct GivenArgument {
    /// The flag's name without dashes. It is empty for other arguments.
    pub(super) name: String,
    /// The words as clap needs them.
    pub(super) words: Vec<OsString>,
}

impl GivenArgument {
    pub(super) fn is_flag(&self) -> bool {
        !self.name.is_empty()
    }

    pub(super) fn is_any(&self, names: &[&str]) -> bool {
        names.contains(&self.name.as_str())
    }
}

/// Groups each flag with its value, gives one-letter flags one dash and all others two, and drops
/// empty arguments. A linker's `-lm` and `-Lfolder` stay as they are.
pub(super) fn respell(arguments: Vec<OsString>, grammar: &Command) -> Vec<GivenArgument> {
    let mut respelt = Vec::new();
    let mut arguments = arguments.into_iter().peekable();
    while let Some(argument) = arguments.next() {
        let (mut name, mut words) = (String::new(), Vec::new());
        match argument.as_bytes() {
            b"" => continue,
            b"--" => words.extend([argument].into_iter().chain(&mut arguments)),
            [b'-', flag @ ..] if is_library_flag(grammar, flag) => words.push(argument),
            [b'-', b'-', flag @ ..] | [b'-', flag @ ..] if !flag.is_empty() => {
                let flag = match flag {
                    b"help-hidden" | b"help-list" | b"help-list-hidden" => b"help",
                    _ => flag,
                };
                let is_letter = matches!(flag, [_] | [_, b'=', ..]);
                let dashes: &[u8] = if is_letter { b"-" } else { b"--" };
                words.push(OsString::from_vec([dashes, flag].concat()));
                // An empty value is kept, or the flag would take the argument after it.
                if takes_separate_value(grammar, flag) {
                    words.extend(arguments.next_if(|it| !matches!(it.as_bytes(), [b'-', _, ..])));
                }
                name.extend(String::from_utf8_lossy(flag).split('=').next());
            }
            _ => words.push(argument),
        }
        respelt.push(GivenArgument { name, words });
    }
    respelt
}

/// Returns what follows `=` in the last use of the flag `name` before any `--`. That is empty if
/// the flag has no `=`, and `None` if it is not used.
pub(super) fn last_value<'a>(arguments: &'a [OsString], name: &str) -> Option<&'a str> {
    let flags = arguments.iter().take_while(|&word| word != "--");
    let flags = flags.filter_map(|word| word.to_str()?.strip_prefix('-'));
    let pairs = flags.map(|flag| flag.split_once('=').unwrap_or((flag, "")));
    let named = pairs.filter(|(flag, _)| flag.trim_start_matches('-') == name);
    named.last().map(|(_, value)| value)
}

/// The flag of `grammar` that has this name or alias, given without dashes.
pub(super) fn find_flag<'a>(grammar: &'a Command, name: &str) -> Option<&'a Arg> {
    let letter = name.parse::<char>().ok();
    grammar.get_arguments().find(|flag| match letter {
        Some(letter) => {
            flag.get_short() == Some(letter)
                || (flag.get_all_short_aliases()).is_some_and(|it| it.contains(&letter))
        }
        None => {
            flag.get_long() == Some(name)
                || (flag.get_all_aliases()).is_some_and(|it| it.contains(&name))
        }
    })
}

fn takes_separate_value(grammar: &Command, name: &[u8]) -> bool {
    find_flag(grammar, &String::from_utf8_lossy(name))
        .is_some_and(|flag| flag.get_action().takes_values() && !flag.is_require_equals_set())
}

/// Whether `flag` is `l` or `L` with its value attached, and not a name such as `link-map`.
fn is_library_flag(grammar: &Command, flag: &[u8]) -> bool {
    let text = String::from_utf8_lossy(flag);
    let is_known = |name| find_flag(grammar, name).is_some();
    matches!(flag, [b'l' | b'L', _, ..])
        && is_known(&text[..1])
        && !text.split('=').next().is_some_and(is_known)
}
