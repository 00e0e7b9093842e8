//! The large inputs still do their work once rewritten.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use relace_harness::process::succeed;
use relace_harness::relace::{Function, Report};

use crate::rewrite::{Bench, Job, Tool};
use crate::subject::{OBJECT, Subject, Workload};

const INTERPRETER_LOOP: &str = "_PyEval_EvalFrameDefault";
const LEAST_PERCENT_MOVED: f64 = 99.0;

/// Passing proves little if the hard parts stayed where they were, so this checks both.
pub fn worst_layout(bench: &Bench, subject: &Subject) -> Result<()> {
    let report = bench.report(subject, Job::Worst)?;
    workloads(bench, subject, Job::Worst)?;
    let percent = 100.0 * report.moved.bytes as f64 / report.total.bytes as f64;
    println!("  {percent:.2}% of the code moved");
    ensure!(percent >= LEAST_PERCENT_MOVED, "too little code moved");
    if !subject.is_compiler() {
        moved_interpreter(&report)?;
    }
    Ok(())
}

/// Instruments, trains, merges and optimises, as CPython's build does.
pub fn hot_layout(bench: &Bench, subject: &Subject) -> Result<()> {
    let report = bench.report(subject, Job::Hot)?;
    workloads(bench, subject, Job::Hot)?;
    println!(
        "  {} functions have counts and moved",
        report.moved.functions
    );
    if !subject.is_compiler() {
        let count = moved_interpreter(&report)?.count;
        println!("  {INTERPRETER_LOOP} was entered {count} times");
        ensure!(count > 0, "{INTERPRETER_LOOP} has no counts");
    }
    Ok(())
}

pub fn workloads(bench: &Bench, subject: &Subject, job: Job) -> Result<()> {
    println!("\nWorkloads on {} after the {job:?} job", subject.title);
    let objects = run(bench, subject, &bench.output(Tool::Relace, subject, job)?)?;
    println!("  Both pass");
    if subject.is_compiler() {
        ensure!(
            objects == run(bench, subject, &subject.input)?,
            "the objects differ"
        );
        println!("  The objects are identical");
    }
    Ok(())
}

/// Runs both workloads on `file`, and returns what a compiler wrote.
fn run(bench: &Bench, subject: &Subject, file: &Path) -> Result<Vec<Vec<u8>>> {
    let folder = subject.install(file, &bench.scratch)?;
    let mut objects = Vec::new();
    for workload in [Workload::Training, Workload::Measuring] {
        succeed(&mut subject.command(folder.path(), workload))?;
        if subject.is_compiler() {
            objects.push(fs::read(folder.path().join(OBJECT))?);
        }
    }
    Ok(objects)
}

fn moved_interpreter(report: &Report) -> Result<&Function> {
    let function = report
        .functions
        .iter()
        .find(|it| it.name == INTERPRETER_LOOP);
    let function = function.filter(|function| function.output_address.is_some());
    function.with_context(|| format!("{INTERPRETER_LOOP} did not move"))
}
