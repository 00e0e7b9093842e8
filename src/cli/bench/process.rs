//! Measures the wall time, CPU time and peak memory of one run of a command.

use std::io::{self, Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

/// How many of its last lines are quoted when a command fails.
const QUOTED_LINES: usize = 5;

pub(super) struct MeasuredRun {
    pub(super) wall_seconds: f64,
    pub(super) cpu_seconds: f64,
    /// The peak resident memory. Linux carries the parent's peak over into a child, so this is
    /// right only while our own process is small.
    pub(super) peak_bytes: u64,
    /// Its standard output and standard error, interleaved.
    pub(super) messages: String,
}

/// Runs `command`, which must succeed.
pub(super) fn run(command: &mut Command) -> Result<MeasuredRun> {
    let name = command.get_program().display().to_string();
    let mut log = tempfile::tempfile().context("cannot make a temporary file")?;
    command.stdin(Stdio::null());
    command.stdout(log.try_clone()?).stderr(log.try_clone()?);
    let start = Instant::now();
    let child = command.spawn();
    let (status, usage) = wait(child.with_context(|| format!("cannot start {name}"))?.id())?;
    let wall_seconds = start.elapsed().as_secs_f64();

    let mut messages = Vec::new();
    log.rewind().and_then(|()| log.read_to_end(&mut messages))?;
    let messages = String::from_utf8_lossy(&messages).into_owned();
    let skipped = messages.lines().count().saturating_sub(QUOTED_LINES);
    let last = Vec::from_iter(messages.lines().skip(skipped)).join("\n");
    ensure!(status.success(), "{name} ended with {status}: {last}");
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok(MeasuredRun {
        wall_seconds,
        cpu_seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime),
        peak_bytes: usage.ru_maxrss as u64 * 1024,
        messages,
    })
}

/// Only `wait4` gives the peak memory of one child, and neither std nor rustix has it.
#[allow(unsafe_code)]
fn wait(process: u32) -> io::Result<(ExitStatus, libc::rusage)> {
    let mut status = 0;
    // SAFETY: the structure holds only integers.
    let mut usage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to live values of the types that the call fills in.
    while unsafe { libc::wait4(process as libc::pid_t, &mut status, 0, &mut usage) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok((ExitStatus::from_raw(status), usage))
}
