//! Lifts, optimises and emits units, one after another, with one arena.

use std::ops::Range;

use bumpalo::Bump;
use relace_linker::{AddressMap, Batch, LocalBlock, SymbolId};

use super::call_sites::translate_call_sites;
use super::fragment::{BranchReach, FragmentWriter};
use super::sizing::{self, Sizes};
use super::{CodeSections, Fragment, Span, Targets, record_rows, tables};
use crate::analysis::Survey;
use crate::binary::{CallSite, Lsda, UnwindTable};
use crate::ir::{Body, FunctionId, Roles};
use crate::profile::Heat;
use crate::rewrite::config::Config;
use crate::rewrite::plan::EntryId;
use crate::rewrite::transform::instrument::{Counted, Counting, Instrumenter};
use crate::rewrite::transform::{
    self, Draft, DynamicStatistics, FragmentLayout, Optimiser, PassChanges, Purpose, StandIn,
    Temperature,
};

/// What all workers share.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub(super) survey: &'a Survey<'a>,
    pub(super) heat: Option<&'a Heat>,
    pub(super) config: &'a Config<'a>,
    pub(super) optimiser: &'a Optimiser<'a>,
    pub(super) targets: Targets<'a>,
    pub(super) sections: CodeSections,
    /// The largest fragment that can use veneers, if the CPU needs any.
    pub(super) largest_with_veneers: Option<u32>,
    pub(super) counting: Option<&'a Counting<'a>>,
    /// Whether the address map holds every copied run, and not only the entry points. It always
    /// does for code whose DWARF is updated.
    pub(super) maps_every_run: bool,
}

/// The units of one task, emitted but not yet in the graph.
#[derive(Default)]
pub(super) struct EmittedTask<'data> {
    pub(super) batch: Batch<'data>,
    pub(super) fragments: Vec<Fragment>,
    pub(super) unwind_rows: Vec<u8>,
    pub(super) call_sites: Vec<CallSite>,
    pub(super) definitions: Vec<(SymbolId, LocalBlock, u32)>,
    pub(super) statistics: DynamicStatistics,
    pub(super) changes: PassChanges,
    /// Each copy of a table, with how often it is used.
    pub(super) tables: Vec<(u64, LocalBlock)>,
    pub(super) counted: Option<Counted>,
    pub(super) stand_ins: Vec<(StandIn, LocalBlock, u32)>,
}

/// An entry of the address map.
#[derive(Clone, Copy)]
struct Pair {
    input: u64,
    length: u32,
    block: LocalBlock,
    offset: u32,
}

