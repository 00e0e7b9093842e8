//! What DWARF's sections have in common: records that start with their length, and fields that are
//! overwritten in place.

use anyhow::{Context, Result, ensure};
use gimli::{EndianSlice, Format, LittleEndian, Reader as _};
use rayon::prelude::*;

pub(super) type DwarfReader<'a> = EndianSlice<'a, LittleEndian>;

/// The size of an address. Units with any other size are refused.
pub(super) const ADDRESS_SIZE: usize = 8;
/// How much [`in_batches`] takes on at a time, for each thread. This bounds the memory for results.
const BATCH_BYTES: usize = 2 << 20;
const BATCH_RECORDS: usize = 64;

pub(super) fn reader(bytes: &[u8]) -> DwarfReader<'_> {
    DwarfReader::new(bytes, LittleEndian)
}

pub(super) fn reader_at(bytes: &[u8], offset: usize) -> Result<DwarfReader<'_>> {
    let rest = bytes.get(offset..);
    Ok(reader(rest.context("an offset lies outside its section")?))
}

/// The position of a field whose value can change but whose size cannot. Every access is checked,
/// as positions come from the input. A `(FieldSlot, u64)` pair is a value that is yet to be written
/// there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FieldSlot {
    pub(super) offset: usize,
    pub(super) size: usize,
}

impl FieldSlot {
    pub(super) fn new(offset: usize, size: impl Into<usize>) -> Self {
        Self {
            offset,
            size: size.into(),
        }
    }

    fn within(self, bytes: &mut [u8]) -> Result<&mut [u8]> {
        let field = bytes.get_mut(self.offset..self.offset.saturating_add(self.size));
        field.context("an offset lies outside its section")
    }

    pub(super) fn get(self, bytes: &[u8]) -> Result<u64> {
        ensure!(self.size <= size_of::<u64>(), "a field is too large");
        Ok(reader_at(bytes, self.offset)?.read_uint(self.size)?)
    }

    pub(super) fn set(self, bytes: &mut [u8], value: u64) -> Result<()> {
        let value = value.to_le_bytes();
        let (low, high) = value
            .split_at_checked(self.size)
            .context("a field is too large")?;
        ensure!(high.iter().all(|&it| it == 0), "a section outgrows 4 GiB");
        self.within(bytes)?.copy_from_slice(low);
        Ok(())
    }

    pub(super) fn add(self, bytes: &mut [u8], amount: u64) -> Result<()> {
        self.set(bytes, self.get(bytes)? + amount)
    }

    /// Writes a ULEB128 number, padded with continuation bytes to the slot's size.
    pub(super) fn set_uleb128(self, bytes: &mut [u8], mut value: u64) -> Result<()> {
        for (index, byte) in self.within(bytes)?.iter_mut().enumerate() {
            *byte = value as u8 & 0x7f | u8::from(index + 1 < self.size) << 7;
            value >>= 7;
        }
        ensure!(value == 0, "an index outgrows its field");
        Ok(())
    }
}

/// Appends an address, or a length of the same size.
pub(super) fn push_address(bytes: &mut Vec<u8>, value: u64) {
    bytes.extend(value.to_le_bytes());
}

/// Starts a record with an initial length field, which [`set_length`] fills in. The bytes are
/// `0xff` because the 64-bit format starts with four of those.
pub(super) fn start_record(format: Format) -> Vec<u8> {
    vec![0xff; format.initial_length_size().into()]
}

pub(super) fn set_length(record: &mut [u8], format: Format) -> Result<()> {
    let head = usize::from(format.initial_length_size());
    let slot = FieldSlot::new(head - usize::from(format.word_size()), format.word_size());
    slot.set(record, (record.len() - head) as u64)
}

/// A unit, line program, CIE, FDE or table: anything that starts with an initial length field.
#[derive(Clone, Copy)]
pub(super) struct DwarfRecord<'a> {
    /// Its offset in its section.
    pub(super) offset: usize,
    /// All of it, the length field included.
    pub(super) bytes: &'a [u8],
    pub(super) format: Format,
}

impl<'a> DwarfRecord<'a> {
    /// All that follows the length.
    pub(super) fn content(&self) -> DwarfReader<'a> {
        reader(&self.bytes[self.format.initial_length_size().into()..])
    }
}

/// Divides a section into its records.
pub(super) fn records(section: &[u8]) -> Result<Vec<DwarfRecord<'_>>> {
    let mut records = Vec::new();
    let mut rest = reader(section);
    while !rest.is_empty() {
        let offset = section.len() - rest.len();
        let format = (rest.read_initial_length())
            .and_then(|(length, format)| rest.skip(length).map(|()| format))
            .ok()
            .with_context(|| format!("the length at offset {offset:#x} is wrong"))?;
        records.push(DwarfRecord {
            offset,
            bytes: &section[offset..section.len() - rest.len()],
            format,
        });
    }
    Ok(records)
}

/// Runs `work` on each record in parallel, a few at a time, and hands the results to `join` in
/// order. `State` is scratch that a thread may reuse from one record to the next.
pub(super) fn in_batches<'a, State: Default, T: Send>(
    mut records: &[DwarfRecord<'a>],
    work: impl Fn(&mut State, &DwarfRecord<'a>) -> T + Sync + Send,
    mut join: impl FnMut(&DwarfRecord<'a>, T) -> Result<()>,
) -> Result<()> {
    let threads = rayon::current_num_threads();
    while !records.is_empty() {
        let mut size = 0;
        let fitting = records
            .iter()
            .take(BATCH_RECORDS * threads)
            .take_while(|it| {
                size += it.bytes.len();
                size <= BATCH_BYTES * threads
            });
        let batch;
        (batch, records) = records.split_at(fitting.count().max(threads).min(records.len()));
        let results: Vec<T> = batch.par_iter().map_init(State::default, &work).collect();
        for (record, result) in batch.iter().zip(results) {
            join(record, result)?;
        }
    }
    Ok(())
}

#[test]
fn a_slot_refuses_what_does_not_fit() {
    let mut bytes = [9; 5];
    let slot = FieldSlot::new(1, 3usize);
    slot.set_uleb128(&mut bytes, 130).unwrap();
    assert_eq!(bytes, [9, 0x82, 0x81, 0, 9]);
    assert!(slot.set_uleb128(&mut bytes, 1 << 21).is_err());
    assert!(slot.set(&mut bytes, 1 << 24).is_err());
    assert!(
        FieldSlot::new(usize::MAX, 4usize)
            .set(&mut bytes, 0)
            .is_err()
    );
}
