//! The large inputs, their workloads and their profiles.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use relace_harness::process::succeed;
use tempfile::TempDir;

/// What clang writes in its working folder.
pub const OBJECT: &str = "workload.o";

const TRAINING_TESTS: &str =
    "test_re test_json test_struct test_functools test_float test_collections test_ast test_enum";
const MEASURING_TESTS: &str = "test_argparse test_dataclasses test_typing test_fractions \
     test_difflib test_pprint test_configparser";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Name {
    /// libLLVM, under clang.
    Llvm,
    /// CPython as one executable.
    Python,
    /// CPython's shared library.
    Libpython,
}

#[derive(Clone, Copy, Debug)]
pub enum Workload {
    Training,
    Measuring,
}

pub struct Subject {
    pub name: Name,
    pub title: &'static str,
    /// The file to rewrite.
    pub input: PathBuf,
    inputs: PathBuf,
}

impl Subject {
    pub fn new(name: Name, inputs: &Path) -> Result<Self> {
        let (title, file) = match name {
            Name::Llvm => ("libLLVM", "llvm/libLLVM.so.22.1"),
            Name::Python => ("python", "python/python"),
            Name::Libpython => ("libpython", "python/libpython3.11.so.1.0"),
        };
        let inputs = inputs
            .canonicalize()
            .context("no inputs; run `make bench`")?;
        Ok(Self {
            name,
            title,
            input: inputs.join(file),
            inputs,
        })
    }

    /// A new folder in `scratch` where the workloads run on a fresh copy of `file`.
    pub fn install(&self, file: &Path, scratch: &Path) -> Result<TempDir> {
        let folder = tempfile::tempdir_in(scratch)?;
        let copy = folder
            .path()
            .join(self.input.file_name().context("no name")?);
        succeed(
            Command::new("cp")
                .arg("--reflink=never")
                .arg(file)
                .arg(&copy),
        )?;
        if self.name != Name::Python {
            // The system has a library of the same name, on which every check would pass.
            let mut trace = self.command(folder.path(), Workload::Training);
            let loaded = succeed(trace.env("LD_TRACE_LOADED_OBJECTS", "1"))?.stdout;
            ensure!(
                String::from_utf8(loaded)?.contains(&copy.display().to_string()),
                "the workload does not load {}",
                copy.display()
            );
        }
        Ok(folder)
    }

    /// The command that runs `workload` on the copy that is installed in `folder`.
    pub fn command(&self, folder: &Path, workload: Workload) -> Command {
        let (bitcode, tests) = match workload {
            Workload::Training => ("llvm/train.bc", TRAINING_TESTS),
            Workload::Measuring => ("llvm/test.bc", MEASURING_TESTS),
        };
        let mut command = Command::new(match self.name {
            Name::Llvm => "clang-22".into(),
            Name::Python => folder.join("python"),
            Name::Libpython => self.inputs.join("python/python-shared"),
        });
        if self.name == Name::Llvm {
            command.args(["-O2", "-c", "-o", OBJECT]);
            command.arg(self.inputs.join(bitcode));
        } else {
            command.args(["-m", "test"]).args(tests.split_whitespace());
            command.env("PYTHONHOME", "/usr").env("PYTHONHASHSEED", "0");
        }
        command.env("LD_LIBRARY_PATH", folder).current_dir(folder);
        command
    }

    /// The profile of the training workload. It is made once, and kept with the inputs.
    pub fn profile(&self, scratch: &Path) -> Result<PathBuf> {
        let path = self.inputs.join(self.title).with_extension("fdata");
        if !path.exists() {
            println!("Profiling {}; this happens once.", self.title);
            let draft = path.with_extension("draft");
            fs::write(&draft, self.train(scratch)?)?;
            fs::rename(draft, &path)?;
        }
        Ok(path)
    }

    /// Runs the training workload on an instrumented copy, and returns the counts as fdata.
    fn train(&self, scratch: &Path) -> Result<Vec<u8>> {
        let counts = tempfile::tempdir_in(scratch)?;
        let instrumented = scratch.join("instrumented");
        succeed(
            Command::new("llvm-bolt-22")
                .arg(&self.input)
                .args(["-instrument", "-instrumentation-file-append-pid"])
                .arg("-instrumentation-file")
                .arg(counts.path().join("counts"))
                .arg("-o")
                .arg(&instrumented),
        )?;
        let folder = self.install(&instrumented, scratch)?;
        succeed(&mut self.command(folder.path(), Workload::Training))?;
        Ok(succeed(Command::new("merge-fdata-22").arg(counts.path()))?.stdout)
    }
}
