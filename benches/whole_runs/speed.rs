//! How fast the rewritten program is.
//!
//! A shared machine's speed drifts by more than a layout gains. So the two sides of a comparison
//! run at the same time on one core, where any drift hits both, and their CPU times are compared.

use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use relace_harness::cost;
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
    let rounds = (0..bench.rounds).map(|_| speedup(bench, subject, candidate, baseline));
    let mut ratios = rounds.collect::<Result<Vec<_>>>()?;
    ratios.sort_by(f64::total_cmp);
    println!(
        "  {title:<34} {:.3}x (median of {} pairs, {:.3} to {:.3})",
        ratios[ratios.len() / 2],
        ratios.len(),
        ratios[0],
        ratios[ratios.len() - 1],
    );
    Ok(())
}

/// One pair of runs. Each has fresh copies, as where a file lies in memory is worth a percent or two.
fn speedup(bench: &Bench, subject: &Subject, candidate: &Path, baseline: &Path) -> Result<f64> {
    let candidate = subject.install(candidate, &bench.scratch)?;
    let baseline = subject.install(baseline, &bench.scratch)?;
    let core = last_core()?;
    let cpu_seconds = |folder: &Path| -> Result<f64> {
        // Children inherit the affinity of the thread that starts them.
        sched_setaffinity(None, &core)?;
        Ok(cost::of(&subject.command(folder, Workload::Measuring))?.cpu_seconds)
    };
    let [candidate, baseline] = thread::scope(|scope| {
        let sides = [candidate.path(), baseline.path()];
        let running = sides.map(|folder| scope.spawn(|| cpu_seconds(folder)));
        running.map(|side| side.join().expect("measuring does not panic"))
    });
    Ok(baseline? / candidate?)
}

fn last_core() -> Result<CpuSet> {
    let allowed = sched_getaffinity(None)?;
    let last = (0..CpuSet::MAX_CPU).rfind(|&core| allowed.is_set(core));
    let mut only = CpuSet::new();
    only.set(last.context("no core to run on")?);
    Ok(only)
}
