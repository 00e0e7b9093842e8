//! The jobs whose figures come from `relace bench`, which also leaves them as JSON and SVG.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::check;
use crate::rewrite::{Bench, Job, Tool};
use crate::subject::Subject;

const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../bench");

/// The slow peer runs once.
pub fn beside_peer(bench: &Bench, subject: &Subject, job: Job) -> Result<()> {
    measure(bench, subject, job, bench.has_peer(subject)).map(drop)
}

/// The full job on `million`, against that on `llvm`. The peer would need over 70 GB.
pub fn scale(bench: &Bench, million: &Subject, llvm: &Subject) -> Result<()> {
    let small = measure(bench, llvm, Job::Full, false)?;
    let large = measure(bench, million, Job::Full, false)?;
    let number = |json: &Value, pointer: &str| json.pointer(pointer).and_then(Value::as_f64);
    let ratio = |pointer| Some(number(&large, pointer)? / number(&small, pointer)?);
    println!(
        "\n  {:.2} times the functions of {} take {:.2} times as long",
        ratio("/floor/functions").context("no count")?,
        llvm.title,
        ratio("/relace/wall_seconds/median").context("no time")?
    );
    check::workloads(bench, million, Job::Full)
}

fn measure(bench: &Bench, subject: &Subject, job: Job, with_peer: bool) -> Result<Value> {
    println!("\n{job:?} job on {}", subject.title);
    let mut command = Command::new(&bench.relace.path);
    command.arg("bench").arg(&subject.input);
    bench.add_flags(&mut command, Tool::Relace, subject, job)?;
    record(
        bench,
        command,
        &format!("{}-{job:?}", subject.title),
        with_peer,
    )
}

/// Completes and runs `command`, which is `relace bench` with an input and its flags.
pub fn record(bench: &Bench, mut command: Command, title: &str, with_peer: bool) -> Result<Value> {
    let alone = if with_peer { "" } else { "-alone" };
    let name = format!("{title}{alone}").to_lowercase();
    let [json, plot] = ["json", "svg"].map(|it| Path::new(FOLDER).join(format!("{name}.{it}")));
    fs::create_dir_all(FOLDER)?;
    command.arg(format!("--rounds={}", bench.rounds));
    if with_peer {
        command.args(["--peer=llvm-bolt-22", "--peer-rounds=1"]);
    }
    if json.exists() {
        command.arg("--compare").arg(&json);
    }
    command.arg("--report").arg(&json).arg("--plot").arg(plot);
    ensure!(
        command.env("TMPDIR", &bench.scratch).status()?.success(),
        "relace bench failed"
    );
    Ok(serde_json::from_slice(&fs::read(json)?)?)
}
