//! The system calls of `optimize` that need `unsafe`: private mounts, new sessions and `poll`.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::ptr::null;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

fn succeeded(result: libc::c_int) -> io::Result<libc::c_int> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

/// A bind mount of one file over another, in a mount namespace that only a command and its
/// descendants see.
#[derive(Clone)]
pub(super) struct PrivateMount {
    file: CString,
    place: CString,
    /// If a user namespace is needed: the contents of `uid_map` and `gid_map`, which map our user
    /// and our group to themselves.
    identity_maps: Option<[String; 2]>,
}

impl PrivateMount {
    /// Prepares to mount `file` over `place`, or returns `None` if the system does not allow it.
    /// With `as_user` the mount is made in a user namespace, which needs no privilege, but in which
    /// no process can become another user.
    pub(super) fn new(file: &Path, place: &Path, as_user: bool) -> Option<Self> {
        let name = |path: &Path| CString::new(path.as_os_str().as_bytes()).ok();
        let ids = [geteuid().as_raw(), getegid().as_raw()];
        let mount = Self {
            file: name(file)?,
            place: name(place)?,
            identity_maps: as_user.then(|| ids.map(|id| format!("{id} {id} 1"))),
        };
        // Try the mount in a child process, between `fork` and `exec`. The child never executes
        // anything: it reports success by failing with an error that none of the system calls
        // gives.
        let mut trial = Command::new("/");
        mount.apply_to(&mut trial);
        // SAFETY: the closure calls nothing.
        unsafe { trial.pre_exec(|| Err(Errno::CANCELED.into())) };
        let error = trial.status().err()?;
        (Errno::from_io_error(&error) == Some(Errno::CANCELED)).then_some(mount)
    }

    pub(super) fn is_as_user(&self) -> bool {
        self.identity_maps.is_some()
    }

    /// Makes `command` set up the namespace and the mount just before its `exec`.
    pub(super) fn apply_to(&self, command: &mut Command) {
        let mount = self.clone();
        // SAFETY: `enter` makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(move || mount.enter()) };
    }

    fn enter(&self) -> io::Result<()> {
        let user = if self.is_as_user() {
            libc::CLONE_NEWUSER
        } else {
            0
        };
        // SAFETY: the process has one thread, and is about to become another program.
        succeeded(unsafe { libc::unshare(libc::CLONE_NEWNS | user) })?;
        if let Some([users, groups]) = &self.identity_maps {
            for (path, text) in [
                (c"/proc/self/setgroups", "deny"),
                (c"/proc/self/uid_map", users),
                (c"/proc/self/gid_map", groups),
            ] {
                let file = rustix::fs::open(path, OFlags::WRONLY, Mode::empty())?;
                rustix::io::write(file, text.as_bytes())?;
            }
        }
        let mount = |source: &CStr, target: &CStr, flags| {
            // SAFETY: both strings are terminated, and these flags call for no type and no data.
            succeeded(unsafe {
                libc::mount(source.as_ptr(), target.as_ptr(), null(), flags, null())
            })
        };
        // Stop mount propagation, or the bind mount could spread to the rest of the system.
        mount(c"none", c"/", libc::MS_REC | libc::MS_SLAVE)?;
        mount(&self.file, &self.place, libc::MS_BIND).map(drop)
    }
}

/// Makes `command` lead a new session. It then has a process group by which all its descendants can
/// be killed, and no terminal at which it could wait for a person.
pub(super) fn start_in_new_session(command: &mut Command) {
    // SAFETY: setsid is async-signal-safe, and the closure does nothing else.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
}

#[derive(Clone, Copy)]
pub(super) enum PollDirection {
    Read,
    Write,
}

/// Waits up to `timeout` until `file` can be read or written without blocking. Returns whether it
/// can.
pub(super) fn is_ready(file: BorrowedFd, direction: PollDirection, timeout: Duration) -> bool {
    let mut request = libc::pollfd {
        fd: file.as_raw_fd(),
        events: match direction {
            PollDirection::Read => libc::POLLIN,
            PollDirection::Write => libc::POLLOUT,
        },
        revents: 0,
    };
    // SAFETY: the pointer is to one request, which outlives the call.
    unsafe { libc::poll(&mut request, 1, timeout.as_millis() as libc::c_int) > 0 }
}
