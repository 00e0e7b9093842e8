//! Input files.

mod mapped;

pub(crate) use mapped::MappedFile;
