//! The bytes of an input file.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use memmap2::Mmap;

use crate::{Input, LinkError};

/// An object or an archive on disk, which is mapped and not read.
pub struct InputFile {
    name: String,
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
}

/// A pipe is held in memory, so one that never ends has to be stopped.
const LONGEST_STREAM: u64 = 2 << 30;

impl InputFile {
    /// Opens a file, which nobody may change while it is open.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, LinkError> {
        let name = path.as_ref().display().to_string();
        let bytes = contents(path.as_ref()).map_err(|error| LinkError::input(&name, error))?;
        Ok(Self { name, bytes })
    }

    /// The file's bytes.
    pub fn bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    /// The file as an input of a [`Loader`](crate::Loader).
    pub fn input(&self) -> Input<'_> {
        Input::new(&self.name, self.bytes())
    }
}

#[allow(unsafe_code)]
fn contents(path: &Path) -> io::Result<Box<dyn AsRef<[u8]> + Send + Sync>> {
    let file = File::open(path)?;
    if file.metadata()?.is_file() {
        // SAFETY: the mapping is read-only. Like any linker, this one relies on nobody changing
        // an input during the link.
        return Ok(Box::new(unsafe { Mmap::map(&file) }?));
    }
    let mut bytes = Vec::new();
    if file.take(LONGEST_STREAM).read_to_end(&mut bytes)? as u64 == LONGEST_STREAM {
        return Err(io::Error::other(
            "a stream must be under 2 GiB; save it to a file first",
        ));
    }
    Ok(Box::new(bytes))
}
