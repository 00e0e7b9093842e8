//! How much the file grows.

use std::fs;
use std::path::Path;

use anyhow::Result;
use relace_harness::process::{command, succeed};

use crate::rewrite::{Bench, Job, Tool};
use crate::subject::Subject;

/// Prints the sizes after the hot job, with and without `-use-old-text`.
pub fn growth(bench: &Bench, subject: &Subject) -> Result<()> {
    let stripped_size = |file: &Path| -> Result<u64> {
        let copy = bench.scratch.join("stripped");
        succeed(command("llvm-strip").arg(file).arg("-o").arg(&copy))?;
        Ok(fs::metadata(copy)?.len())
    };
    let before = stripped_size(&subject.input)?;
    println!(
        "\nSize of {} after llvm-strip: {before} bytes",
        subject.title
    );
    let peer = bench
        .has_peer(subject)
        .then_some((Tool::Bolt, Job::InPlace));
    let ours = [(Tool::Relace, Job::Hot), (Tool::Relace, Job::InPlace)];
    for (tool, job) in ours.into_iter().chain(peer) {
        let after = stripped_size(&bench.output(tool, subject, job)?)?;
        let growth = 100.0 * (after as f64 / before as f64 - 1.0);
        let title = format!("{tool:?} after the {job:?} job");
        println!("  {title:<34} {after} bytes, {growth:+.2}%");
    }
    Ok(())
}
