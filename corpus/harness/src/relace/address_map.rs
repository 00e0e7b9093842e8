//! The file of `--address-map`, as `docs/reference/formats.md` describes it.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;

use crate::elf::number;

const HEADER_SIZE: usize = 32;
const VERSION: usize = 8;
const WITH_REUSE: u8 = 2;

/// A saved map.
#[derive(Clone)]
pub struct AddressMap {
    header: Vec<u8>,
    /// Where new code lies over old.
    pub reused: Vec<Range<u64>>,
    /// By input address.
    pub records: Vec<Record>,
}

/// A run of copied bytes, or a point.
#[derive(Clone, Copy)]
pub struct Record {
    /// Where it starts in the input.
    pub input: u64,
    /// Where it starts in the output.
    pub output: u64,
    /// Zero for a point.
    pub length: u64,
}

impl AddressMap {
    /// Reads a map that is known to be sound.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path)?;
        let (header, mut rest) = bytes.split_at(HEADER_SIZE);
        let mut ranges = &[][..];
        if header[VERSION] == WITH_REUSE {
            (ranges, rest) = rest[8..].split_at(16 * number(&rest[..8]) as usize);
        }
        let range = |it: &[u8]| number(&it[..8])..number(&it[8..]);
        let record = |it: &[u8]| Record {
            input: number(&it[..8]),
            output: number(&it[8..16]),
            length: number(&it[16..]),
        };
        Ok(Self {
            header: header.to_vec(),
            reused: ranges.chunks_exact(16).map(range).collect(),
            records: rest.chunks_exact(20).map(record).collect(),
        })
    }

    /// Saves it with a hash that fits, whatever was changed.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut bytes = self.header.clone();
        if self.header[VERSION] == WITH_REUSE {
            bytes.extend((self.reused.len() as u64).to_le_bytes());
            let words = self.reused.iter().flat_map(|it| [it.start, it.end]);
            bytes.extend(words.flat_map(u64::to_le_bytes));
        }
        for record in &self.records {
            bytes.extend(record.input.to_le_bytes());
            bytes.extend(record.output.to_le_bytes());
            bytes.extend((record.length as u32).to_le_bytes());
        }
        bytes.extend(xxhash_rust::xxh3::xxh3_64(&bytes).to_le_bytes());
        Ok(fs::write(path, bytes)?)
    }
}
