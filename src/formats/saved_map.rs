//! The file that `--address-map` saves: the records that translate input addresses to output
//! addresses, and hashes that tie them to the two files. `docs/reference/formats.md` describes the format.
//!
//! ```text
//! "RELACMAP", version, hash of the input file, hash of the output's build id
//! number of reused ranges, then the start and end of each      (only in version 2)
//! input address, output address and length of each run         (up to the checksum)
//! checksum of all the bytes before it
//! ```
//!
//! Numbers are little-endian and have 64 bits, except for the 32-bit length of a run. Hashes are
//! XXH3.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use relace_linker::Run;
use xxhash_rust::xxh3::xxh3_64;

/// No address in a map reaches this limit, so adding a length to an address cannot overflow.
pub(crate) const ADDRESS_LIMIT: u64 = 1 << 47;
const MAGIC: &[u8; 8] = b"RELACMAP";
const VERSION: u64 = 2;
const RECORD_SIZE: usize = 20;

/// The address map of one rewrite, as read back from its file.
pub(crate) struct SavedMap {
    input_hash: u64,
    /// Only the build id identifies the output, so that a damaged output can still be diagnosed.
    build_id_hash: u64,
    /// Where each piece of the input's code went, sorted by input address.
    pub(crate) runs: Vec<Run>,
    /// The ranges where new code lies over old code, sorted and disjoint.
    pub(crate) reused: Vec<Range<u64>>,
}

fn hash_build_id(build_id: Option<&[u8]>) -> u64 {
    xxh3_64(build_id.unwrap_or_default())
}

/// Returns the bytes of a saved map. `input` is the whole input file, and `build_id` is the
/// output's. `runs` must be sorted by their input addresses.
pub(crate) fn encode(
    input: &[u8],
    build_id: Option<&[u8]>,
    runs: &[Run],
    reused: &[Range<u64>],
) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(RECORD_SIZE * (runs.len() + 2));
    bytes.extend(MAGIC);
    // Version 1 has no list of reused ranges, and is written whenever it is enough.
    let version = if reused.is_empty() { 1 } else { VERSION };
    let head = [version, xxh3_64(input), hash_build_id(build_id)];
    let count = (version > 1).then_some(reused.len() as u64);
    let ranges = reused.iter().flat_map(|range| [range.start, range.end]);
    for word in head.into_iter().chain(count).chain(ranges) {
        bytes.extend(word.to_le_bytes());
    }
    for run in runs {
        bytes.extend(run.input.to_le_bytes());
        bytes.extend(run.output.to_le_bytes());
        bytes.extend(run.length.to_le_bytes());
    }
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    bytes
}

/// Removes the first `N` bytes from `bytes` and returns them.
fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk().context("it is truncated")?;
    *bytes = rest;
    Ok(*first)
}

impl SavedMap {
    /// Fails unless the checksum is right, both lists are sorted, and no address exceeds
    /// [`ADDRESS_LIMIT`].
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let mut rest = bytes
            .strip_prefix(MAGIC)
            .context("it is not an address map")?;
        let version = u64::from_le_bytes(take(&mut rest)?);
        ensure!(
            (1..=VERSION).contains(&version),
            "it has version {version}, and this Relace reads up to version {VERSION}"
        );
        let input_hash = u64::from_le_bytes(take(&mut rest)?);
        let build_id_hash = u64::from_le_bytes(take(&mut rest)?);
        let (mut records, checksum) = rest.split_last_chunk().context("it is truncated")?;
        ensure!(
            u64::from_le_bytes(*checksum) == xxh3_64(&bytes[..bytes.len() - checksum.len()]),
            "it is truncated or damaged"
        );
        let mut reused: Vec<Range<u64>> = Vec::new();
        let mut word = || take(&mut records).map(u64::from_le_bytes);
        for _ in 0..if version > 1 { word()? } else { 0 } {
            let (floor, range) = (reused.last().map_or(0, |it| it.end), word()?..word()?);
            ensure!(
                [floor, range.start, range.end, ADDRESS_LIMIT].is_sorted(),
                "its reused ranges are out of order"
            );
            reused.push(range);
        }
        let mut runs = Vec::with_capacity(records.len() / RECORD_SIZE);
        while !records.is_empty() {
            let run = Run {
                input: u64::from_le_bytes(take(&mut records)?),
                output: u64::from_le_bytes(take(&mut records)?),
                length: u32::from_le_bytes(take(&mut records)?),
            };
            ensure!(
                run.input.max(run.output) < ADDRESS_LIMIT && run.length <= u16::MAX.into(),
                "a record is out of range"
            );
            runs.push(run);
        }
        ensure!(
            runs.is_sorted_by_key(|run| run.input),
            "its records are out of order"
        );
        Ok(Self {
            input_hash,
            build_id_hash,
            runs,
            reused,
        })
    }

    /// Whether the map was made from the input file that has these bytes.
    pub(crate) fn has_input(&self, input: &[u8]) -> bool {
        self.input_hash == xxh3_64(input)
    }

    /// Whether the map was made with the output that has this build id.
    pub(crate) fn has_output(&self, build_id: Option<&[u8]>) -> bool {
        self.build_id_hash == hash_build_id(build_id)
    }
}
