//! The time and memory of the jobs that `relace bench` does not measure.

use std::fs;

use anyhow::Result;
use relace_harness::cost::{self, Cost};

use crate::rewrite::{Bench, Job, Tool};
use crate::subject::Subject;

/// Prints what `job` costs each tool. The slow peer runs once.
pub fn beside_peer(bench: &Bench, subject: &Subject, job: Job) -> Result<()> {
    println!("\n{job:?} job on {}", subject.title);
    let ours = of_job(bench, subject, job, "relace")?;
    for line in ours.messages.lines() {
        println!("  | {line}");
    }
    if bench.has_peer(subject) {
        let peers = once(bench, Tool::Bolt, subject, job)?;
        println!("{}", row("BOLT", &peers));
        println!(
            "  {:.1} times as fast, in 1/{:.1} of the memory",
            peers.wall_seconds / ours.wall_seconds,
            peers.peak_megabytes / ours.peak_megabytes,
        );
    }
    Ok(())
}

/// Runs with and without the proof take turns, so that a change in the machine's speed affects both.
pub fn of_verifying(bench: &Bench, subject: &Subject) -> Result<()> {
    for (job, unchecked) in [
        (Job::Hot, Job::HotUnchecked),
        (Job::Full, Job::FullUnchecked),
    ] {
        let run = |job| once(bench, Tool::Relace, subject, job);
        let pairs = (0..bench.rounds).map(|_| Ok([run(job)?, run(unchecked)?]));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        let ratio = |of: fn(&Cost) -> f64| {
            let mut ratios =
                Vec::from_iter(pairs.iter().map(|[with, without]| of(with) / of(without)));
            ratios.sort_by(f64::total_cmp);
            ratios[ratios.len() / 2]
        };
        println!(
            "\n{job:?} job on {}, against --no-verify\n  {:.2} times as long, {:.2} times the CPU time, {:.2} times the memory",
            subject.title,
            ratio(|it| it.wall_seconds),
            ratio(|it| it.cpu_seconds),
            ratio(|it| it.peak_megabytes),
        );
    }
    Ok(())
}

fn of_job(bench: &Bench, subject: &Subject, job: Job, title: &str) -> Result<Cost> {
    median(bench, title, || once(bench, Tool::Relace, subject, job))
}

/// Prints and returns the median of as many runs as there are rounds.
pub fn median(bench: &Bench, title: &str, run: impl Fn() -> Result<Cost>) -> Result<Cost> {
    let runs = (0..bench.rounds).map(|_| run());
    let mut runs = runs.collect::<Result<Vec<_>>>()?;
    runs.sort_by(|a, b| a.wall_seconds.total_cmp(&b.wall_seconds));
    let (least, most) = (runs[0].wall_seconds, runs[runs.len() - 1].wall_seconds);
    let median = runs.swap_remove(runs.len() / 2);
    let (row, rounds) = (row(title, &median), bench.rounds);
    println!("{row} (median of {rounds} runs, {least:.2} to {most:.2} s)");
    Ok(median)
}

fn once(bench: &Bench, tool: Tool, subject: &Subject, job: Job) -> Result<Cost> {
    // Freeing the last run's output is no part of this one.
    let path = bench.output_path(tool, subject, job);
    if path.exists() {
        fs::remove_file(path)?;
    }
    cost::of(&bench.command(tool, subject, job)?)
}

fn row(title: &str, cost: &Cost) -> String {
    format!(
        "  {title:<10} {:>7.3} s wall {:>7.2} s CPU {:>7.0} MB",
        cost.wall_seconds, cost.cpu_seconds, cost.peak_megabytes
    )
}
