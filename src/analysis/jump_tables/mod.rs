//! Jump tables, and which of the stored distances to code they explain.

pub(crate) mod bounds;
pub(crate) mod copies;
pub(crate) mod guards;
pub(crate) mod jumps;
pub(crate) mod limits;

use rayon::prelude::*;
use relace_linker::EdgeKind;

use super::marks::{Mark, Marks};
use super::references::mentions::{Mention, MentionKind};
use super::references::{Distances, References};
use super::summaries::{FunctionShape, Summaries};
use super::units::Units;
use crate::binary::{Elf, Input, Traits};
use crate::ir::FunctionId;

/// How far before a run of distances their base might lie, as it does in a relative vtable.
const BASE_SLACK: u64 = 256;
/// How far before an entry its base might lie, if that is not where its run starts.
const BASE_REACH: u64 = 8192;

/// A table of ways into the blocks of one unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct JumpTable {
    /// The leader of the unit that uses it.
    pub(crate) unit: FunctionId,
    pub(crate) address: u64,
    pub(crate) length: u32,
    pub(crate) width: u8,
    /// Whether entries are distances from the table's start, and not addresses.
    pub(crate) is_relative: bool,
}

impl JumpTable {
    /// The longest table at `address` that lies in `run` and ends by `limit`.
    fn within(run: &Distances, address: u64, limit: u64, unit: FunctionId) -> Self {
        let room = (run.places.end.min(limit) - address) / u64::from(run.width);
        Self {
            unit,
            address,
            length: room.try_into().unwrap_or(u32::MAX),
            width: run.width,
            is_relative: true,
        }
    }

    /// Each entry's place, and the address that it leads to.
    pub(crate) fn entries(&self, file: &Elf) -> impl Iterator<Item = (u64, u64)> {
        let bytes = file.bytes_in(self.address..self.end());
        let base = if self.is_relative { self.address } else { 0 };
        let places = (self.address..self.end()).step_by(self.width.into());
        places.zip(
            bytes
                .chunks_exact(self.width.into())
                .map(move |entry| base.wrapping_add(signed(entry))),
        )
    }

    /// The edge that makes the entry at `place`, or the same entry of a copy, lead to its target:
    /// the kind, and the addend.
    pub(crate) fn entry_field(&self, place: u64) -> (EdgeKind, i64) {
        let from_start = (place - self.address) as i64;
        match (self.is_relative, self.width) {
            (true, 4) => (EdgeKind::Delta32, from_start),
            (true, _) => (EdgeKind::Delta64, from_start),
            (false, _) => (EdgeKind::Pointer64, 0),
        }
    }

    /// Whether both hold addresses, and `other` starts at one of our entries.
    pub(super) fn includes(&self, other: &Self) -> bool {
        !self.is_relative
            && !other.is_relative
            && (self.address..self.end()).contains(&other.address)
            && (other.address - self.address).is_multiple_of(8)
    }

    pub(crate) fn end(&self) -> u64 {
        (self.address).saturating_add(u64::from(self.length) * u64::from(self.width))
    }
}

pub(super) fn signed(entry: &[u8]) -> u64 {
    match *entry {
        [a, b] => i16::from_le_bytes([a, b]) as u64,
        [a, b, c, d] => i32::from_le_bytes([a, b, c, d]) as u64,
        _ => entry.first_chunk().copied().map_or(0, u64::from_le_bytes),
    }
}

/// Pairs of functions that share one of the tables at the sorted `bases`, or where one's table
/// leads into the other, which the compiler split off it.
pub(super) fn ties(
    input: &Input,
    references: &References,
    bases: &[(u64, FunctionId)],
) -> Vec<(FunctionId, FunctionId)> {
    let ties = bases
        .par_iter()
        .enumerate()
        .flat_map_iter(|(index, &(address, user))| {
            let next = bases.get(index + 1);
            let sharer = next.filter(|next| next.0 == address).map(|next| next.1);
            let table = references
                .distances_at(address)
                .map(|run| JumpTable::within(run, address, next.map_or(u64::MAX, |it| it.0), user));
            let targets = table
                .iter()
                .flat_map(|table| table.entries(&input.file))
                .map(|(_, target)| target);
            let others = targets
                .filter(|target| !input.functions[user].range().contains(target))
                .filter_map(|it| input.functions.containing(it));
            let parts: Vec<FunctionId> = others
                .filter(|&id| input.functions[id].traits.contains(Traits::SPLIT_PART))
                .collect();
            sharer
                .into_iter()
                .chain(parts)
                .map(move |other| (user, other))
        });
    ties.collect()
}

pub(super) struct TableFinder<'a> {
    pub(super) input: &'a Input<'a>,
    pub(super) references: &'a References,
    pub(super) summaries: &'a Summaries<'a>,
    pub(super) units: &'a Units,
    pub(super) marks: &'a Marks<'a>,
}

