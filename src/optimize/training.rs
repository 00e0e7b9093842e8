//! Runs the user's training command.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use rustix::process::{Pid, Signal, kill_process};

use super::stage::Stage;
use crate::Instrumentation;

const PLACEHOLDER: &[u8] = b"{}";
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
const POLL: Duration = Duration::from_millis(10);
/// How long a command that was told to end has, before it is killed.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Training<'a> {
    words: Vec<OsString>,
    library_path: Option<OsString>,
    stop: &'a AtomicBool,
}

impl<'a> Training<'a> {
    pub(super) fn new(command: &[&OsStr], stage: &Stage, stop: &'a AtomicBool) -> Result<Self> {
        ensure!(!command.is_empty(), "no training command was given");
        let fill = |word: &&OsStr| substitute(word, stage.named_copy.as_os_str());
        let words: Vec<OsString> = command.iter().map(fill).collect();
        ensure!(
            stage.is_library || words != command,
            "the training command has no {{}}; write that where the program's path belongs"
        );
        let library_path = stage.is_library.then(|| {
            // An empty entry would stand for the current folder.
            let usual = env::var_os(LIBRARY_PATH).filter(|path| !path.is_empty());
            let first = stage.copy.parent().map(Into::into);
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
            stop,
        })
    }

    /// Runs the command as the last arguments of `wrapper`, which may be empty.
    pub(super) fn run(&self, wrapper: &[&OsStr]) -> Result<()> {
        self.check_stop()?;
        let words = wrapper
            .iter()
            .copied()
            .chain(self.words.iter().map(AsRef::as_ref));
        let words: Vec<&OsStr> = words.collect();
        let mut child = Command::new(words[0])
            .args(&words[1..])
            .env_remove(Instrumentation::FILE_VARIABLE)
            .envs(self.library_path.iter().map(|path| (LIBRARY_PATH, path)))
            .spawn()
            .with_context(|| format!("cannot start {}", words[0].display()))?;
        let status = self
            .wait(&mut child)
            .context("cannot wait for the training command")?;
        self.check_stop()?;
        let or_wrapper = wrapper
            .first()
            .map(|name| format!(" or {}", name.display()));
        let or_wrapper = or_wrapper.unwrap_or_default();
        ensure!(
            status.success(),
            "the training command{or_wrapper} failed, with {status}"
        );
        Ok(())
    }

    pub(super) fn check_stop(&self) -> Result<()> {
        ensure!(!self.stop.load(Ordering::Relaxed), "interrupted");
        Ok(())
    }

    fn wait(&self, child: &mut Child) -> std::io::Result<ExitStatus> {
        let mut deadline = None;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            match deadline {
                None if self.stop.load(Ordering::Relaxed) => {
                    kill_process(Pid::from_child(child), Signal::TERM)?;
                    deadline = Some(Instant::now() + GRACE);
                }
                Some(deadline) if Instant::now() > deadline => child.kill()?,
                _ => {}
            }
            std::thread::sleep(POLL);
        }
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
