//! Replays the records of `perf.data` in time order.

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

use super::container::{self, Container, DAMAGED, Fields};
use super::mappings::{Mapping, Mappings};
use super::sample::RawSample;
use super::{Recording, Tally, Target};
use crate::profile::OUTSIDE;

const LONGEST_BUILD_ID: u8 = 20;
/// `PERF_RECORD_MISC_BUILD_ID_SIZE`, in the upper half of a record header's second word.
const HAS_BUILD_ID_SIZE: u32 = 1 << 15;

pub(super) fn parse(file: &[u8], target: &Target) -> Result<Recording> {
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
    container: &Container,
    target: &Target,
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
    let mut replay = Replay::new(target, ids);
    let mut useful = vec![false; perf_file.event_attributes().len()];
    while let Some(record) = record_iter.next_record(&mut perf_file).context(DAMAGED)? {
        let PerfFileRecord::EventRecord { attr_index, record } = record else {
            continue;
        };
        match record.record_type {
            RecordType::SAMPLE => {
                let body = record.data.as_slice();
                let read_format = *container.read_formats.get(attr_index).context(DAMAGED)?;
                let sample = RawSample::parse(&body, &record.parse_info, read_format)?;
                useful[attr_index] |= replay.sample(&sample);
            }
            RecordType::MMAP | RecordType::MMAP2 | RecordType::FORK | RecordType::COMM => {
                replay.change(&record)?
            }
            _ => {}
        }
    }
    for (event, _) in perf_file
        .event_attributes()
        .iter()
        .zip(useful)
        .filter(|&(_, useful)| useful)
    {
        replay.tally.name_event(event.name().unwrap_or("unknown"));
    }
    replay.finish()
}

/// The build id of each path. linux-perf-data keeps only one for each file name.
fn build_ids(table: &[u8]) -> Result<HashMap<Vec<u8>, Vec<u8>>> {
    let mut ids = HashMap::new();
    let mut table = Fields(table);
    while !table.0.is_empty() {
        let (_kind, misc_and_size) = (table.u32()?, table.u32()?);
        let size = (misc_and_size >> 16).checked_sub(8).context(DAMAGED)?;
        let mut entry = Fields(table.bytes(size.into())?);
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

struct Replay<'a> {
    target: &'a Target<'a>,
    /// The target's file name, as given and with links resolved.
    file_names: Vec<OsString>,
    build_ids: HashMap<Vec<u8>, Vec<u8>>,
    mappings: Mappings,
    tally: Tally,
    /// The id of a file that has the target's name but is another build.
    other_build: Option<Vec<u8>>,
}

impl<'a> Replay<'a> {
    fn new(target: &'a Target, build_ids: HashMap<Vec<u8>, Vec<u8>>) -> Self {
        let resolved = target.path.canonicalize().ok();
        let paths = std::iter::once(target.path).chain(resolved.as_deref());
        Self {
            target,
            file_names: paths
                .filter_map(Path::file_name)
                .map(OsStr::to_owned)
                .collect(),
            build_ids,
            mappings: Mappings::default(),
            tally: Tally::default(),
            other_build: None,
        }
    }

    /// Returns whether the sample concerns the target.
    fn sample(&mut self, sample: &RawSample) -> bool {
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
        self.tally.count(1, matched);
        matched
    }

    /// Follows a change to an address space.
    fn change(&mut self, record: &RawEventRecord) -> Result<()> {
        if record.record_type == RecordType::MMAP2
            && record.misc & PERF_RECORD_MISC_MMAP_BUILD_ID != 0
        {
            // The parser asserts this.
            let id_length = record.data.as_slice().get(32).copied();
            ensure!(
                id_length.is_some_and(|length| length <= LONGEST_BUILD_ID),
                DAMAGED
            );
        }
        let mapping = |start: u64, length, offset| Mapping {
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

    /// A recorded build id decides, whatever the name. Without one, the file name does.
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
