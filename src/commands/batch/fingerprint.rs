//! Two ways to tell whether a file has changed. A [`StatStamp`] is quick, and decides whether work
//! can be skipped. A [`Fingerprint`] reads the whole file, and decides whether it may be destroyed.
//! Both are stored in the journal.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::support::files::Access;

/// `S_IFMT`: the bits of a mode that give the file's type.
const FILE_TYPE: u32 = 0o170_000;
const READ_SIZE: usize = 1 << 18;

/// A file's inode number, size and mode, then its modification time and its status change time,
/// each as seconds and nanoseconds.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct StatStamp([i64; 7]);

impl StatStamp {
    pub(super) fn of_input(file: &Metadata) -> Self {
        let mut stamp = Self::of_output(file);
        stamp.0[5..].copy_from_slice(&[file.ctime(), file.ctime_nsec()]);
        stamp
    }

    /// Leaves out the status change time, which moves when the batch itself adds a hard link.
    pub(super) fn of_output(file: &Metadata) -> Self {
        let (inode, size, mode) = (file.ino() as i64, file.len() as i64, file.mode().into());
        Self([inode, size, mode, file.mtime(), file.mtime_nsec(), 0, 0])
    }

    /// The modification time, as seconds and nanoseconds.
    pub(super) fn modified(self) -> (i64, i64) {
        (self.0[3], self.0[4])
    }
}

/// A hash of a file's type, rights and content; for a folder, only of its type and rights. Unlike a
/// stamp, it stays the same when a tree is archived and unpacked.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        let metadata = path.symlink_metadata()?;
        let mut hash = Xxh3::new();
        hash.update(&(metadata.mode() & FILE_TYPE).to_le_bytes());
        hash.update(&metadata.rdev().to_le_bytes());
        Access::read(path, &metadata)?.hash_rights(&mut hash);
        if metadata.is_symlink() {
            hash.update(fs::read_link(path)?.as_os_str().as_bytes());
        } else if metadata.is_file() {
            let mut reader = BufReader::with_capacity(READ_SIZE, File::open(path)?);
            while let bytes @ [_, ..] = reader.fill_buf()? {
                hash.update(bytes);
                let size = bytes.len();
                reader.consume(size);
            }
        }
        Ok(Self(hash.digest()))
    }
}