pub(super) struct Worker<'a> {
    job: Job<'a>,
    rules: UnwindTable<'a>,
    spans: Vec<Span>,
    relaxable: Vec<u32>,
    pairs: Vec<Pair>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(job: Job<'a>) -> Self {
        Self {
            job,
            rules: UnwindTable::default(),
            spans: Vec::new(),
            relaxable: Vec::new(),
            pairs: Vec::new(),
        }
    }

    /// Emits the units that functions in `ids` lead.
    pub(super) fn emit_all<'data>(
        &mut self,
        arena: &mut Bump,
        task: u32,
        ids: Range<u32>,
    ) -> EmittedTask<'data> {
        let Job {
            survey, targets, ..
        } = self.job;
        let leaders = ids
            .map(FunctionId)
            .filter(|&id| survey.units.leader(id) == id && targets.plan.fate(id).is_moved())
            .filter(|&id| !targets.plan.folds.is_folded(id));
        let parts = leaders
            .clone()
            .flat_map(|leader| survey.units.parts(leader));
        let size: usize = parts
            .map(|id| survey.input.functions[id].size as usize + 32)
            .sum();
        let mut emitted = EmittedTask::default();
        emitted.batch.reserve(size + size / 32, size / 32);
        let mut instrumenter = self
            .job
            .counting
            .map(|counting| counting.instrumenter(task));
        for leader in leaders {
            self.emit_unit(arena, leader, instrumenter.as_mut(), &mut emitted);
            arena.reset();
        }
        emitted.counted = instrumenter.map(Instrumenter::finish);
        emitted.batch.start_block(self.job.sections.address_map, 8);
        for Pair {
            input,
            length,
            block,
            offset,
        } in self.pairs.drain(..)
        {
            AddressMap::push_pair(&mut emitted.batch, input, length, block.into(), offset);
        }
        emitted
    }

    fn emit_unit(
        &mut self,
        arena: &Bump,
        leader: FunctionId,
        instrumenter: Option<&mut Instrumenter>,
        emitted: &mut EmittedTask,
    ) {
        let (mut draft, config) = (self.lift(arena, leader), self.job.config);
        if config.dynamic_statistics {
            emitted.statistics.count_before(&draft);
        }
        let pieces = match instrumenter {
            Some(instrumenter) => instrumenter.instrument(arena, &mut draft.body, draft.findings),
            None => self
                .job
                .optimiser
                .optimise(&mut draft, &mut emitted.changes),
        };
        if config.dynamic_statistics {
            emitted.statistics.count_after(&draft, pieces);
        }
        let first_block = emitted.batch.next_block();
        if let Some(findings) = draft.findings {
            let first_copy = first_block.offset((pieces.len() + findings.copies.len()) as u32);
            tables::insert_guards(draft.isa, arena, findings, first_copy, &mut draft.body);
        }
        let (body, findings, targets) = (&draft.body, draft.findings, self.job.targets);
        let sizes = sizing::size(draft.isa, arena, body, pieces, draft.counts.as_ref());
        let first_pair = self.pairs.len();
        self.name_entries(body, &sizes, first_block, emitted);
        let redirects = (
            findings.map_or(&[][..], |it| &it.redirects),
            first_block.offset(pieces.len() as u32),
        );
        let maps_every_run =
            self.job.maps_every_run || (config.debug.is_some() && self.is_described(&draft));
        let (all_pieces, mut sizes_left) = (pieces, sizes.pieces);
        for pieces in pieces.chunk_by(|a, b| a.part == b.part) {
            let id = body.parts[pieces[0].part as usize].id;
            let exception_table = self.load_frame(id);
            for (piece, &size) in pieces.iter().zip(sizes_left) {
                let block = self.open_block(id, piece, size, &mut emitted.batch);
                let (batch, spans) = (&mut emitted.batch, &mut self.spans);
                FragmentWriter {
                    isa: draft.isa,
                    batch,
                    spans,
                    relaxable: &mut self.relaxable,
                    reach: match self.job.largest_with_veneers {
                        None => BranchReach::Everywhere,
                        Some(largest) if size <= largest => BranchReach::ThroughVeneers,
                        Some(_) => BranchReach::TooLargeForVeneers,
                    },
                    pieces: all_pieces,
                    targets,
                    body,
                    slots: sizes.slots,
                    first_block,
                    redirects,
                }
                .write(piece);
                self.place_stand_ins(&draft, &sizes, first_block, block, emitted);
                if maps_every_run {
                    self.map_runs(block);
                }
                self.describe(id, piece, block, exception_table.as_ref(), emitted);
            }
            sizes_left = &sizes_left[pieces.len()..];
        }
        self.copy_tables(&draft, &sizes, first_block, emitted);
        self.share_with_twins(leader, first_pair, first_block, emitted);
    }

    /// Whether the input's DWARF describes any of the code that the unit's new body stands for.
    fn is_described(&self, draft: &Draft) -> bool {
        let (plan, parts) = (self.job.targets.plan, draft.body.parts);
        let callees = draft
            .stand_ins
            .iter()
            .filter_map(|(_, it)| match it.purpose {
                Purpose::Inlined { callee, .. } => Some(callee),
                Purpose::Guard => None,
            });
        let functions = parts
            .iter()
            .map(|it| it.id)
            .chain(plan.folds.twins(parts[0].id));
        functions.chain(callees).any(|id| plan.is_described(id))
    }

    /// Gives a pair to each stretch of `block`, which was just written, that stands for input code.
    fn map_runs(&mut self, block: LocalBlock) {
        let copies = self
            .spans
            .iter()
            .filter(|span| span.copied > 0 || span.stands_in);
        self.pairs.extend(copies.map(|span| Pair {
            input: span.input,
            length: span.copied,
            block,
            offset: span.offset,
        }));
    }

    /// Notes where the stand-ins lie that are in `block`, which was just written.
    fn place_stand_ins(
        &self,
        draft: &Draft,
        sizes: &Sizes,
        first_block: LocalBlock,
        block: LocalBlock,
        emitted: &mut EmittedTask,
    ) {
        for (index, stand_in) in &draft.stand_ins {
            let slot = &sizes.slots[*index as usize];
            if first_block.offset(slot.piece) != block {
                continue;
            }
            let offset = match stand_in.purpose {
                Purpose::Inlined { .. } => Some(slot.offset),
                Purpose::Guard => (self.spans.iter())
                    .find(|it| it.offset >= slot.offset && it.input == stand_in.input)
                    .map(|it| it.offset),
            };
            (emitted.stand_ins).extend(offset.map(|it| (stand_in.clone(), block, it)));
        }
    }

    /// The counts of folded functions are those of the body that they share.
    fn lift<'unit>(&self, arena: &'unit Bump, leader: FunctionId) -> Draft<'unit>
    where
        'a: 'unit,
    {
        let (survey, plan) = (self.job.survey, self.job.targets.plan);
        let body = survey.lift(arena, leader, plan.entries(leader));
        let counts = self.job.heat.map(|heat| {
            let mut counts = heat.counts(arena, &body);
            for twin in plan.folds.twins(leader) {
                counts.absorb(&heat.counts(arena, &survey.lift(arena, twin, &[])));
            }
            counts
        });
        Draft::new(survey.input.isa, arena, body, counts, plan.findings(leader))
    }

    /// Repeats the pairs of `owner`, which start at `first_pair`, for each function that is folded into it.
    fn share_with_twins(
        &mut self,
        owner: FunctionId,
        first_pair: usize,
        entry: LocalBlock,
        emitted: &mut EmittedTask,
    ) {
        let (functions, targets) = (&self.job.survey.input.functions, self.job.targets);
        let own = first_pair..self.pairs.len();
        for twin in targets.plan.folds.twins(owner) {
            emitted
                .definitions
                .push((targets.symbol(EntryId(twin.0)), entry, 0));
            for index in own.clone() {
                let pair = self.pairs[index];
                let input = pair.input - functions[owner].address + functions[twin].address;
                self.pairs.push(Pair { input, ..pair });
            }
        }
    }

    fn copy_tables(
        &mut self,
        draft: &Draft,
        sizes: &Sizes,
        first_block: LocalBlock,
        emitted: &mut EmittedTask,
    ) {
        let Some(findings) = draft.findings else {
            return;
        };
        let (batch, first_table) = (&mut emitted.batch, emitted.tables.len());
        for (index, table) in findings
            .copies
            .iter()
            .chain(&findings.guarded_copies)
            .enumerate()
        {
            let write = match index < findings.copies.len() {
                true => tables::write_copy,
                false => tables::write_guarded_copy,
            };
            let block = batch.start_block(self.job.sections.tables, table.width.into());
            write(
                self.job.survey.input,
                table,
                &draft.body,
                sizes.slots,
                first_block,
                batch,
            );
            self.pairs.push(Pair {
                input: table.address,
                length: batch.offset(),
                block,
                offset: 0,
            });
            emitted.tables.push((0, block));
        }
        let redirects = findings.redirects.iter().map(|it| (it.address, it.copy));
        let guards = (findings.guards.iter()).map(|it| (it.0, findings.copies.len() as u32 + it.1));
        for (address, copy) in redirects.chain(guards) {
            let user = draft.counts.as_ref().zip(draft.body.block_at(address));
            let uses = &mut emitted.tables[first_table + copy as usize].0;
            *uses = user
                .map_or(0, |(counts, block)| counts.blocks[block as usize])
                .max(*uses);
        }
    }

    /// Inspection has read both already, so neither can fail for a function that moves.
    fn load_frame(&mut self, id: FunctionId) -> Option<Lsda> {
        let input = self.job.survey.input;
        let frame = input.fde(id)?;
        self.rules.load(input, frame).ok()?;
        Lsda::read(&input.file, frame).ok()?
    }

    fn open_block(
        &self,
        id: FunctionId,
        piece: &FragmentLayout,
        size: u32,
        batch: &mut Batch,
    ) -> LocalBlock {
        let Job {
            survey,
            heat,
            targets,
            sections,
            ..
        } = self.job;
        let alignment = transform::alignment(
            &survey.input.functions[id],
            targets.plan.treatment(id),
            piece,
            size,
            heat.is_some(),
        );
        let section = match piece.temperature {
            Temperature::Hot => sections.hot,
            Temperature::Warm => sections.warm,
            Temperature::Cold => sections.cold,
        };
        let block = batch.start_block(section, alignment.bytes);
        if let Some(limit) = alignment.padding_limit {
            batch.limit_padding(limit);
        }
        block
    }

    /// Gives every block that is reached by address its pair, and its symbol if it has one.
    fn name_entries(
        &mut self,
        body: &Body,
        sizes: &Sizes,
        first_block: LocalBlock,
        emitted: &mut EmittedTask,
    ) {
        let targets = self.job.targets;
        for (entry, slot) in body
            .blocks
            .iter()
            .zip(sizes.slots)
            .filter(|(block, _)| block.is_entry())
        {
            let (block, offset) = (first_block.offset(slot.piece), slot.offset);
            self.pairs.push(Pair {
                input: entry.address,
                length: 0,
                block,
                offset,
            });
            let start = entry
                .roles
                .contains(Roles::START)
                .then(|| EntryId(body.part_of(entry).id.0));
            let inner = (entry.roles & (Roles::CALLED | Roles::LABEL))
                .iter()
                .filter_map(|role| targets.plan.inner_entry(entry.address, role));
            emitted.definitions.extend(
                start
                    .into_iter()
                    .chain(inner)
                    .map(|it| (targets.symbol(it), block, offset)),
            );
        }
    }

    /// Records what tables will need to know of the fragment that was just written.
    fn describe(
        &mut self,
        id: FunctionId,
        piece: &FragmentLayout,
        block: LocalBlock,
        exception_table: Option<&Lsda>,
        emitted: &mut EmittedTask,
    ) {
        let survey = self.job.survey;
        let starts = [
            emitted.unwind_rows.len() as u32,
            emitted.call_sites.len() as u32,
        ];
        if survey.input.fde(id).is_some() {
            record_rows(
                survey.input.isa,
                &self.rules,
                &self.spans,
                &mut emitted.unwind_rows,
            );
        }
        if let Some(table) = exception_table {
            translate_call_sites(
                &table.call_sites,
                &self.spans,
                emitted.batch.offset(),
                &mut emitted.call_sites,
            );
        }
        emitted.fragments.push(Fragment {
            block,
            function: id,
            ordinal: piece.ordinal,
            temperature: piece.temperature,
            unwind_rows: [starts[0], emitted.unwind_rows.len() as u32],
            call_sites: [starts[1], emitted.call_sites.len() as u32],
        });
    }
}
