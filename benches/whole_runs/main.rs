//! Whole runs of `relace` beside `llvm-bolt`, as separate processes. `make bench` runs this.

mod check;
mod measure;
mod rewrite;
mod speed;
mod subject;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use relace_harness::relace::Relace;

use crate::rewrite::Bench;
use crate::subject::{Name, Subject};

#[derive(Parser)]
struct Arguments {
    /// What to run. By default, everything.
    parts: Vec<Part>,
    /// What to run it on. By default, libLLVM; `check` takes both Python builds too.
    #[arg(long, value_delimiter = ',')]
    on: Vec<Name>,
    /// The folder that `corpus/make-inputs` filled.
    #[arg(long, default_value = "target/inputs")]
    inputs: PathBuf,
    /// How often Relace does each job, and how many pairs each comparison of speed runs.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Time and memory of the hot job, beside llvm-bolt.
    Hot,
    /// Time and memory of the full job, beside llvm-bolt.
    Full,
    /// The workloads give the same results on the hot and worst layouts.
    Check,
    /// Speed of the output, against the input and llvm-bolt's output.
    Speed,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if !arguments.bench {
        println!("Whole runs take many minutes and gigabytes; `make bench` starts them.");
        return Ok(());
    }
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let bench = Bench {
        relace: Relace::locate(option_env!("CARGO_BIN_EXE_relace"))?,
        scratch: scratch.path().to_owned(),
        rounds: arguments.rounds,
    };
    let parts = match &arguments.parts[..] {
        [] => Part::value_variants(),
        parts => parts,
    };
    for part in parts {
        let names = match (&arguments.on[..], part) {
            ([], Part::Check) => Name::value_variants(),
            ([], _) => &[Name::Llvm],
            (names, _) => names,
        };
        for &name in names {
            let subject = Subject::new(name, &arguments.inputs)?;
            match part {
                Part::Hot => bench.compare(&subject, rewrite::Job::Hot)?,
                Part::Full => bench.compare(&subject, rewrite::Job::Full)?,
                Part::Check => check::run(&bench, &subject)?,
                Part::Speed => speed::run(&bench, &subject)?,
            }
        }
    }
    Ok(())
}
