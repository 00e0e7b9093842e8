//! Does each job of the script `work` twice: with copies of its files, and with them rewritten.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use relace_harness::process::{command_within, stdout_of, succeed};
use relace_harness::relace::{ALL_PASSES, Relace, WORST_LAYOUT, instrumenting};

use crate::PATIENCE;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/work");

/// Returns the failures. The results of a job that failed stay in `scratch`.
pub fn run(
    relace: &Relace,
    names: &[String],
    python_tests: &[String],
    scratch: &Path,
) -> Result<Vec<String>> {
    let all = stdout_of(script().arg("list"))?;
    let names: Vec<&str> = match names {
        [] => all.split_whitespace().collect(),
        names => names.iter().map(String::as_str).collect(),
    };
    let mut failures = Vec::new();
    println!();
    for name in names {
        ensure!(
            all.split_whitespace().any(|it| it == name),
            "no work is called {name}"
        );
        let (folder, start) = (scratch.join(name), Instant::now());
        match compare(relace, name, python_tests, &folder) {
            Ok(lines) => {
                let seconds = start.elapsed().as_secs();
                println!("{name:<20} the same {lines} lines of results ({seconds} s)");
                fs::remove_dir_all(folder)?;
            }
            Err(error) => {
                println!("{name:<20} FAILED");
                failures.push(format!(
                    "{name}: {error:#}\nThe files are in {}",
                    folder.display()
                ));
            }
        }
    }
    Ok(failures)
}

fn script() -> Command {
    command_within(PATIENCE, SCRIPT)
}

fn compare(relace: &Relace, name: &str, python_tests: &[String], folder: &Path) -> Result<usize> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    // Both runs see the same paths, which some programs put in their output.
    let [stage, working, counts] = ["stage", "working", "counts"].map(|it| folder.join(it));
    fs::create_dir_all(&stage)?;
    let work = |side: &str| -> Result<String> {
        fs::create_dir(&working)?;
        let mut script = script();
        script.args(["run", name]).arg(&stage).args(python_tests);
        let results = stdout_of(script.current_dir(&working)).with_context(|| side.to_owned())?;
        fs::write(folder.join(side), &results)?;
        fs::remove_dir_all(&working)?;
        Ok(results)
    };

    let mut files = Vec::new();
    for original in stdout_of(script().args(["files", name]))?.lines() {
        let copy = stage.join(Path::new(original).file_name().context("no name")?);
        fs::copy(original, &copy).with_context(|| original.to_owned())?;
        files.push(copy);
    }
    let expected = work("original")?;
    ensure!(!expected.is_empty(), "the originals gave no result");

    let is_instrumented = name.ends_with("_instrumented");
    let flags = if is_instrumented {
        instrumenting(&counts)
    } else {
        WORST_LAYOUT
            .iter()
            .chain(ALL_PASSES)
            .map(|&flag| flag.into())
            .collect()
    };
    for file in files {
        let mut rewrite = command_within(PATIENCE, &relace.path);
        succeed(
            rewrite
                .arg(&file)
                .arg("-o")
                .arg(&file)
                .arg("--verify")
                .args(&flags),
        )?;
    }
    ensure!(work("rewritten")? == expected, "the results differ");
    ensure!(
        !is_instrumented || !relace.merge(&[counts])?.is_empty(),
        "nothing was counted"
    );
    Ok(expected.lines().count())
}
