//! Reads `perf.data`.
//!
//! A sample holds run-time addresses, whose meaning depends on what its process had mapped at that
//! moment. So the records are replayed in time order, into which the linux-perf-data crate sorts
//! them: `mmap`, `fork` and `exec` update the mappings, and each sample is translated through the
//! mappings as they are then.

use std::ffi::{OsStr, OsString};
use std::io::{Cursor, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hashbrown::HashMap;
use linux_perf_data::linux_perf_event_reader::constants::PERF_RECORD_MISC_MMAP_BUILD_ID;
use linux_perf_data::linux_perf_event_reader::{
    EventRecord, Mmap2FileId, RawEventRecord, RecordType,
};
use linux_perf_data::{Feature, PerfFileReader, PerfFileRecord};

use super::container::{self, DAMAGED, PerfContainer, PerfFields};
use super::mappings::{ProcessMapping, TargetMappings};
use super::sample::PerfSample;
use super::{Recording, RecordingTally, RecordingTarget};
use crate::profile::OUTSIDE;

const LONGEST_BUILD_ID: u8 = 20;
/// `PERF_RECORD_MISC_BUILD_ID_SIZE`, in the upper half of a record header's second word.
const HAS_BUILD_ID_SIZE: u32 = 1 << 15;

pub(super) fn parse(file: &[u8], target: &RecordingTarget) -> Result<Recording> {
    let container = container::check(file)?;
    match &container.pipe {
        Some(pipe) => replay(
            PerfFileReader::parse_pipe(pipe.stream()).context(DAMAGED)?,
            &container,
            target,
        ),
        None => replay(
            PerfFileReader::parse_file(Cursor::new(file)).context(DAMAGED)?,
            &container,
            target,
        ),
    }
}

fn replay(
    reader: PerfFileReader<impl Read>,
    container: &PerfContainer,
    target: &RecordingTarget,
) -> Result<Recording> {
    let PerfFileReader {
        mut perf_file,
        mut record_iter,
    } = reader;
    let table = perf_file
        .feature_section_data(Feature::BUILD_ID)
        .unwrap_or_default();
    let mut ids = build_ids(table)?;
    for record in &container.build_ids {
        ids.extend(build_ids(record)?);
    }
    let mut replay = PerfReplay::new(target, ids);
    let mut event_matched = vec![false; perf_file.event_attributes().len()];
    while let Some(record) = record_iter.next_record(&mut perf_file).context(DAMAGED)? {
        let PerfFileRecord::EventRecord { attr_index, record } = record else {
            continue;
        };
        match record.record_type {
            RecordType::SAMPLE => {
                let body = record.data.as_slice();
                let read_format = *container.read_formats.get(attr_index).context(DAMAGED)?;
                let sample = PerfSample::parse(&body, &record.parse_info, read_format)?;
                event_matched[attr_index] |= replay.add_sample(&sample);
            }
            RecordType::MMAP | RecordType::MMAP2 | RecordType::FORK | RecordType::COMM => {
                replay.update_mappings(&record)?
            }
            _ => {}
        }
    }
    let events = perf_file.event_attributes().iter().zip(event_matched);
    for (event, _) in events.filter(|&(_, matched)| matched) {
        replay.tally.name_event(event.name().unwrap_or("unknown"));
    }
    replay.finish()
}

/// Parses a list of perf's `build_id_event` records into a map from path to build id.
/// linux-perf-data's own map keeps only one id for each file name, even if the folders differ.
fn build_ids(table: &[u8]) -> Result<HashMap<Vec<u8>, Vec<u8>>> {
    let mut ids = HashMap::new();
    let mut table = PerfFields(table);
    while !table.0.is_empty() {
        let (_kind, misc_and_size) = (table.u32()?, table.u32()?);
        let size = (misc_and_size >> 16).checked_sub(8).context(DAMAGED)?;
        let mut entry = PerfFields(table.bytes(size.into())?);
        let (_process, id) = (entry.u32()?, entry.bytes(24)?);
        let length = if misc_and_size & HAS_BUILD_ID_SIZE == 0 {
            LONGEST_BUILD_ID
        } else {
            id[20].min(LONGEST_BUILD_ID)
        };
        let path = &entry.0[..memchr::memchr(0, entry.0).unwrap_or(entry.0.len())];
        ids.insert(path.to_vec(), id[..length.into()].to_vec());
    }
    Ok(ids)
}

/// The state of the recorded system at one point in the file, and the sums so far.
struct PerfReplay<'a> {
    target: &'a RecordingTarget<'a>,
    /// The target's file name, both as it was given and with symbolic links resolved.
    file_names: Vec<OsString>,
    /// The build id that perf recorded for each path.
    build_ids: HashMap<Vec<u8>, Vec<u8>>,
    mappings: TargetMappings,
    tally: RecordingTally,
    /// The build id of a mapped file that has the target's name but is another build. It explains
    /// the failure if no sample matches.
    other_build: Option<Vec<u8>>,
}

