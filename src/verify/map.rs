//! The records of the address map, which translates input addresses to output addresses, sorted
//! into runs of copied instructions, points that have no length, and copies of jump tables.

use relace_linker::Run;

use super::elf_view::ElfView;
use super::findings::AddressPair;
use super::sections::PairedSections;
use super::sorted::{AddressOrdered, LoadedByteSet, OrderedByAddress};

/// A longer run is recorded in parts of this length, which may cut an instruction.
const LONGEST_RECORD: u32 = u16::MAX as u32;

impl OrderedByAddress for Run {
    #[inline]
    fn address(&self) -> u64 {
        self.input
    }
}

pub(super) fn start_of(run: &Run) -> AddressPair {
    AddressPair {
        output: run.output,
        input: run.input,
    }
}

fn distance_of(run: &Run) -> u64 {
    run.output.wrapping_sub(run.input)
}

pub(super) struct ClaimedMap<'a> {
    /// Copied instructions.
    pub(super) runs: AddressOrdered<Run>,
    /// Records of no length. The first for an input address says where a branch or pointer to that
    /// address must now lead. Any point may also say which instruction some new code stands for.
    pub(super) points: AddressOrdered<Run>,
    /// Copied jump tables.
    pub(super) copies: AddressOrdered<Run>,
    copies_by_output: Vec<Run>,
    copies_by_distance: Vec<Run>,
    /// Where runs start in the output.
    pub(super) run_starts: LoadedByteSet<'a>,
    /// Where points lie in the output.
    pub(super) point_outputs: LoadedByteSet<'a>,
}

impl<'a> ClaimedMap<'a> {
    /// `records` are in the order of their input addresses.
    pub(super) fn new(records: &[Run], output: &'a ElfView<'a>, sections: &PairedSections) -> Self {
        let (run_starts, point_outputs) = (LoadedByteSet::new(output), LoadedByteSet::new(output));
        let mut runs = Vec::with_capacity(records.len());
        let (mut points, mut copies) = (Vec::new(), Vec::new());
        for &record in records {
            if record.length == 0 {
                point_outputs.insert(record.output);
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
            runs: AddressOrdered::new(runs),
            points: AddressOrdered::new(points),
            copies: AddressOrdered::new(copies),
            run_starts,
            point_outputs,
        }
    }

    /// Whether `new` is where a branch or pointer to `old` must now lead to reach the new code.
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

    /// Whether `old` starts a block that is reached by its address, and is not merely an
    /// instruction that new code stands for. Such a block has a run, or a second point, besides its
    /// first point.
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

/// The record at `index`, joined with the records that continue it if the run was too long for one.
/// `None` if the record itself continues an earlier one.
#[inline]
pub(super) fn whole_run(records: &AddressOrdered<Run>, index: usize) -> Option<Run> {
    let step = u64::from(LONGEST_RECORD);
    let is_continued_by = |first: &Run, second: &Run| {
        first.length == LONGEST_RECORD && start_of(first).plus(step) == start_of(second)
    };
    let mut part = &records[index];
    let mut earlier = records.at(part.input.wrapping_sub(step));
    if earlier.any(|first| is_continued_by(first, part)) {
        return None;
    }
    let mut length = part.length;
    while part.length == LONGEST_RECORD
        && let Some(next) = records
            .at(part.input + step)
            .find(|it| is_continued_by(part, it))
    {
        (part, length) = (next, length.saturating_add(next.length));
    }
    Some(Run {
        length,
        ..records[index]
    })
}
