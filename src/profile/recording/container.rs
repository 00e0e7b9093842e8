//! Checks the sizes that `perf.data` claims, because linux-perf-data allocates by them unchecked.
//!
//! The layout is that of `tools/perf/Documentation/perf.data-file-format.txt` in Linux.

use anyhow::{Context, Result, bail, ensure};

const PIPE_HEADER_SIZE: u64 = 16;
/// In `perf_event_attr`.
const READ_FORMAT_OFFSET: u64 = 32;
const FEATURE_EVENT_DESC: u64 = 12;
const RECORD_AUXTRACE: u32 = 71;
const RECORD_HEADER_FEATURE: u32 = 80;
const RECORD_COMPRESSED: [u32; 2] = [81, 83];
/// Marks the index file of `perf record --threads`, whose samples are in other files.
const FEATURE_DIR_FORMAT: u64 = 24;

pub(super) const DAMAGED: &str = "it is cut short or damaged";

/// Little-endian fields, read off the front of a slice.
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

impl<'a> Fields<'a> {
    pub(super) fn bytes(&mut self, length: u64) -> Result<&'a [u8]> {
        self.0.split_off(..length as usize).context(DAMAGED)
    }

    /// Takes `count` items of `words` 64-bit words each.
    pub(super) fn items(&mut self, count: u64, words: u64) -> Result<&'a [u8]> {
        self.bytes(count.saturating_mul(8 * words))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().context(DAMAGED)?;
        self.0 = rest;
        Ok(*array)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Follows an offset and a size into `file`. Returns the section and what comes after it.
    fn section(&mut self, file: &'a [u8]) -> Result<(&'a [u8], Self)> {
        let mut rest = Self(file);
        rest.bytes(self.u64()?)?;
        Ok((rest.bytes(self.u64()?)?, rest))
    }
}

#[derive(Default)]
pub(super) struct Container {
    /// Whether it was written by `perf record -o -`.
    pub(super) is_pipe: bool,
    /// Each event's `read_format`, from which linux-perf-data would drop the newer bits.
    pub(super) read_formats: Vec<u64>,
}

pub(super) fn check(file: &[u8]) -> Result<Container> {
    let mut container = Container::default();
    let mut header = Fields(file);
    let _magic = header.u64()?;
    if header.u64()? == PIPE_HEADER_SIZE {
        check_records(header.0, &mut container)?;
        container.is_pipe = true;
        return Ok(container);
    }
    let _attribute_size = header.u64()?;
    let _attributes = header.section(file)?;
    let (records, mut feature_table) = header.section(file)?;
    ensure!(
        !records.is_empty(),
        "it has no records; perf may have been killed, or is still running"
    );
    let _event_types = header.section(file)?;
    let features = header.bytes(32)?;
    let has = |feature: u64| features[feature as usize / 8] >> (feature % 8) & 1 == 1;
    ensure!(has(FEATURE_EVENT_DESC), "it does not describe its events");
    ensure!(
        !has(FEATURE_DIR_FORMAT),
        "it was made with --threads; record again without"
    );
    for feature in (0..256).filter(|&feature| has(feature)) {
        check_feature(feature, feature_table.section(file)?.0, &mut container)?;
    }
    check_records(records, &mut container)?;
    Ok(container)
}

fn check_feature(feature: u64, contents: &[u8], container: &mut Container) -> Result<()> {
    if feature == FEATURE_EVENT_DESC {
        let mut fields = Fields(contents);
        let (events, attribute_size) = (fields.u32()?, fields.u32()?);
        for _ in 0..events {
            let mut attribute = Fields(fields.bytes(attribute_size.into())?);
            attribute.bytes(READ_FORMAT_OFFSET)?;
            container.read_formats.push(attribute.u64()?);
            let (ids, name_length) = (fields.u32()?, fields.u32()?);
            fields.bytes(name_length.into())?;
            fields.items(ids.into(), 1)?;
        }
    }
    Ok(())
}

fn check_records(records: &[u8], container: &mut Container) -> Result<()> {
    let mut records = Fields(records);
    while !records.0.is_empty() {
        let (kind, size) = (records.u32()?, records.u32()? >> 16);
        let mut body = Fields(records.bytes(size.checked_sub(8).context(DAMAGED)?.into())?);
        match kind {
            RECORD_HEADER_FEATURE => check_feature(body.u64()?, body.0, container)?,
            RECORD_AUXTRACE => {
                bail!("it holds a hardware trace; decode it with `perf inject --itrace --strip`")
            }
            _ if RECORD_COMPRESSED.contains(&kind) => {
                bail!("it is compressed; record again without -z")
            }
            _ => {}
        }
    }
    Ok(())
}
