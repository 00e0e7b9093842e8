//! Runs the user's training command, with the original or one of its copies as the binary.
//!
//! The first run trains. It shares our terminal and process group, and has no time limit. Every
//! later run belongs to a check: its output is captured, it has a time limit, and it runs in a
//! session of its own, so that it cannot wait for the terminal and can be killed as a group.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use rustix::process::{Pid, Signal, kill_process_group};

use super::process_tree::ProcessTree;
use super::stand_in::BinaryStandIn;
use super::streams::{POLL_INTERVAL, StandardInput, capture};
use super::system;
use crate::rewrite::config::Instrumentation;

/// In the command, this stands for the path of the binary.
const PLACEHOLDER: &[u8] = b"{}";
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
/// The time between `SIGTERM` and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(2);

/// The user's command, ready to be run any number of times.
pub(super) struct Workload<'a> {
    /// The program and its arguments, with each `{}` replaced.
    words: Vec<OsString>,
    /// If the binary is a library: the value of `LD_LIBRARY_PATH` under which its copy is found
    /// first.
    library_path: Option<OsString>,
    input: StandardInput,
    pub(super) stand_in: &'a BinaryStandIn,
    /// Set, usually by a signal handler, when the user interrupts.
    stop: &'a AtomicBool,
}

/// The result of running the command once.
#[derive(Debug)]
pub(super) struct WorkloadRun {
    /// `None` if it did not end in the time that it was given.
    pub(super) status: Option<ExitStatus>,
    /// Standard output, then standard error. Both are empty for the training run, which is not
    /// captured.
    pub(super) output: [Vec<u8>; 2],
    pub(super) time: Duration,
}

impl WorkloadRun {
    pub(super) fn succeeded(&self) -> bool {
        self.status.is_some_and(|it| it.success())
    }
}

impl<'a> Workload<'a> {
    pub(super) fn new(
        command: &[&OsStr],
        stand_in: &'a BinaryStandIn,
        input: StandardInput,
        stop: &'a AtomicBool,
    ) -> Result<Self> {
        ensure!(!command.is_empty(), "no training command was given");
        let fill = |word: &&OsStr| substitute(word, stand_in.path.as_os_str());
        let words: Vec<OsString> = command.iter().map(fill).collect();
        ensure!(
            stand_in.is_library || words != command,
            "the training command has no {{}}; write that where the program's path belongs"
        );
        let library_path = stand_in.is_library.then(|| {
            // An empty entry would stand for the current folder.
            let usual = env::var_os(LIBRARY_PATH).filter(|path| !path.is_empty());
            let first = stand_in.path.parent().map(Into::into);
            env::join_paths(
                first
                    .into_iter()
                    .chain(usual.iter().flat_map(env::split_paths)),
            )
        });
        Ok(Self {
            words,
            library_path: (library_path.transpose())
                .context("cannot put the library's folder on LD_LIBRARY_PATH")?,
            input,
            stand_in,
            stop,
        })
    }

    /// Runs the command for training. `wrapper` holds the words that come before it, such as
    /// `perf record --`, and may be empty. The caller must have installed the stand-in.
    pub(super) fn train(&self, wrapper: &[&OsStr]) -> Result<WorkloadRun> {
        self.run(wrapper, None)
    }

    /// Runs the command for a check, with `file` as the binary, and kills it after `limit`.
    pub(super) fn repeat(&self, file: &Path, limit: Duration) -> Result<WorkloadRun> {
        let run = self.stand_in.with(file, || self.run(&[], Some(limit)))?;
        self.ensure_not_stopped().map(|()| run)
    }

    /// Fails if the user has interrupted.
    pub(super) fn ensure_not_stopped(&self) -> Result<()> {
        ensure!(!self.stop.load(Ordering::Relaxed), "interrupted");
        Ok(())
    }

