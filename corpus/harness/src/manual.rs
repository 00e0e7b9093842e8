//! Runs the commands in the README and in `docs/` as they are written.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::process::{command, command_within, succeed};
use crate::tools;

/// The top of the repository.
pub const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// The files that examples take for granted, made from those of `recipes/`.
const FURNISHING: &str = "cp recipes/app.c recipes/typical-input.txt .
    gcc -O2 -g -Wl,--emit-relocs,--build-id app.c -o app
    relace optimize app -o unused --keep-profile app.fdata -- {} typical-input.txt
    rm unused";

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

/// The README and the pages of `docs/`.
pub fn pages() -> Result<Vec<PathBuf>> {
    let mut pages = vec![Path::new(CHECKOUT).join("README.md")];
    for entry in fs::read_dir(Path::new(CHECKOUT).join("docs"))? {
        pages.push(entry?.path());
    }
    pages.retain(|page| page.extension().is_some_and(|it| it == "md"));
    pages.sort();
    Ok(pages)
}

/// The commands in the `sh` blocks of `page` that need at most `most`, and the others.
///
/// A block that opens with `sh checkout` uses what a build leaves.
pub fn commands(page: &str, most: Need) -> Result<(Vec<String>, Vec<String>)> {
    let (mut chosen, mut left) = (Vec::new(), Vec::new());
    let mut block = None;
    for line in page.replace("\\\n", " ").lines() {
        match (line.trim().strip_prefix("```"), block) {
            (Some(kind), None) => block = Some(kind_of_block(kind)),
            (Some(_), Some(_)) => block = None,
            (None, Some(Some(need))) if need <= most && Need::of(line) <= most => {
                chosen.push(line.to_owned());
            }
            (None, Some(Some(_))) => left.push(line.to_owned()),
            (None, _) => ensure!(!hides_command(line), "this belongs in an sh block: {line}"),
        }
    }
    Ok((chosen, left))
}

fn kind_of_block(kind: &str) -> Option<Need> {
    match kind {
        "sh" => Some(Need::Nothing),
        "sh checkout" => Some(Need::Checkout),
        _ => None,
    }
}

/// Whether `line` is an indented command, and no synopsis with a placeholder in capitals.
fn hides_command(line: &str) -> bool {
    let is_placeholder =
        |word: &str| word.len() > 2 && word.bytes().all(|it| it.is_ascii_uppercase());
    let mut words = line.split(|letter: char| !letter.is_ascii_alphabetic());
    line.starts_with("    relace ") && !words.any(is_placeholder)
}

/// Runs `commands` in `folder`, which holds `recipes/`, with the folder `bin` first on `PATH`.
pub fn run(commands: &[String], folder: &Path, bin: &Path) -> Result<()> {
    let mut path = bin.as_os_str().to_owned();
    path.extend([":".into(), tools::search_path()]);
    let mut furnish = command("sh");
    succeed(
        furnish
            .args(["-ec", FURNISHING])
            .env("PATH", &path)
            .current_dir(folder),
    )?;

    let script = format!(
        "trap 'echo \"failed: $BASH_COMMAND\" >&3' ERR; exec 3>&2 >log 2>&1\n{}",
        commands.join("\n")
    );
    let mut shell = command_within(24 * 3600, "bash");
    shell
        .args(["-ec", &script])
        .current_dir(folder)
        .env("PATH", path);
    // Examples that install something must not touch the user's own files.
    shell.env("CARGO_INSTALL_ROOT", folder.join("installed"));
    shell.env("XDG_DATA_HOME", folder.join("data"));
    shell.env_remove("CARGO_TARGET_DIR");
    succeed(&mut shell).map(drop).with_context(|| {
        let log = fs::read_to_string(folder.join("log")).unwrap_or_default();
        let skipped = log.lines().count().saturating_sub(10);
        Vec::from_iter(log.lines().skip(skipped)).join("\n")
    })
}
