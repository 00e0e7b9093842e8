//! A corpus program, built in a folder of its own for one test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use relace_harness::build::{Built, EXECUTABLE};
use relace_harness::elf::Elf;
use relace_harness::process::{SUCCESS, command, expect_exit};
use relace_harness::program::{self, Recipe};
use relace_harness::relace::{Function, Relace, Report, instrumenting};

use super::{Builds, at_empty_desk};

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
    static BUILDS: Builds<Built> = Builds::new();
    let recipe = program::recipe(name)?;
    at_empty_desk(&[&recipe.tools()[..], extra_tools].concat(), |desk| {
        let [inputs, folder] = ["input", "output"].map(|name| desk.path(name));
        fs::create_dir(&inputs)?;
        fs::create_dir(&folder)?;
        let mut built = BUILDS.make(name, &inputs, || Built::new(&recipe, &inputs))?;
        built.folder = inputs;
        test(&Case {
            relace: desk.relace.clone(),
            input: built.folder.join(EXECUTABLE),
            output: folder.join(EXECUTABLE),
            recipe: recipe.clone(),
            built,
            folder,
        })
    })
}

impl Case {
    /// The command line that rewrites the executable.
    pub fn command(&self) -> Command {
        self.relace.command(&self.input, &self.output)
    }

    /// The command line that has `wrapper` start the rewrite of `input`.
    pub fn command_under(&self, wrapper: &[&str], input: &Path) -> Command {
        let mut command = command(wrapper[0]);
        command.args(&wrapper[1..]).arg(&self.relace.path);
        command.arg(input).arg("-o").arg(&self.output);
        command
    }

    /// Rewrites the executable, and checks that it still works.
    pub fn rewrite(&self, flags: &[&str]) -> Result<Report> {
        let report = self.relace.rewrite(&self.input, &self.output, flags)?;
        self.built.check_copy(&self.folder)?;
        Ok(report)
    }

    /// The entry in `report` for the symbol `name`.
    pub fn function<'a>(&self, report: &'a Report, name: &str) -> Result<&'a Function> {
        report.function_at(Elf::read(&self.input)?.address(name)?)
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
