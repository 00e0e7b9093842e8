//! How fast the rewritten program is.
//!
//! A shared machine's speed drifts by more than a layout gains. So the two sides of a comparison
//! run at the same time on one core, where any drift hits both, and their CPU times are compared.

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use relace::Pass;
use relace_harness::cost;
use relace_harness::process::succeed;
use relace_harness::relace::Report;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::rewrite::{Bench, Job, Tool};
use crate::subject::{Subject, Workload};

/// Prints the gain from the layout that `job` makes.
pub fn gain(bench: &Bench, subject: &Subject, job: Job) -> Result<()> {
    let ours = bench.output(Tool::Relace, subject, job)?;
    println!("\nSpeed of {} after the {job:?} job", subject.title);
    compare(
        bench,
        subject,
        "relace against the input",
        &ours,
        &subject.input,
    )?;
    if bench.has_peer(subject) {
        let peers = bench.output(Tool::Bolt, subject, job)?;
        compare(bench, subject, "relace against llvm-bolt", &ours, &peers)?;
    }
    if bench.other_profile.is_some() {
        let other = bench.output(Tool::Relace, subject, Job::OtherProfile)?;
        compare(
            bench,
            subject,
            "this profile against the other",
            &ours,
            &other,
        )?;
    }
    compare(
        bench,
        subject,
        "control: the input against itself",
        &subject.input,
        &subject.input,
    )
}

/// Prints the gain from the flag that `job` adds to the hot job.
pub fn of_flag(bench: &Bench, subject: &Subject, job: Job) -> Result<()> {
    let with = bench.output(Tool::Relace, subject, job)?;
    let without = bench.output(Tool::Relace, subject, Job::Hot)?;
    println!("\nSpeed of {} after the {job:?} job", subject.title);
    compare(bench, subject, "against the hot job", &with, &without)?;
    compare(
        bench,
        subject,
        "control: that against itself",
        &without,
        &without,
    )
}

/// Prints the gain from samples of an optimised file, beside that from samples of the input.
pub fn of_loop(bench: &Bench, subject: &Subject) -> Result<()> {
    let looped = bench.output(Tool::Relace, subject, Job::Resampled)?;
    let direct = bench.output(Tool::Relace, subject, Job::Sampled)?;
    println!(
        "\nSpeed of {} from samples of its own output",
        subject.title
    );
    for (title, candidate, baseline) in [
        ("against the input", &looped, &subject.input),
        ("against samples of the input", &looped, &direct),
        ("control: those against themselves", &direct, &direct),
    ] {
        compare(bench, subject, title, candidate, baseline)?;
    }
    Ok(())
}

/// Prints what the counters cost.
pub fn slowdown(bench: &Bench, subject: &Subject) -> Result<()> {
    let instrumented = bench.output(Tool::Relace, subject, Job::Instrument)?;
    println!("\nCPU time of {} with counters", subject.title);
    compare(
        bench,
        subject,
        "as a multiple of the input's",
        &subject.input,
        &instrumented,
    )
}

fn compare(
    bench: &Bench,
    subject: &Subject,
    title: &str,
    candidate: &Path,
    baseline: &Path,
) -> Result<()> {
    print_speedups(bench, subject, baseline, &[(title, candidate.to_owned())])
}

/// Prints what each pass adds to the hot job, or for a default what leaving it out does.
pub fn of_passes(bench: &Bench, subject: &Subject) -> Result<()> {
    let hot = bench.output(Tool::Relace, subject, Job::Hot)?;
    let defaults = bench.report(subject, Job::Hot)?.changes;
    let flags = Pass::ALL.iter().map(|pass| {
        let is_default = defaults.contains_key(&pass.name().replace('-', "_"));
        format!(
            "--{}pass={}",
            if is_default { "no-" } else { "" },
            pass.name()
        )
    });
    let flags: Vec<String> = flags.chain(["-split-strategy=cdsplit".into()]).collect();
    println!("\nSpeed of {} against the hot job", subject.title);
    let mut candidates = vec![("control: the hot job", hot.clone())];
    for flag in &flags {
        let output = bench.scratch.join(format!("{}{flag}", subject.title));
        let mut command = bench.command(Tool::Relace, subject, Job::Hot)?;
        let report = output.with_added_extension("json");
        succeed(
            command
                .arg(flag)
                .arg("-o")
                .arg(&output)
                .arg("--report")
                .arg(&report),
        )?;
        if flag.starts_with("--pass") && Report::read(&report)?.changes.keys().eq(defaults.keys()) {
            println!("  {flag:<34} changes nothing");
        } else {
            candidates.push((flag, output));
        }
    }
    print_speedups(bench, subject, &hot, &candidates)
}

fn print_speedups(
    bench: &Bench,
    subject: &Subject,
    baseline: &Path,
    candidates: &[(&str, PathBuf)],
) -> Result<()> {
    let files: Vec<&Path> = candidates
        .iter()
        .map(|it| &*it.1)
        .chain([baseline])
        .collect();
    let rounds = (0..bench.rounds as usize).map(|round| cpu_seconds(bench, subject, &files, round));
    let rounds = rounds.collect::<Result<Vec<_>>>()?;
    for (index, (title, _)) in candidates.iter().enumerate() {
        let mut ratios: Vec<f64> = rounds
            .iter()
            .map(|it| it[candidates.len()] / it[index])
            .collect();
        ratios.sort_by(f64::total_cmp);
        println!(
            "  {title:<34} {:.3}x (median of {} rounds, {:.3} to {:.3})",
            ratios[ratios.len() / 2],
            ratios.len(),
            ratios[0],
            ratios[ratios.len() - 1],
        );
    }
    Ok(())
}

/// Runs the workload on all `files` at once. Each gets a fresh copy, as where a file lies in memory
/// is worth a percent or two, and each round another goes first.
fn cpu_seconds(
    bench: &Bench,
    subject: &Subject,
    files: &[&Path],
    round: usize,
) -> Result<Vec<f64>> {
    let mut files = files.to_vec();
    // With more files than rounds, each must still start early in some rounds and late in others.
    let turn = round * files.len().div_ceil(bench.rounds as usize) % files.len();
    files.rotate_left(turn);
    let folders = files
        .iter()
        .map(|file| subject.install(file, &bench.scratch));
    let folders = folders.collect::<Result<Vec<_>>>()?;
    let core = last_core()?;
    let measure = |folder: &Path| -> Result<f64> {
        // Children inherit the affinity of the thread that starts them.
        sched_setaffinity(None, &core)?;
        cost::fine_cpu_seconds(&subject.command(folder, Workload::Measuring))
    };
    let mut seconds = thread::scope(|scope| {
        let running: Vec<_> = folders
            .iter()
            .map(|it| scope.spawn(|| measure(it.path())))
            .collect();
        let ended = running
            .into_iter()
            .map(|it| it.join().expect("measuring does not panic"));
        ended.collect::<Result<Vec<_>>>()
    })?;
    seconds.rotate_right(turn);
    Ok(seconds)
}

fn last_core() -> Result<CpuSet> {
    let allowed = sched_getaffinity(None)?;
    let last = (0..CpuSet::MAX_CPU).rfind(|&core| allowed.is_set(core));
    let mut only = CpuSet::new();
    only.set(last.context("no core to run on")?);
    Ok(only)
}
