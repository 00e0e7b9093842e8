//! CPython's static probes work in a debugger once rewritten.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use relace_harness::process::stdout_of;

use crate::rewrite::{Bench, Job, Tool};
use crate::subject::{Host, Subject};

const PROBE: &str = "python:gc__done";

pub fn count_hits(bench: &Bench, subject: &Subject) -> Result<()> {
    ensure!(
        subject.host == Host::Python,
        "`probes` needs a Python executable"
    );
    let expected = hits(bench, subject, &subject.input)?;
    println!("\nHits of {PROBE} in {}: {expected}", subject.title);
    for job in [Job::Worst, Job::InPlace] {
        let counted = hits(bench, subject, &bench.output(Tool::Relace, subject, job)?)?;
        println!("  after the {job:?} job: {counted}");
        ensure!(counted == expected, "the counts differ");
    }
    Ok(())
}

fn hits(bench: &Bench, subject: &Subject, file: &Path) -> Result<u64> {
    let folder = subject.install(file, &bench.scratch)?;
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch"]);
    let stop = format!("break -probe-stap {PROBE}");
    for step in [&stop, "ignore 1 1000000", "run", "info breakpoints"] {
        gdb.args(["-ex", step]);
    }
    gdb.arg("--args").arg(subject.copy_in(folder.path()));
    gdb.args([
        "-B",
        "-c",
        "import argparse, dataclasses, json, typing, unittest",
    ]);
    let said = stdout_of(gdb.env("PYTHONHOME", "/usr").env("PYTHONHASHSEED", "0"))?;
    let count = said
        .split("already hit ")
        .nth(1)
        .and_then(|it| it.split(' ').next());
    Ok(count.context("the probe was never hit")?.parse()?)
}
