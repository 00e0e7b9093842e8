//! Runs both rewriters, and compares their time and memory.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use relace_harness::process::succeed;
use relace_harness::relace::{BEST_LAYOUT, FULL_JOB, Relace, WORST_LAYOUT};

use crate::measure::{self, Cost};
use crate::subject::Subject;

pub struct Bench {
    pub relace: Relace,
    pub scratch: PathBuf,
    pub rounds: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Job {
    Hot,
    Full,
    Worst,
}

#[derive(Clone, Copy, Debug)]
pub enum Tool {
    Relace,
    Bolt,
}

impl Bench {
    /// Prints what `job` costs each tool. The slow peer runs once.
    pub fn compare(&self, subject: &Subject, job: Job) -> Result<()> {
        let mut runs = Vec::new();
        for _ in 0..self.rounds {
            runs.push(self.measure(Tool::Relace, subject, job)?);
        }
        runs.sort_by(|a, b| a.wall_seconds.total_cmp(&b.wall_seconds));
        let ours = &runs[runs.len() / 2];
        let peers = self.measure(Tool::Bolt, subject, job)?;

        println!("\n{job:?} job on {}", subject.title);
        for (tool, cost) in [("llvm-bolt", &peers), ("relace", ours)] {
            println!(
                "  {tool:<10} {:>7.2} s wall {:>7.2} s CPU {:>7.0} MB",
                cost.wall_seconds, cost.cpu_seconds, cost.peak_megabytes
            );
        }
        println!(
            "  {:.1} times as fast, in 1/{:.1} of the memory (median of {} runs, {:.2} to {:.2} s)",
            peers.wall_seconds / ours.wall_seconds,
            peers.peak_megabytes / ours.peak_megabytes,
            runs.len(),
            runs[0].wall_seconds,
            runs[runs.len() - 1].wall_seconds,
        );
        for line in ours.messages.lines() {
            println!("  | {line}");
        }
        Ok(())
    }

    /// The result of `job`, which is done now unless an earlier part did it.
    pub fn output(&self, tool: Tool, subject: &Subject, job: Job) -> Result<PathBuf> {
        let path = self.output_path(tool, subject, job);
        if !path.exists() {
            succeed(&mut self.command(tool, subject, job)?)?;
        }
        Ok(path)
    }

    pub fn output_path(&self, tool: Tool, subject: &Subject, job: Job) -> PathBuf {
        self.scratch
            .join(format!("{}-{job:?}-{tool:?}", subject.title))
    }

    pub fn flags(&self, subject: &Subject, job: Job) -> Result<Vec<String>> {
        let (layout, profile) = match job {
            Job::Hot => (BEST_LAYOUT, Some(subject.profile(&self.scratch)?)),
            Job::Full => (FULL_JOB, None),
            Job::Worst => (WORST_LAYOUT, None),
        };
        let data = profile.map(|path| format!("-data={}", path.display()));
        Ok(layout.iter().map(|&flag| flag.into()).chain(data).collect())
    }

    fn measure(&self, tool: Tool, subject: &Subject, job: Job) -> Result<Cost> {
        // Freeing the last run's output is no part of this one.
        let path = self.output_path(tool, subject, job);
        if path.exists() {
            fs::remove_file(path)?;
        }
        measure::cost(&self.command(tool, subject, job)?)
    }

    fn command(&self, tool: Tool, subject: &Subject, job: Job) -> Result<Command> {
        let mut command = match tool {
            Tool::Relace => Command::new(&self.relace.path),
            Tool::Bolt => Command::new("llvm-bolt-22"),
        };
        let output = self.output_path(tool, subject, job);
        command.arg(&subject.input).arg("-o").arg(output);
        command.args(self.flags(subject, job)?);
        if let Tool::Relace = tool {
            command.arg("--time");
        }
        Ok(command)
    }
}
