//! A whole file as bytes.

use std::ops::Deref;
use std::path::Path;

use anyhow::Result;
use relace_linker::InputFile;

pub(crate) struct MappedFile(InputFile);

impl MappedFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Ok(Self(InputFile::open(path)?))
    }

    pub(crate) fn ensure_unchanged(&self, _path: &Path) -> Result<()> {
        Ok(self.0.ensure_unchanged()?)
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
