//! Decodes `PERF_RECORD_SAMPLE` as `linux/perf_event.h` lays it out.
//!
//! linux-perf-data's own decoder discards branch stacks and misreads `PERF_SAMPLE_READ`.

use anyhow::{Result, ensure};
use linux_perf_data::linux_perf_event_reader::{
    BranchSampleFormat, ReadFormat, RecordParseInfo, SampleFormat,
};

use super::container::Fields;

/// `PERF_FORMAT_LOST`.
const READ_FORMAT_LOST: u64 = 1 << 4;
const KERNEL_START: u64 = 1 << 63;

pub(super) struct RawSample<'a> {
    pub(super) process: i32,
    pub(super) address: u64,
    /// Source, target and flags of each branch, newest first.
    stack: &'a [u8],
}

impl<'a> RawSample<'a> {
    pub(super) fn parse(
        body: &'a [u8],
        layout: &RecordParseInfo,
        read_format: u64,
    ) -> Result<Self> {
        let format = layout.sample_format;
        ensure!(
            format.contains(SampleFormat::IP | SampleFormat::TID),
            "its samples have no address or no process id"
        );
        let present = |fields: SampleFormat| u64::from((format & fields).bits().count_ones());
        let mut fields = Fields(body);
        fields.items(present(SampleFormat::IDENTIFIER), 1)?;
        let address = fields.u64()?;
        let (process, _thread) = (fields.u32()? as i32, fields.u32()?);
        let mut sample = Self {
            process,
            address,
            stack: &[],
        };
        // A stack filtered by kind, such as a call stack, has gaps where branches were taken.
        if !format.contains(SampleFormat::BRANCH_STACK)
            || !layout
                .branch_sample_format
                .contains(BranchSampleFormat::ANY)
        {
            return Ok(sample);
        }
        let words = SampleFormat::TIME
            | SampleFormat::ADDR
            | SampleFormat::ID
            | SampleFormat::STREAM_ID
            | SampleFormat::CPU
            | SampleFormat::PERIOD;
        fields.items(present(words), 1)?;
        if format.contains(SampleFormat::READ) {
            skip_counter_values(&mut fields, read_format)?;
        }
        if format.contains(SampleFormat::CALLCHAIN) {
            let depth = fields.u64()?;
            fields.items(depth, 1)?;
        }
        if format.contains(SampleFormat::RAW) {
            let size = fields.u32()?;
            fields.bytes(size.into())?;
        }
        let depth = fields.u64()?;
        if layout
            .branch_sample_format
            .contains(BranchSampleFormat::HW_INDEX)
        {
            fields.u64()?;
        }
        sample.stack = fields.items(depth, 3)?;
        Ok(sample)
    }

    /// The taken branches, oldest first, without unused slots and trips through the kernel.
    pub(super) fn branches(&self) -> impl Iterator<Item = [u64; 2]> {
        let words = self.stack.as_chunks().0;
        words
            .rchunks_exact(3)
            .map(|entry| [entry[0], entry[1]].map(u64::from_le_bytes))
            .filter(|&[from, to]| from | to != 0 && from | to < KERNEL_START)
    }
}

fn skip_counter_values(fields: &mut Fields, format: u64) -> Result<()> {
    let present = |bits: u64| u64::from((format & bits).count_ones());
    let values = if format & ReadFormat::GROUP.bits() != 0 {
        fields.u64()?
    } else {
        1
    };
    let times = ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING;
    fields.items(present(times.bits()), 1)?;
    fields.items(
        values,
        1 + present(ReadFormat::ID.bits() | READ_FORMAT_LOST),
    )?;
    Ok(())
}
