//! Runs the commands of the README and the docs in a fresh clone, on a copy installed from it.

use std::fs;
use std::path::Path;

use anyhow::Result;
use relace_harness::manual::{self, CHECKOUT, Need};
use relace_harness::process::{command, command_within, succeed};

use crate::PATIENCE;

/// Returns the failures.
pub fn run(most: Need) -> Result<Vec<String>> {
    // Cargo takes a clone below the checkout for a part of its workspace.
    let folder = tempfile::tempdir()?;
    let [clone, root] = ["clone", "root"].map(|name| folder.path().join(name));
    succeed(command("git").args(["clone", CHECKOUT]).arg(&clone))?;
    let mut install = command_within(PATIENCE, "cargo");
    install.args(["install", "--locked", "--path", ".", "--root"]);
    succeed(install.arg(&root).current_dir(&clone))?;

    let mut failures = Vec::new();
    for page in manual::pages()? {
        let name = page.strip_prefix(Path::new(CHECKOUT))?.display();
        let (commands, left) = manual::commands(&fs::read_to_string(&page)?, most)?;
        let mut clean = command("git");
        succeed(
            clean
                .args(["clean", "-xdf", "--exclude=/target"])
                .current_dir(&clone),
        )?;
        let outcome = manual::run(&commands, &clone, &root.join("bin"));
        let word = if outcome.is_ok() { "ran" } else { "FAILED" };
        println!("{name:<28} {} lines {word}", commands.len());
        left.iter().for_each(|line| println!("  left out: {line}"));
        failures.extend(outcome.err().map(|error| format!("{name}: {error:#}")));
    }
    Ok(failures)
}
