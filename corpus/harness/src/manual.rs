//! Runs the commands in the README and in `docs/` as they are written.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use crate::process::{command_within, succeed};
use crate::tools;

/// The top of the repository.
pub const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// The page, and the section of it, whose commands make the files that all pages take for granted.
const EXAMPLE_PAGE: &str = "docs/guide/getting-started.md";
const EXAMPLE_HEADING: &str = "The example program";

/// What `make` and the tests set for themselves, and a user's shell does not have.
const OUR_VARIABLES: [&str; 6] = [
    "CARGO_TARGET_DIR",
    "MAKEFLAGS",
    "MAKELEVEL",
    "MFLAGS",
    "RELACE",
    "SWEEP",
];

/// What a command needs, in rising order.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Need {
    /// Only Relace and the example program.
    Nothing,
    /// A checkout to build in, and minutes.
    Checkout,
    /// Up to hours: the project's own tests and benchmarks.
    Hours,
}

impl Need {
    fn of(command: &str) -> Self {
        let mut words = (command.split_whitespace()).skip_while(|word| word.contains('='));
        match (words.next(), words.next()) {
            (Some("make"), Some("-C")) => Self::Nothing,
            (Some("make"), Some("demo" | "build")) => Self::Checkout,
            (Some("make"), _) | (Some("cargo"), Some("test" | "bench")) => Self::Hours,
            (Some("cargo"), _) => Self::Checkout,
            _ => Self::Nothing,
        }
    }
}

/// The README and every page below `docs/`, as paths relative to `checkout`.
pub fn pages(checkout: &Path) -> Result<Vec<PathBuf>> {
    let mut pages = vec![PathBuf::from("README.md")];
    for entry in WalkDir::new(checkout.join("docs")) {
        pages.push(entry?.path().strip_prefix(checkout)?.to_owned());
    }
    pages.retain(|page| page.extension().is_some_and(|it| it == "md"));
    pages.sort();
    Ok(pages)
}

/// Returns the lines in the `sh` blocks of `page` that need at most `most`, and then the others.
/// Fails if the page has a command outside such a block, where no test would run it.
pub fn commands(page: &str, most: Need) -> Result<(Vec<String>, Vec<String>)> {
    let (mut chosen, mut left) = (Vec::new(), Vec::new());
    let mut block = None;
    let page = page.replace("\\\n", " ");
    for line in page.lines() {
        match (line.trim().strip_prefix("```"), block) {
            (Some(kind), None) => block = Some(kind),
            (Some(_), Some(_)) => block = None,
            (None, Some("sh")) if Need::of(line) <= most => chosen.push(line.to_owned()),
            (None, Some("sh")) => left.push(line.to_owned()),
            (None, _) => ensure!(!hides_command(line), "this belongs in an sh block: {line}"),
        }
    }
    Ok((chosen, left))
}

/// Whether `line` is an indented command. A synopsis is told apart by its placeholders in capitals.
fn hides_command(line: &str) -> bool {
    let is_placeholder =
        |word: &str| word.len() > 2 && word.bytes().all(|it| it.is_ascii_uppercase());
    let mut words = line.split(|letter: char| !letter.is_ascii_alphabetic());
    line.starts_with("    relace ") && !words.any(is_placeholder)
}

/// A shell in `folder` that stops at the first failure, even in a pipeline.
pub fn shell(script: &str, folder: &Path) -> Command {
    let mut shell = command_within(24 * 3600, "bash");
    shell
        .args(["-o", "pipefail", "-ec", script])
        .current_dir(folder);
    for variable in OUR_VARIABLES {
        shell.env_remove(variable);
    }
    shell
}

/// The commands that build and train the example program, from the docs in `folder`.
fn example_commands(folder: &Path) -> Result<Vec<String>> {
    let page = fs::read_to_string(folder.join(EXAMPLE_PAGE))?;
    let section = (page
        .split("\n## ")
        .find(|it| it.starts_with(EXAMPLE_HEADING)))
    .with_context(|| format!("{EXAMPLE_PAGE} has no section \"{EXAMPLE_HEADING}\""))?;
    Ok(commands(section, Need::Nothing)?.0)
}

/// Makes the example program in `folder`, which holds `docs/` and `recipes/`, and runs `commands`
/// there. The folder `bin` comes first on `PATH`.
pub fn run(commands: &[String], folder: &Path, bin: &Path) -> Result<()> {
    let example = example_commands(folder)?;
    let script = format!(
        "trap 'echo \"failed: $BASH_COMMAND\" >&3' ERR; exec 3>&2 >log 2>&1\n{}",
        [&example, commands].concat().join("\n")
    );
    let mut shell = shell(&script, folder);
    shell.env("PATH", tools::search_path_after(bin));
    // Examples that install something must not touch the user's own files.
    shell.env("CARGO_INSTALL_ROOT", folder.join("installed"));
    shell.env("XDG_DATA_HOME", folder.join("data"));
    succeed(&mut shell).map(drop).with_context(|| {
        let log = fs::read_to_string(folder.join("log")).unwrap_or_default();
        let skipped = log.lines().count().saturating_sub(10);
        Vec::from_iter(log.lines().skip(skipped)).join("\n")
    })
}
