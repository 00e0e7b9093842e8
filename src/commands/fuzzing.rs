//! What the fuzz targets need beyond the public API. No ordinary build has this module.

use crate::binary::{Input, Lsda};

/// Parses every exception table (LSDA) of the ELF file `bytes`, and returns how many were readable.
pub fn read_exception_tables(bytes: &[u8]) -> usize {
    let Ok(input) = Input::read(bytes) else {
        return 0;
    };
    let frames = input.eh_frame.entries.iter();
    frames
        .filter(|frame| matches!(Lsda::read(&input.file, frame), Ok(Some(_))))
        .count()
}
