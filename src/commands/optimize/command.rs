//! Runs the user's command, with one file or another in the place of the binary.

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

use super::family::Family;
use super::stage::Stage;
use super::streams::{POLL, StandardInput, capture};
use super::system;
use crate::rewrite::config::Instrumentation;

const PLACEHOLDER: &[u8] = b"{}";
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
/// How long a command that was told to end has, before it is killed.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Workload<'a> {
    words: Vec<OsString>,
    library_path: Option<OsString>,
    input: StandardInput,
    pub(super) stage: &'a Stage,
    stop: &'a AtomicBool,
}

/// What came of one run.
#[derive(Debug)]
pub(super) struct Run {
    /// `None` if it did not end in the time that it was given.
    pub(super) status: Option<ExitStatus>,
    /// Standard output and standard error. Those of the first run go to the user.
    pub(super) output: [Vec<u8>; 2],
    pub(super) time: Duration,
}

impl Run {
    pub(super) fn succeeded(&self) -> bool {
        self.status.is_some_and(|it| it.success())
    }
}

impl<'a> Workload<'a> {
    pub(super) fn new(
        command: &[&OsStr],
        stage: &'a Stage,
        input: StandardInput,
        stop: &'a AtomicBool,
    ) -> Result<Self> {
        ensure!(!command.is_empty(), "no training command was given");
        let fill = |word: &&OsStr| substitute(word, stage.path.as_os_str());
        let words: Vec<OsString> = command.iter().map(fill).collect();
        ensure!(
            stage.is_library || words != command,
            "the training command has no {{}}; write that where the program's path belongs"
        );
        let library_path = stage.is_library.then(|| {
            // An empty entry would stand for the current folder.
            let usual = env::var_os(LIBRARY_PATH).filter(|path| !path.is_empty());
            let first = stage.path.parent().map(Into::into);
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
            stage,
            stop,
        })
    }

    /// The first run, which has the user's terminal and all the time that it takes. The command forms
    /// the last arguments of `wrapper`, which may be empty.
    pub(super) fn train(&self, wrapper: &[&OsStr]) -> Result<Run> {
        self.run(wrapper, None)
    }

    /// A later run, with `file` as the binary. Its output is captured, and it is ended after `limit`.
    pub(super) fn repeat(&self, file: &Path, limit: Duration) -> Result<Run> {
        let run = self.stage.with(file, || self.run(&[], Some(limit)))?;
        self.check_stop().map(|()| run)
    }

    pub(super) fn check_stop(&self) -> Result<()> {
        ensure!(!self.stop.load(Ordering::Relaxed), "interrupted");
        Ok(())
    }

    fn run(&self, wrapper: &[&OsStr], limit: Option<Duration>) -> Result<Run> {
        self.check_stop()?;
        let is_first = limit.is_none();
        let mut words = wrapper.to_vec();
        words.extend(self.words.iter().map(OsString::as_os_str));
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .env_remove(Instrumentation::FILE_VARIABLE)
            .envs(self.library_path.iter().map(|path| (LIBRARY_PATH, path)))
            .stdin(self.input.open(is_first)?);
        self.stage.admit(&mut command);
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
            outcome_of(feeder).context("cannot save the standard input")?;
            Ok(Run {
                status: status.context("cannot wait for the training command")?,
                output: [outcome_of(stdout)?, outcome_of(stderr)?],
                time,
            })
        })
    }

    fn wait(&self, child: &mut Child, limit: Option<Duration>) -> io::Result<Option<ExitStatus>> {
        let (start, pid) = (Instant::now(), Pid::from_child(child));
        // The first run shares our process group, so its processes are told one by one. A failure
        // means that nobody is left to signal.
        let mut family = Family::of(pid);
        let send = |family: &mut Family, signal| match limit {
            None => family.send(signal),
            Some(_) => kill_process_group(pid, signal).unwrap_or_default(),
        };
        let (mut told_to_end, mut is_late) = (None::<Instant>, false);
        loop {
            // A shell ends at once, while the program that it started may still be saving its files.
            let is_closing = told_to_end.is_some_and(|it| it.elapsed() <= GRACE) && family.lives();
            if !is_closing && let Some(status) = child.try_wait()? {
                // A server that a failed script leaves behind would spoil every later run.
                if told_to_end.is_some() || limit.is_some() && !status.success() {
                    send(&mut family, Signal::KILL);
                }
                return Ok(Some(status).filter(|_| !is_late));
            }
            if told_to_end.is_none() {
                is_late = limit.is_some_and(|limit| start.elapsed() > limit);
                if is_late || self.stop.load(Ordering::Relaxed) {
                    send(&mut family, Signal::TERM);
                    told_to_end = Some(Instant::now());
                }
            } else if told_to_end.is_some_and(|it| it.elapsed() > GRACE) {
                send(&mut family, Signal::KILL);
            }
            thread::sleep(POLL);
        }
    }
}

fn outcome_of<T: Default>(thread: Option<ScopedJoinHandle<io::Result<T>>>) -> io::Result<T> {
    match thread.map(ScopedJoinHandle::join) {
        None => Ok(T::default()),
        Some(joined) => joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
    }
}

fn substitute(word: &OsStr, path: &OsStr) -> OsString {
    let (mut rest, mut filled) = (word.as_bytes(), Vec::new());
    while let Some(at) = memmem::find(rest, PLACEHOLDER) {
        filled.extend([&rest[..at], path.as_bytes()].concat());
        rest = &rest[at + PLACEHOLDER.len()..];
    }
    filled.extend(rest);
    OsString::from_vec(filled)
}
