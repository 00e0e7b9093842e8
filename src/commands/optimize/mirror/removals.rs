//! Tells a name that was removed and used again from one that a rename replaced in one step.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::inotify::{self, CreateFlags, Reader, WatchFlags};
use rustix::io::Errno;

pub(super) struct Removals {
    queue: OwnedFd,
    folders: BTreeMap<i32, PathBuf>,
}

impl Removals {
    pub(super) fn watch(folders: impl Iterator<Item = PathBuf>) -> Option<Self> {
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        let events = WatchFlags::DELETE | WatchFlags::MOVED_FROM;
        let watch = |folder| Some((inotify::add_watch(&queue, &folder, events).ok()?, folder));
        let folders = folders.map(watch).collect::<Option<_>>()?;
        Some(Self { queue, folders })
    }

    /// The paths that were deleted or moved away so far. `None` if the kernel lost count.
    pub(super) fn list(self) -> Option<BTreeSet<PathBuf>> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut reader, mut paths) = (Reader::new(&self.queue, &mut buffer), BTreeSet::new());
        loop {
            let event = match reader.next() {
                Err(Errno::AGAIN) => return Some(paths),
                event => event.ok()?,
            };
            // The event that reports an overflow belongs to no folder.
            let folder = self.folders.get(&event.wd())?;
            paths.extend(
                (event.file_name()).map(|it| folder.join(OsStr::from_bytes(it.to_bytes()))),
            );
        }
    }
}
