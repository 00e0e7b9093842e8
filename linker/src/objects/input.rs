//! The bytes that a link reads.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, UncheckedAdvice};

use crate::LinkError;

/// A pipe or a device is read into memory, so this limit stops one that never ends.
const LONGEST_STREAM: u64 = 2 << 30;

/// The bytes of an object or an archive.
#[derive(Clone, Debug)]
pub struct Input<'data> {
    pub(super) name: String,
    pub(super) bytes: &'data [u8],
    pub(super) is_whole: bool,
}

impl<'data> Input<'data> {
    /// An input that messages call `name`. Of an archive, only the members that define a needed
    /// symbol are loaded.
    pub fn new(name: impl Into<String>, bytes: &'data [u8]) -> Self {
        Self {
            name: name.into(),
            bytes,
            is_whole: false,
        }
    }

    /// Loads every member of an archive.
    #[must_use]
    pub fn whole(mut self) -> Self {
        self.is_whole = true;
        self
    }
}

/// The bytes of a file: mapped if it is a regular one, read if it is a pipe or a device.
pub struct InputFile {
    path: PathBuf,
    contents: FileBytes,
}

enum FileBytes {
    /// The mapping, and the metadata that the file had when it was opened. The descriptor is
    /// closed, because a link may have thousands of inputs.
    Mapped(Mmap, Box<Metadata>),
    Read(Vec<u8>),
}

impl InputFile {
    /// Opens a file, which nobody may write into while it is open.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, LinkError> {
        let path = path.as_ref().to_owned();
        match contents(&path) {
            Ok(contents) => Ok(Self { path, contents }),
            Err(source) => Err(LinkError::Read { path, source }),
        }
    }

    /// The path by which it was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file as an input of a [`Loader`](crate::Loader).
    pub fn input(&self) -> Input<'_> {
        Input::new(self.path.display().to_string(), self)
    }

    /// Takes the pages that have been read out of the process's resident memory. They stay in the
    /// kernel's cache, and come back when they are next read.
    #[allow(unsafe_code)]
    pub fn release_pages(&self) {
        if let FileBytes::Mapped(map, _) = &self.contents {
            // SAFETY: the mapping is a read-only one of a file, so it shows the same bytes afterwards.
            // If the advice is refused, the pages merely stay.
            unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) }.ok();
        }
    }

    /// Fails if someone has written into the file since it was opened. Replacing the file by
    /// another is harmless, because the mapping still shows the old one.
    pub fn ensure_unchanged(&self) -> Result<(), LinkError> {
        let identity = |file: &Metadata| (file.dev(), file.ino());
        let state = |file: &Metadata| (file.len(), file.modified().ok());
        if let FileBytes::Mapped(_, before) = &self.contents
            && let Ok(now) = self.path.metadata()
            && identity(&now) == identity(before)
            && state(&now) != state(before)
        {
            let name = self.path.display();
            return Err(LinkError::other(format!("{name} changed during the run")));
        }
        Ok(())
    }
}

impl Deref for InputFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.contents {
            FileBytes::Mapped(map, _) => map,
            FileBytes::Read(bytes) => bytes,
        }
    }
}

#[allow(unsafe_code)]
fn contents(path: &Path) -> io::Result<FileBytes> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(io::Error::other("it is a directory, not a file"));
    }
    if metadata.is_file() && metadata.len() > 0 {
        // SAFETY: the mapping is read-only. Like any linker, this one relies on nobody changing
        // an input during the link.
        return Ok(FileBytes::Mapped(
            unsafe { Mmap::map(&file) }?,
            metadata.into(),
        ));
    }
    let mut bytes = Vec::new();
    if file.take(LONGEST_STREAM).read_to_end(&mut bytes)? as u64 == LONGEST_STREAM {
        return Err(io::Error::other(
            "a stream must be under 2 GiB; save it to a file first",
        ));
    }
    Ok(FileBytes::Read(bytes))
}