    /// `limit` is `None` for the training run, and only for that.
    fn run(&self, wrapper: &[&OsStr], limit: Option<Duration>) -> Result<WorkloadRun> {
        self.ensure_not_stopped()?;
        let is_first = limit.is_none();
        let mut words = wrapper.to_vec();
        words.extend(self.words.iter().map(OsString::as_os_str));
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .env_remove(Instrumentation::FILE_VARIABLE)
            .envs(self.library_path.iter().map(|path| (LIBRARY_PATH, path)))
            .stdin(self.input.open(is_first)?);
        self.stand_in.configure(&mut command);
        if !is_first {
            system::start_in_new_session(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
        }
        let start = Instant::now();
        let mut child =
            (command.spawn()).with_context(|| format!("cannot start {}", words[0].display()))?;
        let has_ended = &AtomicBool::new(false);
        thread::scope(|scope| {
            let feeder = (child.stdin.take())
                .map(|pipe| scope.spawn(move || self.input.feed(pipe, is_first, has_ended)));
            let stdout = (child.stdout.take()).map(|it| scope.spawn(|| capture(it, has_ended)));
            let stderr = (child.stderr.take()).map(|it| scope.spawn(|| capture(it, has_ended)));
            let status = self.wait(&mut child, limit);
            let time = start.elapsed();
            has_ended.store(true, Ordering::Release);
            join(feeder).context("cannot save the standard input")?;
            Ok(WorkloadRun {
                status: status.context("cannot wait for the training command")?,
                output: [join(stdout)?, join(stderr)?],
                time,
            })
        })
    }

    /// Waits for `child`, and terminates it with its descendants if it exceeds `limit` or the user
    /// interrupts. Returns `None` if it exceeded the limit.
    fn wait(&self, child: &mut Child, limit: Option<Duration>) -> io::Result<Option<ExitStatus>> {
        let (start, pid) = (Instant::now(), Pid::from_child(child));
        // The training run shares our process group, so its processes must be signalled one by one.
        // An error from `kill` only means that no process is left.
        let mut processes = ProcessTree::of(pid);
        let send = |processes: &mut ProcessTree, signal| match limit {
            None => processes.send(signal),
            Some(_) => kill_process_group(pid, signal).unwrap_or_default(),
        };
        let (mut sigterm_time, mut timed_out) = (None::<Instant>, false);
        loop {
            // A shell dies of `SIGTERM` at once, while the program that it started may still be
            // saving its files. So the grace period lasts as long as any descendant lives.
            let is_exiting =
                sigterm_time.is_some_and(|it| it.elapsed() <= GRACE) && processes.is_running();
            if !is_exiting && let Some(status) = child.try_wait()? {
                // Kill what remains. A server that a failed script left running would spoil every
                // later run.
                if sigterm_time.is_some() || limit.is_some() && !status.success() {
                    send(&mut processes, Signal::KILL);
                }
                return Ok(Some(status).filter(|_| !timed_out));
            }
            if sigterm_time.is_none() {
                timed_out = limit.is_some_and(|limit| start.elapsed() > limit);
                if timed_out || self.stop.load(Ordering::Relaxed) {
                    send(&mut processes, Signal::TERM);
                    sigterm_time = Some(Instant::now());
                }
            } else if sigterm_time.is_some_and(|it| it.elapsed() > GRACE) {
                send(&mut processes, Signal::KILL);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// Joins `thread`, if there is one, and passes on its panic.
fn join<T: Default>(thread: Option<ScopedJoinHandle<io::Result<T>>>) -> io::Result<T> {
    match thread.map(ScopedJoinHandle::join) {
        None => Ok(T::default()),
        Some(joined) => joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
    }
}

/// Replaces each `{}` in `word` with `path`.
fn substitute(word: &OsStr, path: &OsStr) -> OsString {
    let (mut rest, mut filled) = (word.as_bytes(), Vec::new());
    while let Some(at) = memmem::find(rest, PLACEHOLDER) {
        filled.extend([&rest[..at], path.as_bytes()].concat());
        rest = &rest[at + PLACEHOLDER.len()..];
    }
    filled.extend(rest);
    OsString::from_vec(filled)
}
