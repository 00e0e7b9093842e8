//! Follows the control flow of one unit, to learn whether it can move and how it is entered.

use bumpalo::Bump;
use smallvec::SmallVec;

use super::Survey;
use super::marks::Mark;
use super::mentions::{MentionKind, mentions_in};
use super::summaries::Shape;
use super::tables::Table;
use super::values::{Tracer, Value};
use crate::PinReason;
use crate::input::{FunctionId, Traits};
use crate::ir::{Body, Entry, Exit, Roles, SiteKind};
use crate::metadata::exceptions::ExceptionTable;
use crate::metadata::unwind::Rules;
use crate::x86::{self, StepDecoder};

/// What inspection learnt of a unit. Most units need none of it.
#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) pin: Option<PinReason>,
    /// Blocks that are reached by their address, sorted.
    pub(crate) entries: Vec<Entry>,
    /// Tables whose entries will lead to the new body.
    pub(crate) tables: Vec<Table>,
}

/// One worker's scratch space.
#[derive(Default)]
pub(super) struct Inspector<'a> {
    arena: Bump,
    rules: Rules<'a>,
    steps: StepDecoder,
}

struct Unit<'a, 'survey> {
    survey: &'survey Survey<'a>,
    leader: FunctionId,
    shape: Shape,
    findings: Findings,
    /// Addresses inside the unit that are values.
    values: Vec<u64>,
}

impl<'a> Inspector<'a> {
    /// A unit that is not `selected` stays, so it matters only whether its bytes can be patched.
    pub(super) fn inspect(
        &mut self,
        survey: &Survey<'a>,
        leader: FunctionId,
        selected: bool,
    ) -> Option<Box<Findings>> {
        let parts = survey.units.parts(leader);
        let shape = parts.clone().map(|id| survey.summaries.shape(id)).collect();
        let mut unit = Unit {
            survey,
            leader,
            shape,
            findings: Findings::default(),
            values: Vec::new(),
        };
        let is_mentioned = parts.clone().any(|id| {
            !mentions_in(&survey.mentions, survey.input.functions[id].range()).is_empty()
        });
        if selected || is_mentioned || shape.contains(Shape::IRREGULAR) {
            self.arena.reset();
            unit.findings.pin = self.examine(&mut unit).err();
        }
        if !selected || unit.findings.pin.is_some() {
            unit.keep_tables(survey.tables_of(leader));
        }
        if unit.findings.pin.is_some() || shape.contains(Shape::IRREGULAR) {
            unit.distrust();
        }
        let Findings {
            pin,
            entries,
            tables,
        } = &unit.findings;
        (selected && (pin.is_some() || !entries.is_empty() || !tables.is_empty()))
            .then(|| Box::new(unit.findings))
    }

    fn examine(&mut self, unit: &mut Unit<'a, '_>) -> Result<(), PinReason> {
        let survey = unit.survey;
        for id in survey.units.parts(unit.leader) {
            unit.check_marks(id)?;
            unit.check_frame(id, &mut self.rules)?;
            unit.collect_mentions(id)?;
        }
        let tables = survey.tables_of(unit.leader);
        let is_simple = !unit.shape.intersects(Shape::IRREGULAR | Shape::HAS_ORPHANS)
            && !unit
                .shape
                .contains(Shape::JUMPS_INDIRECTLY | Shape::TAKES_OWN_ADDRESS)
            && unit.values.is_empty()
            && tables.is_empty();
        unit.enter_tables(tables);
        if !is_simple {
            let body = unit.lift_with_labels(&self.arena)?;
            unit.check_unreached(&body);
            if unit.shape.contains(Shape::JUMPS_INDIRECTLY) {
                unit.resolve_jumps(
                    &body,
                    tables,
                    Tracer::new(&self.arena, &body, &mut self.steps),
                );
            }
        }
        unit.findings.entries.sort_unstable();
        unit.findings.entries.dedup();
        for entry in &unit.findings.entries {
            if let Some(id) = survey.input.functions.containing(entry.address) {
                survey.marks.block_starts_at(id, entry.address);
            }
        }
        Ok(())
    }
}

impl Unit<'_, '_> {
    fn mark(&self, mark: Mark) {
        self.survey
            .units
            .parts(self.leader)
            .for_each(|id| self.survey.marks.add(id, mark));
    }

    fn own(&self, address: u64) -> Option<FunctionId> {
        self.survey
            .input
            .functions
            .containing(address)
            .filter(|&id| self.survey.units.leader(id) == self.leader)
    }

    fn starts_instruction(&self, address: u64) -> bool {
        self.own(address).is_some_and(|id| {
            self.survey
                .summaries
                .decoded(id)
                .starts_instruction(address)
        })
    }

