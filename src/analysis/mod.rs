//! Control flow, jump tables and references: the evidence for what may move.

mod addresses;
mod findings;
mod inspection;
mod jump_tables;
mod marks;
mod pin_reason;
mod references;
mod safe_fetch;
mod stub_rows;
mod summaries;
mod tracing;
mod units;

use std::ops::Range;

use bumpalo::Bump;
use rayon::prelude::*;
use smallvec::SmallVec;

use self::addresses::{AddressAnalysis, AddressHabits, StoredAddresses};
pub(crate) use self::findings::{Findings, Redirect};
use self::inspection::Inspector;
pub(crate) use self::jump_tables::JumpTable;
use self::jump_tables::TableFinder;
pub(crate) use self::marks::{FrozenMarks, Mark, Marks};
pub use self::pin_reason::PinReason;
use self::references::{
    InnerReference, InnerUse, References, inner_references_in, note_possible_address,
    note_taken_address,
};
pub(crate) use self::summaries::FunctionShape;
use self::summaries::Summaries;
use self::units::Units;
use crate::binary::{Input, UnwindTable, probes};
use crate::ir::{self, Body, EntryPoint, FunctionId, LiftSource};
use crate::support::threads::TASKS_AT_ONCE;

/// Functions per parallel task.
const TASK_SIZE: usize = 128;

/// What one pass over all code and relocations shows.
pub(crate) struct Survey<'a> {
    pub(crate) input: &'a Input<'a>,
    pub(crate) references: References,
    pub(crate) summaries: Summaries<'a>,
    pub(crate) units: Units,
    /// What the file itself demands. Planning adds what follows from its own choices, to a copy.
    marks: FrozenMarks,
    pub(crate) habits: AddressHabits,
    /// The lowest address, past the program headers, that any code names.
    pub(crate) lowest_reference: Option<u64>,
    /// Sorted.
    inner_references: Vec<InnerReference>,
    /// By unit, then by address.
    tables: Vec<JumpTable>,
    /// Sorted addresses that some function calls as its very last instruction.
    noreturn_callees: Vec<u64>,
}

impl<'a> Survey<'a> {
    pub(crate) fn take(input: &'a Input<'a>) -> Self {
        let marks = Marks::new(input);
        let (references, stored) = rayon::join(
            || References::collect(input, &marks),
            || StoredAddresses::collect(input),
        );
        let (summaries, mut found) = Summaries::build(input, &references, &stored, &marks);
        found.table_bases.par_sort_unstable();
        found.noreturn_callees.sort_unstable();
        found.noreturn_callees.dedup();

        let table_ties = jump_tables::ties_through_tables(input, &references, &found.table_bases);
        found.ties.extend(table_ties);
        let units = Units::join(input, &found.jumps, &found.ties);

        let mut inner_references = found.inner_references;
        let suspects = references.suspects(input);
        for word in suspect_words(input, &suspects) {
            note_possible_address(input, &marks, word, &mut inner_references);
        }
        for pointer in &references.pointers {
            note_taken_address(input, &marks, pointer.target, &mut inner_references);
        }

        let habits = AddressAnalysis::new(
            input,
            &summaries,
            stored,
            &found.noreturn_callees,
            !suspects.is_empty(),
        )
        .follow(found.sources, &marks);
        stub_rows::hold_addresses(input, &summaries, &marks);
        safe_fetch::pin_routines(input, &references, &marks);
        for address in probes::systemtap_addresses(&input.file) {
            marks.add_at(address, Mark::PROBED);
        }

        let finder = TableFinder {
            input,
            references: &references,
            summaries: &summaries,
            units: &units,
            marks: &marks,
        };
        let tables = finder.find(&found.table_bases, &mut inner_references);
        inner_references.par_sort_unstable();
        inner_references.dedup();

        let survey = Self {
            input,
            references,
            summaries,
            units,
            marks: FrozenMarks::default(),
            habits,
            lowest_reference: found.lowest_reference,
            inner_references,
            tables,
            noreturn_callees: found.noreturn_callees,
        };
        if !survey.references.are_complete {
            let ids = input.functions.par_ids();
            ids.for_each(|id| jump_tables::protect_tables_of(&survey, &marks, id));
        }
        (input.functions.gaps.par_iter()).for_each(|gap| survey.mark_targets_of_gap(&marks, gap));
        Self {
            marks: marks.freeze(),
            ..survey
        }
    }

    fn mark_targets_of_gap(&self, marks: &Marks, gap: &Range<u64>) {
        let input = self.input;
        self.hold_targets_of_bytes(marks, gap.clone());
        marks.hold(gap.start);
        input.isa.decoder.possible_leads(
            input.file.bytes_in(gap.clone()),
            gap.start,
            &mut |target| {
                if !input.functions.is_code(target) {
                    jump_tables::protect_targets(self, marks, target);
                }
            },
        );
    }

