//! Many users of an instrumented libLLVM at once: compilers side by side, and one linker's threads.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use relace_harness::process::{command, succeed};
use relace_harness::relace::PROFILE_VARIABLE;
use relace_harness::{program, random};

use crate::rewrite::{Bench, Job, Tool};
use crate::subject::{Host, Subject};

const AT_ONCE: usize = 4;
const LEVELS: [&str; 5] = ["-O2", "-O0", "-Os", "-O3", "-Og"];
const TARGETS: [&str; 4] = ["x86_64", "aarch64", "riscv64", "powerpc64le"];
const THIN_MODULES: u64 = 8;

pub fn run(bench: &Bench, subject: &Subject, compilations: usize) -> Result<()> {
    ensure!(subject.host == Host::Clang, "`stress` needs a libLLVM");
    println!("\nMany users of {} with counters", subject.title);
    let instrumented = bench.output(Tool::Relace, subject, Job::Instrument)?;
    let plain = subject.install(&subject.input, &bench.scratch)?;
    let counting = subject.install(&instrumented, &bench.scratch)?;
    let sources = tempfile::tempdir_in(&bench.scratch)?;

    // Runs a tool on each library, and compares what it prints.
    let agree = |tool: &str, arguments: &[String], counts: &Path| -> Result<()> {
        let run = |library: &Path| {
            let mut command = command(tool);
            command
                .args(arguments)
                .args(["-o", "-"])
                .current_dir(&sources);
            command
                .env("LD_LIBRARY_PATH", library)
                .env(PROFILE_VARIABLE, counts.join("counts"));
            succeed(&mut command).map(|output| output.stdout)
        };
        let expected = run(plain.path())?;
        let is_same = !expected.is_empty() && run(counting.path())? == expected;
        ensure!(is_same, "{tool} wrote another file for {arguments:?}");
        Ok(())
    };

    let counts = tempfile::tempdir_in(&bench.scratch)?;
    let jobs = compile_jobs(sources.path(), compilations)?;
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(AT_ONCE)
        .build()?;
    pool.install(|| {
        jobs.par_iter()
            .try_for_each(|job| agree("clang", job, counts.path()))
    })?;
    let files = counter_files(bench, counts.path())?;
    println!(
        "  {compilations} compilations, {AT_ONCE} at once: identical objects, {files} counter files"
    );
    ensure!(files <= AT_ONCE, "the pool was not reused");

    let counts = tempfile::tempdir_in(&bench.scratch)?;
    agree("ld.lld", &thin_link(sources.path())?, counts.path())?;
    counter_files(bench, counts.path())?;
    println!("  ThinLTO of {THIN_MODULES} modules on {AT_ONCE} threads: an identical library");
    Ok(())
}

/// How many there are in `folder`. They must hold counts.
fn counter_files(bench: &Bench, folder: &Path) -> Result<usize> {
    ensure!(
        !bench.relace.merge(&[folder])?.is_empty(),
        "nothing was counted"
    );
    Ok(fs::read_dir(folder)?.count())
}

/// Clang's arguments. The corpus's clang builds take turns with random programs for four CPUs.
fn compile_jobs(folder: &Path, count: usize) -> Result<Vec<Vec<String>>> {
    let mut recipes = program::all_recipes()?;
    recipes.retain(|recipe| recipe.command[0].starts_with("clang"));
    let mut jobs = Vec::new();
    for index in 0..count {
        let mut job = match recipes.get(index / 2).filter(|_| index % 2 == 0) {
            Some(recipe) => {
                let source = recipe.source.display().to_string();
                [&recipe.command[1..], &recipe.flags, &[source]].concat()
            }
            None => vec![
                write_random(folder, index as u64)?,
                LEVELS[index % LEVELS.len()].into(),
                format!("--target={}-linux-gnu", TARGETS[index / 2 % TARGETS.len()]),
            ],
        };
        job.extend(["-c", "-g", "-w"].map(String::from));
        jobs.push(job);
    }
    Ok(jobs)
}

/// Makes bitcode modules, and returns lld's arguments for linking them.
fn thin_link(folder: &Path) -> Result<Vec<String>> {
    let mut arguments = vec!["-shared".into(), format!("--thinlto-jobs={AT_ONCE}")];
    for seed in 0..THIN_MODULES {
        let (source, module) = (write_random(folder, seed)?, format!("{seed}.bc"));
        let mut clang = Command::new("clang-22");
        clang.args([
            "-c",
            "-O2",
            "-w",
            "-fPIC",
            "-flto=thin",
            &source,
            "-o",
            &module,
        ]);
        succeed(clang.arg(format!("-Dmain=main_{seed}")).current_dir(folder))?;
        arguments.push(module);
    }
    Ok(arguments)
}

fn write_random(folder: &Path, seed: u64) -> Result<String> {
    let name = format!("{seed}.cpp");
    fs::write(folder.join(&name), random::program(seed))?;
    Ok(name)
}
