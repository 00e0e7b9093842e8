//! The address map, sorted into its three kinds of record.

use relace_linker::Run;

use super::findings::Place;
use super::sections::Sections;
use super::sorted::{Addressed, ByteSet, Sorted};
use crate::binary::Elf;

/// A longer run is recorded in parts of this length, which may cut an instruction.
const LONGEST_RECORD: u32 = u16::MAX as u32;

impl Addressed for Run {
    #[inline]
    fn address(&self) -> u64 {
        self.input
    }
}

pub(super) fn start_of(run: &Run) -> Place {
    Place {
        output: run.output,
        input: run.input,
    }
}

fn distance_of(run: &Run) -> u64 {
    run.output.wrapping_sub(run.input)
}

pub(super) struct Map<'a> {
    /// Copied instructions.
    pub(super) runs: Sorted<Run>,
    /// Blocks that are reached by their address, and code that stands for an instruction.
    pub(super) points: Sorted<Run>,
    /// Copied jump tables.
    pub(super) copies: Sorted<Run>,
    copies_by_output: Vec<Run>,
    copies_by_distance: Vec<Run>,
    /// Where runs start in the output.
    pub(super) run_starts: ByteSet<'a>,
    /// Where points lie in the output.
    pub(super) point_places: ByteSet<'a>,
}

impl<'a> Map<'a> {
    /// `records` are in the order of their input addresses.
    pub(super) fn new(records: &[Run], output: &'a Elf<'a>, sections: &Sections) -> Self {
        let (run_starts, point_places) = (ByteSet::new(output), ByteSet::new(output));
        let mut runs = Vec::with_capacity(records.len());
        let (mut points, mut copies) = (Vec::new(), Vec::new());
        for &record in records {
            if record.length == 0 {
                point_places.insert(record.output);
                points.push(record);
            } else if sections.is_new_constant(record.output) {
                copies.push(record);
            } else {
                run_starts.insert(record.output);
                runs.push(record);
            }
        }
        let mut copies_by_output = copies.clone();
        copies_by_output.sort_by_key(|copy| copy.output);
        let mut copies_by_distance = copies.clone();
        copies_by_distance.sort_by_key(distance_of);
        Self {
            copies_by_output,
            copies_by_distance,
            runs: Sorted::new(runs),
            points: Sorted::new(points),
            copies: Sorted::new(copies),
            run_starts,
            point_places,
        }
    }

    /// Whether `new` is where code that seeks `old` by its address now finds it.
    #[inline]
    pub(super) fn is_point(&self, old: u64, new: u64) -> bool {
        self.points
            .at(old)
            .next()
            .is_some_and(|point| point.output == new)
    }

    /// Whether the code at `new` claims to do the work of the instruction at `old`.
    pub(super) fn stands_for(&self, old: u64, new: u64) -> bool {
        self.points.at(old).any(|point| point.output == new)
    }

    #[inline]
    pub(super) fn has_point(&self, old: u64) -> bool {
        self.points.at(old).next().is_some()
    }

    /// Whether `old` has a point as a block that is reached by address, and not only as an
    /// instruction that other code stands for. Such a block opens with a run or with a second point.
    pub(super) fn has_entry(&self, old: u64) -> bool {
        let mut points = self.points.at(old);
        points.next().is_some_and(|first| {
            self.runs.at(old).next().is_some() || points.any(|it| it.output == first.output)
        })
    }

    pub(super) fn starts_block(&self, old: u64) -> bool {
        self.has_point(old) || self.runs.at(old).next().is_some()
    }

    /// The copies that lie `distance` bytes past their tables.
    pub(super) fn copies_at_distance(&self, distance: u64) -> impl Iterator<Item = &Run> {
        let copies = &self.copies_by_distance;
        let later = copies[copies.partition_point(|it| distance_of(it) < distance)..].iter();
        later.take_while(move |it| distance_of(it) == distance)
    }

    /// Whether `new` is a copy of the table entry at `old`. Adjacent tables may share one run.
    pub(super) fn is_copy(&self, old: u64, new: u64) -> bool {
        let copies = &self.copies_by_output;
        let earlier = &copies[..copies.partition_point(|copy| copy.output <= new)];
        earlier.last().is_some_and(|copy| {
            let offset = new - copy.output;
            offset < copy.length.into() && old == copy.input + offset
        })
    }
}

/// The run that starts at `index`, with all its parts. `None` if it is itself a later part.
#[inline]
pub(super) fn whole_run(records: &Sorted<Run>, index: usize) -> Option<Run> {
    let step = u64::from(LONGEST_RECORD);
    let is_sequel = |first: &Run, second: &Run| {
        first.length == LONGEST_RECORD && start_of(first).plus(step) == start_of(second)
    };
    let mut part = &records[index];
    let mut earlier = records.at(part.input.wrapping_sub(step));
    if earlier.any(|first| is_sequel(first, part)) {
        return None;
    }
    let mut length = part.length;
    while part.length == LONGEST_RECORD
        && let Some(next) = records.at(part.input + step).find(|it| is_sequel(part, it))
    {
        (part, length) = (next, length.saturating_add(next.length));
    }
    Some(Run {
        length,
        ..records[index]
    })
}
