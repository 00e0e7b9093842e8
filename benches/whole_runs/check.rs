//! The large inputs still do their work once rewritten.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use relace_harness::process::succeed;
use relace_harness::relace::Report;

use crate::rewrite::{Bench, Job, Tool};
use crate::subject::{Name, OBJECT, Subject, Workload};

const INTERPRETER_LOOP: &str = "_PyEval_EvalFrameDefault";
const LEAST_PERCENT_MOVED: f64 = 99.0;

pub fn run(bench: &Bench, subject: &Subject) -> Result<()> {
    println!("\nWorkloads on {}", subject.title);
    let worst = bench.output_path(Tool::Relace, subject, Job::Worst);
    let flags = bench.flags(subject, Job::Worst)?;
    let report = bench.relace.rewrite(&subject.input, &worst, &flags)?;

    if subject.name == Name::Llvm {
        let expected = objects(bench, subject, &subject.input)?;
        for job in [Job::Hot, Job::Worst] {
            let output = bench.output(Tool::Relace, subject, job)?;
            ensure!(
                objects(bench, subject, &output)? == expected,
                "{job:?} layout: clang wrote other objects"
            );
            println!("  {job:?} layout: clang writes identical objects");
        }
    } else {
        let folder = subject.install(&worst, &bench.scratch)?;
        for workload in [Workload::Training, Workload::Measuring] {
            succeed(&mut subject.command(folder.path(), workload))?;
            println!("  Worst layout: the {workload:?} workload passes");
        }
    }
    check_share_moved(subject, &report)
}

/// What clang writes for each workload when `library` is its libLLVM.
fn objects(bench: &Bench, subject: &Subject, library: &Path) -> Result<Vec<Vec<u8>>> {
    let folder = subject.install(library, &bench.scratch)?;
    let compile = |workload| {
        succeed(&mut subject.command(folder.path(), workload))?;
        Ok(fs::read(folder.path().join(OBJECT))?)
    };
    let workloads = [Workload::Training, Workload::Measuring];
    workloads.into_iter().map(compile).collect()
}

/// Passing proves little if the hard parts stayed where they were.
fn check_share_moved(subject: &Subject, report: &Report) -> Result<()> {
    let percent = 100.0 * report.moved.bytes as f64 / report.total.bytes as f64;
    println!("  Worst layout: {percent:.2}% of the code moved");
    ensure!(percent >= LEAST_PERCENT_MOVED, "too little code moved");
    if subject.name != Name::Llvm {
        let mut functions = report.functions.iter();
        let function = functions.find(|function| function.name == INTERPRETER_LOOP);
        let address = function.and_then(|function| function.output_address);
        address.with_context(|| format!("{INTERPRETER_LOOP} did not move"))?;
    }
    Ok(())
}
