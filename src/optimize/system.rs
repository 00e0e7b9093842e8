//! The few system calls of `optimize` that have no safe form.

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

fn succeeded(result: libc::c_int) -> io::Result<libc::c_int> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

/// Runs `work` on a thread for which `file` has the path `place`, as it has for the processes that
/// the thread starts. Nobody else sees a change. It takes the right to mount.
pub(super) fn with_file_at<T: Send>(
    file: &Path,
    place: &Path,
    work: impl FnOnce() -> T + Send,
) -> io::Result<T> {
    let name = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let (file, place) = (name(file)?, name(place)?);
    let mount = |source: &CStr, target: &CStr, flags| {
        // SAFETY: both strings are terminated, and these flags call for no type and no data.
        succeeded(unsafe { libc::mount(source.as_ptr(), target.as_ptr(), null(), flags, null()) })
    };
    let isolated = || {
        // SAFETY: the thread gets mounts and a working directory of its own. It goes on sharing
        // memory and descriptors, which is all that Rust relies on.
        succeeded(unsafe { libc::unshare(libc::CLONE_NEWNS) })?;
        // Otherwise the next mount could spread to the rest of the system.
        mount(c"none", c"/", libc::MS_REC | libc::MS_SLAVE)?;
        mount(&file, &place, libc::MS_BIND)?;
        Ok(work())
    };
    let joined = std::thread::scope(|scope| scope.spawn(isolated).join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The command will lead a process group that has no terminal, so that it can be ended with all its
/// children, and cannot wait for a person.
pub(super) fn start_in_new_session(command: &mut Command) {
    // SAFETY: setsid is async-signal-safe, and the closure does nothing else.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Read,
    Write,
}

/// Whether reading or writing would return at once, or comes to do so within `patience`.
pub(super) fn is_ready(file: BorrowedFd, direction: Direction, patience: Duration) -> bool {
    let mut request = libc::pollfd {
        fd: file.as_raw_fd(),
        events: match direction {
            Direction::Read => libc::POLLIN,
            Direction::Write => libc::POLLOUT,
        },
        revents: 0,
    };
    // SAFETY: the pointer is to one request, which outlives the call.
    unsafe { libc::poll(&mut request, 1, patience.as_millis() as libc::c_int) > 0 }
}
