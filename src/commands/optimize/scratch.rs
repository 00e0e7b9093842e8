//! The temporary folder of one `optimize`.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::{Builder, TempDir};

/// Others may pass through a folder with this mode, if they know a name in it, and cannot list it.
pub(super) const PASSAGE: u32 = 0o711;
/// Anybody who knows where it is may add a file, which nobody else can then replace or remove.
const DROP_BOX: u32 = 0o1733;
const PRIVATE: u32 = 0o700;

/// The training command may change to another user, so the folder itself is a passage.
pub(super) struct Scratch {
    folder: TempDir,
    private: TempDir,
}

impl Scratch {
    pub(super) fn new() -> Result<Self> {
        let parent = std::env::temp_dir();
        let make = || -> io::Result<Self> {
            let folder = new_folder(&parent.canonicalize()?, "relace-", PASSAGE)?;
            let private = new_folder(folder.path(), "private-", PRIVATE)?;
            Ok(Self { folder, private })
        };
        make()
            .with_context(|| format!("cannot make a temporary folder in {}", parent.display()))
            .map_err(blame_full_folder)
    }

    /// Where a folder belongs that the training command has to reach.
    pub(super) fn passage(&self) -> &Path {
        self.folder.path()
    }

    /// A path for a file that only we use.
    pub(super) fn private(&self, name: &str) -> PathBuf {
        self.private.path().join(name)
    }

    /// An empty folder that only we use.
    pub(super) fn private_folder(&self) -> Result<TempDir> {
        new_folder(self.private.path(), "copy-", PRIVATE).context("cannot make a temporary folder")
    }

    /// An empty folder in which each user that the program runs as makes counter files of its own.
    /// Its random name is written only in the instrumented copy.
    pub(super) fn drop_box(&self) -> Result<TempDir> {
        new_folder(self.passage(), "counts-", DROP_BOX).context("cannot make a temporary folder")
    }

    /// Fails unless there is room for a file of this size.
    pub(super) fn ensure_room(&self, size: u64) -> Result<()> {
        let reserve = || crate::OutputFile::new(&self.private("room"))?.reserve(0..size);
        reserve().context("there is no room for the counters")
    }
}

/// The mode is set afterwards, as the umask has no say in it.
pub(super) fn new_folder(parent: &Path, prefix: &str, mode: u32) -> io::Result<TempDir> {
    let folder = Builder::new()
        .prefix(prefix)
        .rand_bytes(16)
        .permissions(Permissions::from_mode(PRIVATE))
        .tempdir_in(parent)?;
    fs::set_permissions(folder.path(), Permissions::from_mode(mode))?;
    Ok(folder)
}

/// Names the cause, if writing to the temporary folder failed for lack of room.
pub(super) fn blame_full_folder(error: anyhow::Error) -> anyhow::Error {
    let mut causes = error
        .chain()
        .filter_map(|it| it.downcast_ref::<io::Error>());
    if !causes.any(|it| matches!(it.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)) {
        return error;
    }
    error.context(format!(
        "the temporary folder {} is full; make room there, or set TMPDIR to another",
        std::env::temp_dir().display()
    ))
}