impl<'a> PerfReplay<'a> {
    fn new(target: &'a RecordingTarget, build_ids: HashMap<Vec<u8>, Vec<u8>>) -> Self {
        let resolved = target.path.canonicalize().ok();
        let paths = std::iter::once(target.path).chain(resolved.as_deref());
        Self {
            target,
            file_names: paths
                .filter_map(Path::file_name)
                .map(OsStr::to_owned)
                .collect(),
            build_ids,
            mappings: TargetMappings::default(),
            tally: RecordingTally::default(),
            other_build: None,
        }
    }

    /// Adds a sample's address, its branches and the runs between them. Returns whether the sample
    /// concerns the target.
    fn add_sample(&mut self, sample: &PerfSample) -> bool {
        let translate = self.mappings.translator(sample.process, self.target);
        let mut matched = self.tally.add_sample(translate(sample.address), 1);
        let mut run_start = OUTSIDE;
        self.tally.has_filtered_stacks |= sample.has_filtered_stack && matched;
        for entry in sample.branches() {
            let [from, to] = [entry.from, entry.to].map(&translate);
            self.tally.add_run(run_start, from, 1);
            matched |= self
                .tally
                .add_branch(from, to, 1, entry.is_mispredicted().into());
            run_start = to;
        }
        self.tally.add_to_totals(1, matched);
        matched
    }

    /// Applies an `mmap`, `fork` or `exec` record to the address space of its process.
    fn update_mappings(&mut self, record: &RawEventRecord) -> Result<()> {
        if record.record_type == RecordType::MMAP2
            && record.misc & PERF_RECORD_MISC_MMAP_BUILD_ID != 0
        {
            // linux-perf-data would panic on a longer build id.
            let id_length = record.data.as_slice().get(32).copied();
            ensure!(
                id_length.is_some_and(|length| length <= LONGEST_BUILD_ID),
                DAMAGED
            );
        }
        let mapping = |start: u64, length, offset| ProcessMapping {
            start,
            end: start.saturating_add(length),
            offset,
        };
        match record.parse().context(DAMAGED)? {
            EventRecord::Mmap(map) => {
                let is_target = self.is_target(&map.path.as_slice(), None);
                self.mappings.map(
                    map.pid,
                    mapping(map.address, map.length, map.page_offset),
                    is_target,
                );
            }
            EventRecord::Mmap2(map) => {
                let build_id = match &map.file_id {
                    Mmap2FileId::BuildId(id) if !id.is_empty() => Some(id.as_slice()),
                    _ => None,
                };
                let is_target = self.is_target(&map.path.as_slice(), build_id);
                self.mappings.map(
                    map.pid,
                    mapping(map.address, map.length, map.page_offset),
                    is_target,
                );
            }
            EventRecord::Fork(fork) if fork.pid != fork.ppid => {
                self.mappings.fork(fork.ppid, fork.pid)
            }
            EventRecord::Comm(command) if command.is_execve => self.mappings.exec(command.pid),
            _ => {}
        }
        Ok(())
    }

    /// Whether the mapped file at `path` is the target. If a build id was recorded, in the
    /// mapping's record or in the table, that decides whatever the name is. Otherwise the file name
    /// does.
    fn is_target(&mut self, path: &[u8], build_id: Option<&[u8]>) -> bool {
        let present_path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        let name = Path::new(OsStr::from_bytes(present_path)).file_name();
        let same_name = self
            .file_names
            .iter()
            .any(|ours| Some(ours.as_os_str()) == name);
        let Some(build_id) = build_id.or_else(|| self.build_ids.get(path).map(Vec::as_slice))
        else {
            return same_name;
        };
        let same_build =
            self.target.has_build_id(build_id) || (same_name && self.target.ignores_build_id);
        if same_name && !same_build {
            self.other_build = Some(build_id.to_vec());
        }
        same_build
    }

    /// Fails, with the likeliest cause, if no sample concerns the target.
    fn finish(self) -> Result<Recording> {
        let (total, path) = (self.tally.total, self.target.path.display());
        ensure!(total > 0, "it holds no samples");
        match self.other_build {
            _ if self.tally.matched > 0 => Ok(self.tally.finish()),
            Some(theirs) => {
                let ours = self
                    .target
                    .build_id
                    .map_or_else(|| "none".to_owned(), hex::encode);
                bail!(
                    "it is of another build: the build id was {}, and {path} has {ours}",
                    hex::encode(theirs)
                )
            }
            None => bail!("none of its {total} samples lies in {path}"),
        }
    }
}
