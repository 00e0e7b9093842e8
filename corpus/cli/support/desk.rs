//! A folder for one test, in which it runs command lines.

use std::fs;
use std::io::{Write, stderr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result};
use relace_harness::process::{command, stdout_of, succeed};
use relace_harness::relace::{Function, Relace, Report};
use relace_harness::tools;

use super::Builds;

/// Rounds of `spin` that take long enough for thousands of samples.
pub const LONG_RUN: &str = "200000000";

pub struct Desk {
    pub folder: PathBuf,
    pub relace: Relace,
}

/// Runs `test` in a new folder, which stays if it returns an error; or says which tool is missing.
pub fn at_empty_desk(tools: &[&str], test: impl FnOnce(&Desk) -> Result<()>) -> Result<()> {
    if let Some(excuse) = tools::excuse([&["gcc"], tools].concat()) {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        // Unlike `eprintln!`, this is not captured and hidden.
        return Ok(writeln!(stderr(), "skipping {test}: {excuse}")?);
    }
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let desk = Desk {
        folder: root.path().to_owned(),
        relace: Relace::locate(option_env!("CARGO_BIN_EXE_relace"))?,
    };
    fs::create_dir(desk.path("tmp"))?;
    test(&desk).with_context(|| format!("in {}", root.keep().display()))
}

/// The same in a folder that holds `lopsided.c`, and the program `app` that is built from it.
pub fn at_desk(tools: &[&str], test: impl FnOnce(&Desk) -> Result<()>) -> Result<()> {
    static BUILDS: Builds<()> = Builds::new();
    at_empty_desk(tools, |desk| {
        desk.write("lopsided.c", include_str!("lopsided.c"))?;
        BUILDS.make("app", &desk.folder, || desk.build("-o app"))?;
        test(desk)
    })
}

impl Desk {
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.path(name), content)?)
    }

    pub fn read(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.path(name))?)
    }

    /// A command line in a shell's quoting, to be run in the folder with `tmp` as its `TMPDIR`.
    pub fn command(&self, line: &str) -> Command {
        let words = shlex::split(line).expect("the line is well quoted");
        let mut command = match words[0].as_str() {
            "relace" => command(&self.relace.path),
            program => command(program),
        };
        command.args(&words[1..]).current_dir(&self.folder);
        command.env("TMPDIR", self.path("tmp"));
        command
    }

    /// Runs a command line, which must succeed, and returns its standard output.
    pub fn run(&self, line: &str) -> Result<String> {
        stdout_of(&mut self.command(line))
    }

    /// Runs a shell script, all of which must succeed.
    pub fn shell(&self, script: &str) -> Result<()> {
        succeed(self.command("sh -ec").arg(script)).map(drop)
    }

    /// Leaves the counts of a run of `program` in the file `counts`.
    pub fn train(&self, program: &str) -> Result<()> {
        self.run(&format!(
            "relace {program} -o counting -instrument -instrumentation-file=counts"
        ))?;
        self.run("./counting").map(drop)
    }

    /// Compiles `lopsided.c`.
    pub fn build(&self, flags: &str) -> Result<()> {
        let line = format!("gcc -O2 -Wl,--emit-relocs,--build-id lopsided.c {flags}");
        self.run(&line).map(drop)
    }

    /// What `report.json` says of a function.
    pub fn reported(&self, name: &str) -> Result<Function> {
        let report = Report::read(&self.path("report.json"))?;
        let found = report.functions.into_iter().find(|it| it.name == name);
        found.with_context(|| format!("the report has no {name}"))
    }
}