    fn enter(&mut self, address: u64, role: Roles) {
        self.findings.entries.push(Entry { address, role });
    }

    /// Its sites cannot be trusted to show all that its old bytes refer to.
    fn distrust(&self) {
        self.mark(Mark::ADDRESS_HELD | Mark::BODY_NEEDED | Mark::LABELS_HELD | Mark::FROZEN);
        if self.shape.intersects(Shape::IRREGULAR | Shape::HAS_ORPHANS) {
            for id in self.survey.units.parts(self.leader) {
                self.survey
                    .hold_all_in(self.survey.input.functions[id].range());
            }
        }
    }

    fn check_marks(&self, id: FunctionId) -> Result<(), PinReason> {
        let (survey, mark) = (self.survey, self.survey.marks.get(id));
        // The stack-growing routine calls back to one byte past its return address.
        let grows_stack = |target| {
            let code = survey.summaries.decoded(id);
            code.sites
                .iter()
                .any(|site| site.is_direct() && site.target(code.address) == target)
        };
        if mark.contains(Mark::WRITTEN) {
            Err(PinReason::ModifiedCode)
        } else if mark.contains(Mark::WATCHED) {
            Err(PinReason::InstructionAddressUsed)
        } else if survey.stack_growers.iter().copied().any(grows_stack) {
            Err(PinReason::SplitStack)
        } else {
            Ok(())
        }
    }

    fn collect_mentions(&mut self, id: FunctionId) -> Result<(), PinReason> {
        let input = self.survey.input;
        let code = self.survey.summaries.decoded(id);
        let symbols = &input.functions.inner_symbols;
        let symbols = &symbols[symbols.partition_point(|&it| it < code.address)
            ..symbols.partition_point(|&it| it < code.end())];
        for &address in symbols.iter().filter(|&&it| code.starts_instruction(it)) {
            self.enter(address, Roles::CALLED);
        }
        for mention in mentions_in(&self.survey.mentions, code.address..code.end()) {
            let is_named = symbols.binary_search(&mention.address).is_ok();
            match mention.kind {
                MentionKind::Jump | MentionKind::Call
                    if !code.starts_instruction(mention.address) =>
                {
                    return Err(PinReason::OverlappingInstructions);
                }
                MentionKind::Jump => self.survey.marks.block_starts_at(id, mention.address),
                MentionKind::Call => self.enter(mention.address, Roles::CALLED),
                // A second entry keeps its address, and so do its neighbours.
                MentionKind::Value if is_named => self.survey.marks.hold(mention.address),
                MentionKind::Value => self.values.push(mention.address),
                // Jump tables lead there for cases that cannot happen. Anything else marks a range.
                MentionKind::End if self.shape.contains(Shape::JUMPS_INDIRECTLY) => {}
                MentionKind::End => return Err(PinReason::InstructionAddressUsed),
            }
        }
        let calls_itself_inside = code.sites.iter().any(|site| {
            let target = site.target(code.address);
            site.kind == SiteKind::Call
                && site.reach > 0
                && code.contains(target)
                && symbols.binary_search(&target).is_err()
        });
        if calls_itself_inside {
            Err(PinReason::InnerCall)
        } else {
            Ok(())
        }
    }

    fn enter_tables(&mut self, tables: &[Table]) {
        for table in tables {
            let mut targets: Vec<u64> = table
                .entries(&self.survey.input.file)
                .map(|(_, target)| target)
                .collect();
            targets.dedup();
            targets.sort_unstable();
            targets.dedup();
            for target in targets {
                match self.own(target) {
                    Some(_) => self.enter(target, Roles::TABLE_TARGET),
                    None => self.survey.marks.reach(target),
                }
            }
        }
    }

    /// These tables stay as they are, so what they lead to must too.
    fn keep_tables(&self, tables: &[Table]) {
        for table in tables {
            let mut previous = None;
            let targets = table
                .entries(&self.survey.input.file)
                .map(|(_, target)| target);
            targets
                .filter(|&it| previous.replace(it) != Some(it))
                .for_each(|it| self.survey.marks.reach(it));
        }
    }

