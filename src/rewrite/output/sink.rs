//! Writes the linker's bytes to the output file, and hashes them on the way for the build id.

use std::io;
use std::sync::Mutex;

use relace_linker::{Output, SectionId};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::segments::OutputSegments;
use crate::support::files::OutputFile;
use crate::support::progress::Phase;

pub(super) struct HashingWriter<'a> {
    file: &'a OutputFile,
    segments: &'a OutputSegments,
    phase: &'a Phase<'a>,
    /// The sum of the hashes of all writes, each seeded with its address. A sum does not depend on
    /// the order in which threads write.
    hash: Mutex<u128>,
}

impl<'a> HashingWriter<'a> {
    pub(super) fn new(
        file: &'a OutputFile,
        segments: &'a OutputSegments,
        phase: &'a Phase<'a>,
    ) -> Self {
        Self {
            file,
            segments,
            phase,
            hash: Mutex::new(0),
        }
    }

    /// A build id of `length` bytes that depends on every byte that the linker wrote.
    pub(super) fn build_id(self, length: usize) -> Vec<u8> {
        let hash = self.hash.into_inner().unwrap_or_default().to_le_bytes();
        (0..)
            .flat_map(|round| xxh3_128_with_seed(&hash, round).to_le_bytes())
            .take(length)
            .collect()
    }
}

impl Output for HashingWriter<'_> {
    fn write(&self, _: SectionId, address: u64, bytes: &[u8]) -> io::Result<()> {
        if !self.segments.is_stored(address) {
            return Ok(());
        }
        let write_hash = xxh3_128_with_seed(bytes, address);
        if let Ok(mut hash) = self.hash.lock() {
            *hash = hash.wrapping_add(write_hash);
        }
        self.phase
            .advance(bytes.len() as u64, self.segments.file_end());
        self.file.write_at(self.segments.offset_of(address), bytes)
    }
}
