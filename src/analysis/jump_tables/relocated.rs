//! x

use rayon::prelude::*;

use super::{JumpTable, signed_entry};
use crate::analysis::marks::{Mark, Marks};
use crate::analysis::references::{DistanceRun, InnerReference, InnerUse, References};
use crate::analysis::summaries::{FunctionShape, Summaries};
use crate::analysis::units::Units;
use crate::binary::{Input, Traits};
use crate::ir::FunctionId;

/// How far before a run of distances their base might lie, as it does in a relative vtable.
const BASE_SLACK: u64 = 256;
/// How far before an entry its base might lie, if that is not where its run starts.
const BASE_REACH: u64 = 8192;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::analysis) struct TableBase {
    pub(crate) address: u64,
    pub(crate) user: FunctionId,
}

impl JumpTable {
    /// The longest table at `address` that lies in `run` and ends by `limit`.
    fn within(run: &DistanceRun, address: u64, limit: u64, unit: FunctionId) -> Self {
        let room = (run.places.end.min(limit) - address) / u64::from(run.width);
        Self {
            unit,
            address,
            length: room.try_into().unwrap_or(u32::MAX),
            width: run.width,
            is_relative: true,
        }
    }
}

/// Pairs of functions that share one of the tables at the sorted `bases`, or where one's table
/// leads into the other, which the compiler split off it.
pub(in crate::analysis) fn ties_through_tables(
    input: &Input,
    references: &References,
    bases: &[TableBase],
) -> Vec<(FunctionId, FunctionId)> {
    let ties =
        bases
            .par_iter()
            .enumerate()
            .flat_map_iter(|(index, &TableBase { address, user })| {
                let next = bases.get(index + 1);
                let sharer = next
                    .filter(|next| next.address == address)
                    .map(|next| next.user);
                let table = references.distances_at(address).map(|run| {
                    JumpTable::within(run, address, next.map_or(u64::MAX, |it| it.address), user)
                });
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

pub(in crate::analysis) struct TableFinder<'a> {
    pub(crate) input: &'a Input<'a>,
    pub(crate) references: &'a References,
    pub(crate) summaries: &'a Summaries<'a>,
    pub(crate) units: &'a Units,
    pub(crate) marks: &'a Marks<'a>,
}

impl TableFinder<'_> {
    /// The tables that relocations suggest, by unit. Data flow has yet to confirm them.
    /// Every distance that none of them explains holds whatever it may point to.
    pub(crate) fn find(
        &self,
        bases: &[TableBase],
        inner_references: &mut Vec<InnerReference>,
    ) -> Vec<JumpTable> {
        let groups: Vec<&[TableBase]> = bases.chunk_by(|a, b| a.address == b.address).collect();
        let mut tables: Vec<JumpTable> = (groups.par_iter().enumerate())
            .filter_map(|(index, users)| {
                let limit = groups
                    .get(index + 1)
                    .map_or(u64::MAX, |next| next[0].address);
                users.iter().find_map(|base| {
                    self.measure(base.address, limit, self.units.leader(base.user))
                })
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
                let nearest = bases[..bases.partition_point(|it| it.address <= place)]
                    .last()
                    .map(|it| it.address);
                self.hold_unexplained(
                    run,
                    place,
                    nearest.filter(|&it| it >= run.places.start),
                    inner_references,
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
        let jumps_indirectly = self.units.parts(unit).any(|id| {
            self.summaries
                .shape(id)
                .contains(FunctionShape::JUMPS_INDIRECTLY)
        });
        (jumps_indirectly && leads_inside).then_some(JumpTable {
            length: length as u32,
            ..longest
        })
    }

    /// `nearest` is the last address in the run, up to `place`, that code takes.
    fn hold_unexplained(
        &self,
        run: &DistanceRun,
        place: u64,
        nearest: Option<u64>,
        inner_references: &mut Vec<InnerReference>,
    ) {
        let functions = &self.input.functions;
        let distance = signed_entry(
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
                inner_references.push(InnerReference {
                    address: from_place,
                    kind: InnerUse::Value,
                });
            }
        } else if let Some(id) = functions.containing(from_base) {
            self.marks.note_block_start(id, from_base);
        }
    }
}
