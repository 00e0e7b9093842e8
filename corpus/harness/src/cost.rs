//! The cost of one process.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, bail};
use tempfile::NamedTempFile;

use crate::process::succeed;

/// What a process took.
pub struct Cost {
    /// From its start to its end.
    pub wall_seconds: f64,
    /// In user and system mode.
    pub cpu_seconds: f64,
    /// Its largest resident size.
    pub peak_megabytes: f64,
    /// What the process printed.
    pub messages: String,
}

/// Runs `command`, which must succeed.
pub fn of(command: &Command) -> Result<Cost> {
    let figures = NamedTempFile::new()?;
    let mut timed = Command::new("/usr/bin/time");
    timed
        .args(["--format=%U %S %M", "--output"])
        .arg(figures.path());
    wrap(&mut timed, command);

    let start = Instant::now();
    let output = succeed(&mut timed)?;
    let wall_seconds = start.elapsed().as_secs_f64();

    let figures = fs::read_to_string(figures)?;
    let numbers = figures.split_whitespace().map(str::parse);
    let [user, system, kibibytes] = numbers.collect::<Result<Vec<f64>, _>>()?[..] else {
        bail!("GNU time printed {figures:?}");
    };
    Ok(Cost {
        wall_seconds,
        cpu_seconds: user + system,
        peak_megabytes: kibibytes * 1024.0 / 1e6,
        messages: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
    })
}

/// The CPU time of `command`, which must succeed. bash gives milliseconds, ten times finer than GNU time.
pub fn fine_cpu_seconds(command: &Command) -> Result<f64> {
    let mut timed = Command::new("bash");
    timed.args(["-c", r#"TIMEFORMAT='%3U %3S'; time "$@""#, "bash"]);
    let printed = succeed(wrap(&mut timed, command))?.stderr;
    let printed = String::from_utf8_lossy(&printed).replace(',', ".");
    let figures = printed.split_whitespace().rev().take(2);
    Ok(figures.map(str::parse::<f64>).sum::<Result<_, _>>()?)
}

/// Makes `outer` start `inner`, with its folder and variables.
pub fn wrap<'a>(outer: &'a mut Command, inner: &Command) -> &'a mut Command {
    outer.arg(inner.get_program()).args(inner.get_args());
    outer.envs(
        inner
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    outer.current_dir(inner.get_current_dir().unwrap_or(".".as_ref()))
}
