//! The contents of sections that are not loaded. Debug sections can be gigabytes long, so these may
//! be in a temporary file instead of in memory.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::binary::Section;
use crate::support::files::OutputFile;

/// How many bytes of a temporary file are copied at a time.
const COPY_SIZE: usize = 1 << 20;

pub(crate) enum SectionBody<'data> {
    Bytes(Cow<'data, [u8]>),
    /// A temporary file, and its size.
    File(File, u64),
}

/// A section that is not loaded. The offset and size in `header` are filled in when it is written.
pub(crate) struct UnloadedSection<'data> {
    pub(crate) header: Section<'data>,
    pub(crate) body: SectionBody<'data>,
}

impl SectionBody<'_> {
    pub(crate) fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, size) => *size,
        }
    }

    pub(super) fn write(&self, output: &OutputFile, offset: u64) -> io::Result<()> {
        match self {
            Self::Bytes(bytes) => output.write_at(offset, bytes),
            Self::File(file, size) => {
                let mut buffer = vec![0; COPY_SIZE.min(*size as usize)];
                (0..*size).step_by(COPY_SIZE).try_for_each(|done| {
                    let part = &mut buffer[..COPY_SIZE.min((size - done) as usize)];
                    file.read_exact_at(part, done)?;
                    output.write_at(offset + done, part)
                })
            }
        }
    }
}
