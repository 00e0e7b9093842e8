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
/// The bits of `branch_sample_type` that ask for only some kinds of branch. With none of them, all
/// are recorded: the stacks that perf makes from a hardware trace do not even set `ANY`.
const KIND_FILTERS: BranchSampleFormat = BranchSampleFormat::ANY_CALL
    .union(BranchSampleFormat::ANY_RETURN)
    .union(BranchSampleFormat::IND_CALL)
    .union(BranchSampleFormat::ABORT_TX)
    .union(BranchSampleFormat::IN_TX)
    .union(BranchSampleFormat::NO_TX)
    .union(BranchSampleFormat::COND)
    .union(BranchSampleFormat::CALL_STACK)
    .union(BranchSampleFormat::IND_JUMP)
    .union(BranchSampleFormat::CALL);
/// The size of a `perf_branch_entry`.
const ENTRY_SIZE: usize = 24;
/// How many branches Skylake records.
const SKYLAKE_DEPTH: usize = 32;

/// A `perf_branch_entry`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct StackEntry {
    pub(super) from: u64,
    pub(super) to: u64,
    flags: u64,
}

impl StackEntry {
    fn read(bytes: &[u8; ENTRY_SIZE]) -> Self {
        let [from, to, flags] =
            std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        Self { from, to, flags }
    }

    pub(super) fn is_mispredicted(self) -> bool {
        self.flags & 1 != 0
    }

    /// Whether the program itself took this branch.
    fn was_taken(self) -> bool {
        /// `PERF_BR_SPEC_WRONG_PATH`: AMD's processors also record what they ran ahead into.
        const WRONG_PATH: u64 = 1;
        let speculation = self.flags >> 24 & 0b11;
        // Zero is an unused slot, or the place where a hardware trace paused or went on.
        self.from != 0
            && self.to != 0
            && self.from | self.to < KERNEL_START
            && speculation != WRONG_PATH
    }
}

pub(super) struct RawSample<'a> {
    pub(super) process: i32,
    pub(super) address: u64,
    /// Source, target and flags of each branch, newest first.
    stack: &'a [[u8; ENTRY_SIZE]],
    /// Whether it has a branch stack that is of no use, as it holds only some kinds of branch.
    pub(super) has_filtered_stack: bool,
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
            has_filtered_stack: false,
        };
        if !format.contains(SampleFormat::BRANCH_STACK) {
            return Ok(sample);
        }
        // A stack filtered by kind, such as a call stack, has gaps where branches were taken.
        let kinds = layout.branch_sample_format;
        if !kinds.contains(BranchSampleFormat::ANY) && kinds.intersects(KIND_FILTERS) {
            sample.has_filtered_stack = true;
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
        sample.stack = fields.items(depth, 3)?.as_chunks().0;
        Ok(sample)
    }

    /// The branches that the program took, oldest first, without trips through the kernel.
    pub(super) fn branches(&self) -> impl Iterator<Item = StackEntry> {
        let stack = &self.stack[usize::from(self.has_doubled_entry())..];
        let entries = stack.iter().rev().map(StackEntry::read);
        entries.filter(|entry| entry.was_taken())
    }

    /// Skylake sometimes repeats its newest entry, and neither the kernel nor perf removes the copy.
    /// A loop repeats entries too, but its branch leads backwards and seldom comes just twice.
    fn has_doubled_entry(&self) -> bool {
        if self.stack.len() != SKYLAKE_DEPTH {
            return false;
        }
        let [newest, second, third] = [0, 1, 2].map(|at| StackEntry::read(&self.stack[at]));
        let is_loop =
            newest.to <= newest.from && (third.from, third.to) == (newest.from, newest.to);
        newest == second && !is_loop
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