    /// The marks that `id` has before anything is planned. The plan has the final ones.
    pub(crate) fn initial_mark(&self, id: FunctionId) -> Mark {
        self.marks.get(id)
    }

    /// Whether a probe note names one of the instructions of `id`.
    pub(crate) fn is_probed(&self, id: FunctionId) -> bool {
        self.marks.get(id).contains(Mark::PROBED)
    }

    /// A copy of the marks, for a plan to add to.
    pub(crate) fn reopen_marks(&self) -> Marks<'a> {
        self.marks.reopen(self.input)
    }

    /// Holds whatever would otherwise be patched in the data of `range`.
    pub(crate) fn exclude(&self, marks: &Marks, range: &Range<u64>) {
        let overlaps = |start, end| start < range.end && range.start < end;
        for pointer in self
            .references
            .pointers
            .iter()
            .filter(|it| overlaps(it.place, it.place + u64::from(it.form.width())))
        {
            marks.hold(pointer.target);
        }
        for table in self
            .tables
            .iter()
            .filter(|table| overlaps(table.address, table.end()))
        {
            marks.add(table.unit, Mark::TABLES_KEPT);
        }
    }

    /// Findings for each function that leads a unit. `is_selected` is asked of leaders.
    pub(crate) fn inspect(
        &self,
        marks: &Marks,
        is_selected: impl Fn(FunctionId) -> bool + Sync,
        moves_tables: bool,
    ) -> Vec<Option<Box<Findings>>> {
        self.input
            .functions
            .par_ids()
            .with_min_len(TASK_SIZE)
            .with_max_len(TASK_SIZE * TASKS_AT_ONCE)
            .map_init(
                || Inspector::new(self.input.isa),
                |inspector, id| {
                    (self.units.leader(id) == id).then(|| {
                        inspector.inspect(self, marks, id, is_selected(id), moves_tables)
                    })?
                },
            )
            .collect()
    }

    /// Builds the body of the unit that `id` belongs to.
    pub(crate) fn lift<'arena>(
        &'arena self,
        arena: &'arena Bump,
        id: FunctionId,
        entries: &[EntryPoint],
    ) -> Body<'arena> {
        let source = |id| LiftSource {
            id,
            code: self.summaries.decoded(id),
            falls_to: self.summaries.falls_to(id),
            keeps_padding: self.is_probed(id),
        };
        let sources: SmallVec<[LiftSource; 2]> = self.units.parts(id).map(source).collect();
        ir::lift(arena, &sources, entries)
    }

    /// Where the indirect jumps of a unit may lead: the targets of each table, with its address,
    /// and then the addresses inside the unit that are values.
    pub(crate) fn indirect_targets(&self, leader: FunctionId) -> Vec<(Option<u64>, u64)> {
        let in_tables = self.tables_of(leader).iter().flat_map(|table| {
            let entries = table.entries(&self.input.file);
            entries.map(|(_, target)| (Some(table.address), target))
        });
        let labels = (self.units.parts(leader))
            .flat_map(|id| {
                inner_references_in(&self.inner_references, self.input.functions[id].range())
            })
            .filter(|reference| reference.kind == InnerUse::Value);
        in_tables
            .chain(labels.map(|it| (None, it.address)))
            .collect()
    }

    pub(crate) fn is_split_part(&self, id: FunctionId) -> bool {
        units::is_split_part(self.input, id, &mut UnwindTable::default())
    }

    /// Whether an instruction of `id` starts at `address`, or its decoding leaves that open.
    fn may_start_instruction(&self, id: FunctionId, address: u64) -> bool {
        self.summaries.decoded(id).starts_instruction(address)
            || self.summaries.shape(id).contains(FunctionShape::IRREGULAR)
    }

    fn tables_of(&self, leader: FunctionId) -> &[JumpTable] {
        let first = self.tables.partition_point(|table| table.unit < leader);
        let count = self.tables[first..]
            .iter()
            .take_while(|table| table.unit == leader)
            .count();
        &self.tables[first..first + count]
    }

    /// Holds everything that bytes which are not understood might refer to.
    fn hold_targets_of_bytes(&self, marks: &Marks, range: Range<u64>) {
        for field in self.references.fields_in(range.clone()) {
            marks.hold(field.target);
        }
        marks.hold_possible_targets(range);
    }
}

/// The words of data whose values lie in `suspects`.
fn suspect_words(input: &Input, suspects: &Range<u64>) -> Vec<u64> {
    let sections = input
        .file
        .sections
        .par_iter()
        .filter(|it| it.is_loaded() && !it.is_executable() && !suspects.is_empty());
    let words = sections.flat_map_iter(|section| {
        let aligned = section
            .data
            .get((section.address.wrapping_neg() % 8) as usize..)
            .unwrap_or_default();
        aligned
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_le_bytes)
    });
    words.filter(|word| suspects.contains(word)).collect()
}
