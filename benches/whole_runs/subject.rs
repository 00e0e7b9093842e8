//! The large inputs and their workloads.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use relace_harness::process::{stdout_of, succeed};
use tempfile::TempDir;

/// What a compiler writes in its working folder.
pub const OBJECT: &str = "workload.o";

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/workloads");
const TRAINING_TESTS: &str =
    "test_re test_json test_struct test_functools test_float test_collections test_ast test_enum";
const MEASURING_TESTS: &str = "test_argparse test_dataclasses test_typing test_fractions \
     test_difflib test_pprint test_configparser";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Name {
    /// libLLVM, under clang.
    Llvm,
    /// libLLVM with seven more copies of its code, under clang.
    Million,
    /// CPython as one executable.
    Python,
    /// CPython's shared library.
    Libpython,
    /// Debian's stripped libLLVM.
    StockLlvm,
    /// Debian's stripped cc1plus, under g++.
    StockCc1plus,
    /// Debian's stripped python3.11.
    StockPython,
}

/// What runs the workloads.
#[derive(Clone, Copy, PartialEq)]
pub enum Host {
    Clang,
    Gcc,
    Python,
    SharedPython,
}

#[derive(Clone, Copy, Debug)]
pub enum Workload {
    Training,
    Measuring,
}

pub struct Subject {
    pub name: Name,
    pub title: &'static str,
    pub host: Host,
    /// The file to rewrite.
    pub input: PathBuf,
    /// Whether that file is stripped, which llvm-bolt refuses.
    pub is_stock: bool,
    inputs: PathBuf,
}

/// Makes one of the inputs that are too costly to make before a part needs them.
pub fn make_input(inputs: &Path, name: &str) -> Result<()> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/make-inputs");
    let status = Command::new(script).arg(inputs).arg(name).status()?;
    ensure!(status.success(), "cannot make the input {name}");
    Ok(())
}

impl Subject {
    pub fn new(name: Name, inputs: &Path) -> Result<Self> {
        let (title, host, file) = match name {
            Name::Llvm => ("libLLVM", Host::Clang, "llvm/libLLVM.so.22.1"),
            Name::Million => ("million", Host::Clang, "million/libLLVM.so.22.1"),
            Name::Python => ("python", Host::Python, "python/python"),
            Name::Libpython => (
                "libpython",
                Host::SharedPython,
                "python/libpython3.11.so.1.0",
            ),
            Name::StockLlvm => (
                "stock-libLLVM",
                Host::Clang,
                "/usr/lib/x86_64-linux-gnu/libLLVM.so.22.1",
            ),
            Name::StockCc1plus => (
                "stock-cc1plus",
                Host::Gcc,
                "/usr/lib/gcc/x86_64-linux-gnu/12/cc1plus",
            ),
            Name::StockPython => ("stock-python", Host::Python, "/usr/bin/python3.11"),
        };
        let inputs = inputs
            .canonicalize()
            .context("no inputs; run `make bench`")?;
        if name == Name::Million {
            make_input(&inputs, "million")?;
        }
        Ok(Self {
            name,
            title,
            host,
            input: inputs.join(file),
            is_stock: Path::new(file).is_absolute(),
            inputs,
        })
    }

    pub fn is_compiler(&self) -> bool {
        matches!(self.host, Host::Clang | Host::Gcc)
    }

    /// Where the file is, once it is installed in `folder`.
    pub fn copy_in(&self, folder: &Path) -> PathBuf {
        folder.join(self.input.file_name().unwrap_or_default())
    }

    /// A new folder in `scratch` where the workloads run on a fresh copy of `file`.
    pub fn install(&self, file: &Path, scratch: &Path) -> Result<TempDir> {
        let folder = tempfile::tempdir_in(scratch)?;
        let copy = self.copy_in(folder.path());
        succeed(
            Command::new("cp")
                .arg("--reflink=never")
                .arg(file)
                .arg(&copy),
        )?;

        // The system has a file of the same name, on which every check would pass.
        let mut query = self.command(folder.path(), Workload::Training);
        match self.host {
            Host::Python => return Ok(folder),
            Host::Gcc => query.arg("-print-prog-name=cc1plus"),
            Host::Clang | Host::SharedPython => query.env("LD_TRACE_LOADED_OBJECTS", "1"),
        };
        ensure!(
            stdout_of(&mut query)?.contains(&copy.display().to_string()),
            "the workload does not use {}",
            copy.display()
        );
        Ok(folder)
    }

    /// The command that runs `workload` on the copy that is installed in `folder`.
    pub fn command(&self, folder: &Path, workload: Workload) -> Command {
        let (source, tests) = match workload {
            Workload::Training => ("train", TRAINING_TESTS),
            Workload::Measuring => ("test", MEASURING_TESTS),
        };
        let mut command = Command::new(match self.host {
            Host::Clang => "clang-22".into(),
            Host::Gcc => "g++-12".into(),
            Host::Python => self.copy_in(folder),
            Host::SharedPython => self.inputs.join("python/python-shared"),
        });
        match self.host {
            Host::Clang => command.arg(self.inputs.join(format!("llvm/{source}.bc"))),
            Host::Gcc => command
                .arg("-B")
                .arg(folder)
                .arg(format!("{SOURCES}/{source}.cpp")),
            Host::Python | Host::SharedPython => {
                command.args(["-m", "test"]).args(tests.split_whitespace());
                command.env("PYTHONHOME", "/usr").env("PYTHONHASHSEED", "0")
            }
        };
        if self.is_compiler() {
            command.args(["-O2", "-c", "-o", OBJECT]);
        }
        command.env("LD_LIBRARY_PATH", folder).current_dir(folder);
        command
    }
}
