//! A whole file as bytes.

use std::fs::{File, Metadata};
use std::io::Read;
use std::ops::Deref;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;

/// The contents of a file: mapped if it is a regular one, read if it is a pipe or a device.
pub(crate) struct MappedFile(Contents);

enum Contents {
    /// With the open file, and what it was like when it was mapped.
    Mapped(Mmap, File, Metadata),
    Read(Vec<u8>),
}

impl MappedFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        contents(path)
            .map(Self)
            .with_context(|| format!("cannot read {}", path.display()))
    }

    /// Fails if someone has written to the file since it was opened as `path`.
    pub(crate) fn ensure_unchanged(&self, path: &Path) -> Result<()> {
        if let Contents::Mapped(_, file, before) = &self.0 {
            let state = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
            ensure!(
                state(&file.metadata()?) == state(before),
                "{} changed during the run",
                path.display()
            );
        }
        Ok(())
    }
}

/// A stream is held in memory, so one that never ends has to be stopped.
const LONGEST_STREAM: u64 = 2 << 30;

#[allow(unsafe_code)]
fn contents(path: &Path) -> Result<Contents> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "it is a directory, not a file");
    if metadata.is_file() && metadata.len() > 0 {
        // SAFETY: the mapping is read-only, and Relace replaces files by renaming, never by writing
        // into them. Like a linker, it relies on nobody else changing an input during the run.
        return Ok(Contents::Mapped(
            unsafe { Mmap::map(&file) }?,
            file,
            metadata,
        ));
    }
    let mut bytes = Vec::new();
    let length = file.take(LONGEST_STREAM).read_to_end(&mut bytes)?;
    ensure!(
        (length as u64) < LONGEST_STREAM,
        "a stream must be under 2 GiB; save it to a file first"
    );
    Ok(Contents::Read(bytes))
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Contents::Mapped(map, ..) => map,
            Contents::Read(bytes) => bytes,
        }
    }
}