    /// An address inside the unit is a label if the unit can jump to it and code follows.
    /// Otherwise it must be data, or a place that only the old body ever runs.
    fn lift_with_labels<'arena>(&mut self, arena: &'arena Bump) -> Result<Body<'arena>, PinReason>
    where
        Self: 'arena,
    {
        let certain = self.findings.entries.len();
        let values = std::mem::take(&mut self.values);
        if self.shape.contains(Shape::JUMPS_INDIRECTLY)
            && values.iter().all(|&it| self.starts_instruction(it))
        {
            values
                .iter()
                .for_each(|&address| self.enter(address, Roles::LABEL));
            let body = self.survey.lift(arena, self.leader, &self.findings.entries);
            let jumps = body
                .live_blocks()
                .any(|(_, block)| block.exit == Exit::Indirect);
            if check_flow(&body).is_ok() && (jumps || values.is_empty()) {
                return Ok(body);
            }
            self.findings.entries.truncate(certain);
        }
        let body = self.survey.lift(arena, self.leader, &self.findings.entries);
        check_flow(&body)?;
        for address in values {
            if body
                .block_at(address)
                .is_some_and(|block| body.blocks[block as usize].is_live())
            {
                return Err(PinReason::InstructionAddressUsed);
            }
            self.survey.marks.hold(address);
        }
        Ok(body)
    }

    /// Bytes that nothing is known to reach are data, or code that is reached in unknown ways.
    fn check_unreached(&self, body: &Body) {
        let mut unreached = body.blocks.iter().filter(|block| {
            let is_filler = || {
                let sites = body.sites(block);
                x86::is_padding(body.bytes(block))
                    || matches!(sites, [site] if site.kind == SiteKind::Trap && u32::from(site.length) == block.size)
            };
            !block.is_live() && !(block.exit == Exit::Fall && is_filler())
        });
        if let Some(first) = unreached.next() {
            self.distrust();
            for block in std::iter::once(first).chain(unreached) {
                self.survey
                    .marks
                    .block_starts_at(body.part_of(block).id, block.address);
            }
        }
    }

    fn resolve_jumps(&mut self, body: &Body, tables: &[Table], mut tracer: Tracer) {
        let has_labels = self
            .findings
            .entries
            .iter()
            .any(|entry| entry.role == Roles::LABEL);
        let mut confirmed: SmallVec<[u64; 4]> = SmallVec::new();
        let mut computes = false;
        for (index, _) in body
            .live_blocks()
            .filter(|(_, block)| block.exit == Exit::Indirect)
        {
            let values = tracer.jump_targets(index);
            let before = confirmed.len();
            confirmed.extend(values.iter().filter_map(|value| match value {
                Value::Relative { read, .. } => {
                    let table = tables
                        .binary_search_by_key(&read.table, |table| table.address)
                        .ok()?;
                    (tables[table].width == read.width).then_some(read.table)
                }
                _ => None,
            }));
            let is_arithmetic =
                |value: &Value| matches!(value, Value::Computed | Value::Relative { .. });
            computes |= confirmed.len() == before && values.iter().any(is_arithmetic);
        }
        confirmed.sort_unstable();
        let (edited, kept): (Vec<Table>, Vec<Table>) = tables
            .iter()
            .partition(|table| confirmed.binary_search(&table.address).is_ok());
        self.keep_tables(&kept);
        self.findings.tables = edited;
        if computes && (has_labels || self.shape.contains(Shape::TAKES_OWN_ADDRESS)) {
            self.mark(
                Mark::ADDRESS_HELD | Mark::BODY_NEEDED | Mark::LABELS_HELD | Mark::ENTRY_KEPT,
            );
        }
    }
}

impl<'a> Unit<'a, '_> {
    fn check_frame(&mut self, id: FunctionId, rules: &mut Rules<'a>) -> Result<(), PinReason> {
        let input = self.survey.input;
        let function = &input.functions[id];
        let Some(frame) = function.frame().map(|index| &input.frames.entries[index]) else {
            return Ok(());
        };
        if input.frames.common(frame).is_signal_frame {
            return Err(PinReason::SignalFrame);
        }
        if function.traits.contains(Traits::CONFLICTING_FRAMES)
            || rules.load(&input.frames, frame).is_err()
        {
            return Err(PinReason::UnwindRules);
        }
        let table = ExceptionTable::read(&input.file, frame).or(Err(PinReason::ExceptionTable))?;
        for site in table
            .iter()
            .flat_map(|table| &table.call_sites)
            .filter(|site| site.landing_pad != 0)
        {
            if !self.starts_instruction(site.landing_pad) {
                return Err(PinReason::ExceptionTable);
            }
            self.enter(site.landing_pad, Roles::LANDING_PAD);
        }
        Ok(())
    }
}

fn check_flow(body: &Body) -> Result<(), PinReason> {
    body.live_blocks()
        .try_for_each(|(_, block)| match block.exit {
            Exit::Undecodable => Err(PinReason::Undecodable),
            Exit::Overlapping => Err(PinReason::OverlappingInstructions),
            _ => Ok(()),
        })
}
