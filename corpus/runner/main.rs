//! The corpus: one test for each build of each program in `corpus/programs/`.
//!
//! A test builds its program, rewrites it in every layout, runs each result, and proves that
//! the new code ran. A failed test leaves its files in `target/tmp/corpus/`.

mod layout;
mod rewritten;

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, Trial};
use relace_harness::build::Built;
use relace_harness::program::{self, Recipe};
use relace_harness::relace::Relace;
use relace_harness::tools;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::layout::Layout;
use crate::rewritten::Rewritten;

fn main() -> Result<ExitCode> {
    // Thousands of programs are about to die by SIGTRAP.
    let nothing = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    setrlimit(Resource::Core, nothing)?;

    let seeds = env::var("CORPUS_SEEDS").map_or(Ok(1), |seeds| seeds.parse())?;
    let trials = program::all_recipes()?.into_iter().map(|recipe| {
        let excuse = tools::excuse(recipe.tools());
        if let Some(excuse) = &excuse {
            eprintln!("skipping {}: {excuse}", recipe.name);
        }
        let name = recipe.name.clone();
        let run = move || test(&recipe, seeds).map_err(|error| format!("{error:#}").into());
        Trial::test(name, run).with_ignored_flag(excuse.is_some())
    });
    Ok(libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code())
}

fn test(recipe: &Recipe, seeds: u64) -> Result<()> {
    let relace = Relace::locate(option_env!("CARGO_BIN_EXE_relace"))?;
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("corpus");
    let folder = folder.join(recipe.name.replace("::", "."));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let built = Built::new(recipe, &folder.join("input"))?;

    // Which layouts fail says much about the cause, so try them all.
    let mut failures = Vec::new();
    for layout in Layout::all(seeds) {
        let output = folder.join(layout.to_string());
        let rewritten = Rewritten::new(&relace, recipe, &built, layout, &output);
        if let Err(error) = rewritten.and_then(|rewritten| rewritten.check()) {
            failures.push(format!("[{layout}] {error:#}"));
        }
    }
    ensure!(
        failures.is_empty(),
        "{}\nThe files are in {}",
        failures.join("\n"),
        folder.display()
    );
    Ok(fs::remove_dir_all(folder)?)
}
