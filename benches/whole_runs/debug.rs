//! The cost of `-update-debug-sections`, on an unoptimised build of Relace itself.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use relace_harness::elf::Elf;
use relace_harness::process::succeed;
use relace_harness::relace::{BEST_LAYOUT, FULL_JOB, instrumenting};

use crate::figures;
use crate::rewrite::Bench;
use crate::subject::{Subject, make_input};

/// The hot job and the full job. The build is trained by rewriting `workload`.
pub fn beside_peer(bench: &Bench, inputs: &Path, workload: &Subject) -> Result<()> {
    make_input(inputs, "debug")?;
    let input = inputs.join("debug/relace");
    let sections = Elf::read(&input)?.sections;
    let debug = sections.iter().filter(|it| it.name.starts_with(".debug"));
    let size: usize = debug.map(|it| it.file_range.len()).sum();

    let [copy, counts, profile, result] = ["copy", "counts", "fdata", "result"]
        .map(|it| bench.scratch.join("debug").with_extension(it));
    succeed(
        bench
            .relace
            .command(&input, &copy)
            .args(instrumenting(&counts)),
    )?;
    succeed(
        Command::new(copy)
            .arg(&workload.input)
            .arg("-o")
            .arg(result),
    )?;
    fs::write(&profile, bench.relace.merge(&[counts])?)?;

    let data = format!("-data={}", profile.display());
    for (job, flags) in [
        ("hot", &[BEST_LAYOUT, &[&data]].concat()[..]),
        ("full", FULL_JOB),
    ] {
        println!("\nThe {job} job on {} MB of DWARF", size / 1_000_000);
        let mut command = Command::new(&bench.relace.path);
        command
            .arg("bench")
            .arg(&input)
            .args(flags)
            .arg("-update-debug-sections");
        figures::record(bench, command, &format!("debug-{job}"), !bench.alone)?;
    }
    Ok(())
}
