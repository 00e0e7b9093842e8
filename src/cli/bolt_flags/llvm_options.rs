//! The options of the LLVM libraries that BOLT's tools are linked with, which those tools accept
//! too.
//!
//! There are over a thousand, and none concerns Relace. They are taken out of the command line
//! before clap sees it, so that they are neither suggested nor completed.

use std::ffi::OsString;

use clap::Command;

use crate::cli::normalise::find_flag;

/// A name on each line, as of LLVM 22. `=` follows those that need a value.
pub(super) const LIST: &str = include_str!("llvm_options.txt");

/// Removes the options that `command` does not know and LLVM does. Returns a note on each.
pub(in crate::cli) fn remove(arguments: &mut Vec<OsString>, command: &Command) -> Vec<String> {
    let (mut notes, mut index) = (Vec::new(), 0);
    while let Some(word) = arguments.get(index).filter(|&word| word != "--") {
        match recognise(&word.to_string_lossy(), command) {
            // A value that is missing is left for the parser to complain of.
            Some((name, words)) if index + words <= arguments.len() => {
                notes.push(format!(
                    "-{name} has no effect: it is an option of LLVM's libraries, which are not used"
                ));
                arguments.drain(index..index + words);
            }
            _ => index += 1,
        }
    }
    notes
}

/// If `word` is such an option, returns its name and how many arguments it spans with its value.
fn recognise(word: &str, command: &Command) -> Option<(&'static str, usize)> {
    let flag = word.strip_prefix("--").or(word.strip_prefix('-'))?;
    let name = flag.split('=').next()?;
    if find_flag(command, name).is_some() {
        return None;
    }
    let entry = LIST.lines().find(|it| it.trim_end_matches('=') == name)?;
    let has_separate_value = entry.ends_with('=') && !flag.contains('=');
    Some((&entry[..name.len()], 1 + usize::from(has_separate_value)))
}
