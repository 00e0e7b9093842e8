//! Runs the commands of the README and the docs in a fresh clone, on a copy installed from it.

use std::fs;

use anyhow::Result;
use relace_harness::manual::{self, CHECKOUT, Need};
use relace_harness::process::{command, succeed};

/// Runs the commands that need at most `most`, and returns the failures. If there are any, the clone
/// is kept for inspection.
pub fn run(most: Need) -> Result<Vec<String>> {
    // Cargo takes a clone below the checkout for a part of its workspace.
    let folder = tempfile::tempdir()?;
    let [clone, bin] = ["clone", "root/bin"].map(|name| folder.path().join(name));
    succeed(command("git").args(["clone", CHECKOUT]).arg(&clone))?;
    println!("\nInstalling from {}", clone.display());
    // This builds in the clone's `target/`, so the commands of the pages find their build done.
    let install = "cargo install --locked --path . --root ../root";
    succeed(&mut manual::shell(install, &clone))?;

    let mut failures = Vec::new();
    for page in manual::pages(&clone)? {
        let name = page.display();
        let (commands, left) = manual::commands(&fs::read_to_string(clone.join(&page))?, most)?;
        succeed(&mut manual::shell(
            "git clean -xdf --exclude=/target",
            &clone,
        ))?;
        let outcome = manual::run(&commands, &clone, &bin);
        let word = if outcome.is_ok() { "ran" } else { "FAILED" };
        println!("{name:<36} {} lines {word}", commands.len());
        left.iter().for_each(|line| println!("  left out: {line}"));
        failures.extend(outcome.err().map(|error| format!("{name}: {error:#}")));
    }
    if !failures.is_empty() {
        failures.push(format!("The clone is in {}", folder.keep().display()));
    }
    Ok(failures)
}
