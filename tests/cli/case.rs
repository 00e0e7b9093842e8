//! A corpus program, built in a folder of its own for one test.

use std::fs;
use std::io::{Write, stderr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use relace_harness::build::{Built, EXECUTABLE};
use relace_harness::elf::Elf;
use relace_harness::process::{SUCCESS, command, expect_exit, succeed};
use relace_harness::program::{self, Recipe};
use relace_harness::relace::{Function, Relace, Report, instrumenting};
use relace_harness::tools;

/// An ordinary position-independent executable, with debug information.
pub const PLAIN: &str = "file_kinds::bfd-pie";

pub struct Case {
    pub relace: Relace,
    pub recipe: Recipe,
    pub built: Built,
    /// The executable as it was linked.
    pub input: PathBuf,
    /// A folder that starts empty.
    pub folder: PathBuf,
    /// Where, in that folder, the rewritten executable goes.
    pub output: PathBuf,
}

/// Runs `test` on the corpus build `name`, or says which of its tools or of `extra_tools` is missing.
pub fn with_program(
    name: &str,
    extra_tools: &[&str],
    test: impl FnOnce(&Case) -> Result<()>,
) -> Result<()> {
    let recipe = program::recipe(name)?;
    if let Some(excuse) = tools::excuse([&recipe.tools()[..], extra_tools].concat()) {
        // Unlike `eprintln!`, this is not captured and hidden.
        return Ok(writeln!(stderr(), "skipping a test of {name}: {excuse}")?);
    }
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let built = Built::new(&recipe, &root.path().join("input"))?;
    let folder = root.path().join("output");
    fs::create_dir(&folder)?;
    test(&Case {
        relace: Relace::locate(option_env!("CARGO_BIN_EXE_relace"))?,
        input: built.folder.join(EXECUTABLE),
        output: folder.join(EXECUTABLE),
        recipe,
        built,
        folder,
    })
}

impl Case {
    /// The command line that rewrites the executable.
    pub fn command(&self) -> Command {
        self.relace.command(&self.input, &self.output)
    }

    /// Rewrites the executable, and checks that it still works.
    pub fn rewrite(&self, flags: &[&str]) -> Result<Report> {
        let report = self.relace.rewrite(&self.input, &self.output, flags)?;
        self.built.check_copy(&self.folder)?;
        Ok(report)
    }

    /// The entry in `report` for the symbol `name`.
    pub fn function<'a>(&self, report: &'a Report, name: &str) -> Result<&'a Function> {
        let input = Elf::read(&self.input)?;
        report.function_at(input.symbol(name).context("no such symbol")?.range.start)
    }

    /// The profile of one run of the executable, as fdata.
    pub fn profile(&self) -> Result<String> {
        let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let [copy, counts] = [EXECUTABLE, "counts"].map(|name| scratch.path().join(name));
        self.relace
            .rewrite(&self.input, &copy, &instrumenting(&counts))?;
        expect_exit(
            command(copy).env("LD_LIBRARY_PATH", &self.built.folder),
            SUCCESS,
        )?;
        self.relace.merge(&[counts])
    }

    /// Saves `profile` beside the input, and returns the flag that names it.
    pub fn data_flag(&self, profile: &str) -> Result<String> {
        let path = self.input.with_extension("fdata");
        fs::write(&path, profile)?;
        Ok(format!("-data={}", path.display()))
    }
}

/// The names in `folder`, sorted.
pub fn listing(folder: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// Runs `command`, which must succeed, and returns all that it printed on either stream.
pub fn messages(command: &mut Command) -> Result<String> {
    let output = succeed(command)?;
    Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
}

/// Runs `command`, which must fail with one line that holds `cause`, whatever its case.
pub fn expect_refusal(command: &mut Command, cause: &str) -> Result<()> {
    let output = command.output()?;
    let message = String::from_utf8(output.stderr)?;
    ensure!(
        matches!(output.status.code(), Some(1..=99))
            && message.lines().count() == 1
            && message.to_lowercase().contains(&cause.to_lowercase()),
        "expected one error about {cause:?}, but got {}:\n{message}",
        output.status
    );
    Ok(())
}