impl TableFinder<'_> {
    /// The tables that relocations suggest, by unit. Data flow has yet to confirm them.
    /// Every distance that none of them explains holds whatever it may point to.
    pub(super) fn find(
        &self,
        bases: &[(u64, FunctionId)],
        mentions: &mut Vec<Mention>,
    ) -> Vec<JumpTable> {
        let groups: Vec<&[(u64, FunctionId)]> = bases.chunk_by(|a, b| a.0 == b.0).collect();
        let mut tables: Vec<JumpTable> = (groups.par_iter().enumerate())
            .filter_map(|(index, users)| {
                let limit = groups.get(index + 1).map_or(u64::MAX, |next| next[0].0);
                users
                    .iter()
                    .find_map(|&(base, user)| self.measure(base, limit, self.units.leader(user)))
            })
            .collect();
        let mut explained = tables.iter().peekable();
        for run in &self.references.distances {
            let mut place = run.places.start;
            while place < run.places.end {
                if let Some(table) = explained.next_if(|table| table.address <= place) {
                    place = place.max(table.end());
                    continue;
                }
                let nearest = bases[..bases.partition_point(|it| it.0 <= place)]
                    .last()
                    .map(|it| it.0);
                self.hold_unexplained(
                    run,
                    place,
                    nearest.filter(|&it| it >= run.places.start),
                    mentions,
                );
                place += u64::from(run.width);
            }
        }
        tables.par_sort_by_key(|table| table.unit);
        tables
    }

    fn measure(&self, address: u64, limit: u64, unit: FunctionId) -> Option<JumpTable> {
        let functions = &self.input.functions;
        let longest =
            JumpTable::within(self.references.distances_at(address)?, address, limit, unit);
        let own = |address| {
            functions
                .containing(address)
                .filter(|&id| self.units.leader(id) == unit)
        };
        let mut leads_inside = false;
        let mut is_plausible = |target: u64| match own(target) {
            Some(id) => {
                leads_inside |= target != functions[id].address;
                self.summaries.decoded(id).starts_instruction(target)
            }
            // Cases that cannot happen lead to the function's end; cold ones to another's start.
            None => {
                own(target.wrapping_sub(1)).is_some() || functions.starting_at(target).is_some()
            }
        };
        let mut previous = None;
        let length = (longest.entries(&self.input.file))
            .take_while(|&(_, target)| {
                previous.replace(target) == Some(target) || is_plausible(target)
            })
            .count();
        let jumps = self.units.parts(unit).any(|id| {
            self.summaries
                .shape(id)
                .contains(FunctionShape::JUMPS_INDIRECTLY)
        });
        (jumps && leads_inside).then_some(JumpTable {
            length: length as u32,
            ..longest
        })
    }

    /// `nearest` is the last address in the run, up to `place`, that code takes.
    fn hold_unexplained(
        &self,
        run: &Distances,
        place: u64,
        nearest: Option<u64>,
        mentions: &mut Vec<Mention>,
    ) {
        let functions = &self.input.functions;
        let distance = signed(
            self.input
                .file
                .bytes_in(place..place + u64::from(run.width)),
        );
        let from_place = place.wrapping_add(distance);
        let from_base = nearest.unwrap_or(run.places.start).wrapping_add(distance);
        let lowest = if nearest.is_some() {
            from_base
        } else {
            from_base.saturating_sub(BASE_SLACK)
        };
        let lowest = lowest.max(from_place.saturating_sub(BASE_REACH));
        for id in functions
            .overlapping(lowest..from_place.saturating_add(1))
            .chain(functions.containing(from_base))
        {
            self.marks.add(
                id,
                Mark::ADDRESS_HELD | Mark::BODY_NEEDED | Mark::LABELS_HELD,
            );
        }
        let possible_bases = (lowest..=from_place).rev().step_by(run.width.into());
        if !possible_bases
            .chain([from_base])
            .any(|target| functions.starting_at(target).is_some())
        {
            self.marks.hold(from_base);
            self.marks.hold(from_place);
            // Unless its base explains it, it may mark an instruction, as in a table of faults.
            let starts_instruction = |address| {
                functions
                    .containing(address)
                    .is_some_and(|id| self.summaries.decoded(id).starts_instruction(address))
            };
            if starts_instruction(from_place)
                && (from_base == from_place || nearest.is_none() || !starts_instruction(from_base))
            {
                mentions.push(Mention {
                    address: from_place,
                    kind: MentionKind::Value,
                });
            }
        } else if let Some(id) = functions.containing(from_base) {
            self.marks.block_starts_at(id, from_base);
        }
    }
}
