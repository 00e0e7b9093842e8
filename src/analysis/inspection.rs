//! Follows the control flow of one unit, to learn whether it can move and how it is entered.

use std::collections::BTreeMap;

use bumpalo::Bump;

use super::findings::Findings;
use super::jumps::{self, Jump};
use super::marks::Mark;
use super::mentions::{MentionKind, mentions_in};
use super::summaries::Shape;
use super::tables::Table;
use super::values::Tracer;
use super::{Survey, table_copies};
use crate::PinReason;
use crate::input::{FunctionId, Traits};
use crate::ir::{Body, Entry, Exit, Part, Roles, SiteKind};
use crate::metadata::exceptions::ExceptionTable;
use crate::metadata::unwind::Rules;
use crate::x86::{self, StepDecoder};

/// A tag in the low bits of a function pointer is less than this.
const TAG_LIMIT: u64 = 16;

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
    /// Addresses inside the unit that are values, and numbers that might be such addresses.
    values: Vec<u64>,
    possible_values: Vec<u64>,
    /// The blocks that each table leads to.
    targets: BTreeMap<u64, Vec<u64>>,
}

impl<'a> Inspector<'a> {
    /// A unit that is not `selected` stays, so it matters only whether its bytes can be patched.
    pub(super) fn inspect(
        &mut self,
        survey: &Survey<'a>,
        leader: FunctionId,
        selected: bool,
    ) -> Option<Box<Findings>> {
        let mut parts = survey.units.parts(leader);
        let shape = parts.clone().map(|id| survey.summaries.shape(id)).collect();
        let mut unit = Unit {
            survey,
            leader,
            shape,
            findings: Findings::default(),
            values: Vec::new(),
            possible_values: Vec::new(),
            targets: BTreeMap::new(),
        };
        let is_doubtful = shape.contains(Shape::IRREGULAR)
            || parts.any(|id| {
                !mentions_in(&survey.mentions, survey.input.functions[id].range()).is_empty()
            });
        if selected || (is_doubtful && survey.references.are_complete) {
            self.arena.reset();
            unit.findings.pin = self.examine(&mut unit).err();
        } else if !survey.references.are_complete
            && (is_doubtful || shape.contains(Shape::HAS_ORPHANS))
        {
            // Nothing would show data in it. Its calls reach new code through the old entries.
            unit.mark(Mark::FROZEN);
        }
        if !selected || unit.findings.pin.is_some() {
            unit.keep_tables(survey.tables_of(leader));
        }
        if unit.findings.pin.is_some() || shape.contains(Shape::IRREGULAR) {
            unit.distrust();
        }
        (selected && (unit.findings.pin.is_some() || !unit.findings.entries.is_empty()))
            .then(|| Box::new(unit.findings))
    }

    fn examine(&mut self, unit: &mut Unit<'a, '_>) -> Result<(), PinReason> {
        let survey = unit.survey;
        for id in survey.units.parts(unit.leader) {
            unit.check_marks(id)?;
            unit.check_frame(id, &mut self.rules)?;
            unit.collect_mentions(id)?;
        }
        let jumps_indirectly = unit.shape.contains(Shape::JUMPS_INDIRECTLY);
        if jumps_indirectly && !survey.references.are_complete {
            unit.follow_bare_jumps(&self.arena, &mut self.steps)?;
        } else if unit.needs_flow() {
            unit.follow_flow(&self.arena, &mut self.steps)?;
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

/// What is known of the unit before its control flow is followed.
impl<'a> Unit<'a, '_> {
    fn mark(&self, mark: Mark) {
        self.survey
            .units
            .parts(self.leader)
            .for_each(|id| self.survey.marks.add(id, mark));
    }

    fn has_mark(&self, mark: Mark) -> bool {
        self.survey
            .units
            .parts(self.leader)
            .any(|id| self.survey.marks.get(id).contains(mark))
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

    fn enter(&mut self, addresses: &[u64], role: Roles) {
        self.findings
            .entries
            .extend(addresses.iter().map(|&address| Entry { address, role }));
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

    fn check_marks(&self, id: FunctionId) -> Result<(), PinReason> {
        let (survey, mark) = (self.survey, self.survey.marks.get(id));
        if mark.contains(Mark::WRITTEN) {
            Err(PinReason::ModifiedCode)
        } else if mark.contains(Mark::WATCHED) {
            Err(PinReason::InstructionAddressUsed)
        } else if survey.summaries.shape(id).contains(Shape::GROWS_STACK) {
            Err(PinReason::SplitStack)
        } else {
            Ok(())
        }
    }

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
            self.enter(&[site.landing_pad], Roles::LANDING_PAD);
        }
        Ok(())
    }

    fn collect_mentions(&mut self, id: FunctionId) -> Result<(), PinReason> {
        let code = self.survey.summaries.decoded(id);
        let symbols = self.survey.input.functions.inner_symbols_of(id);
        let is_guessed = self.survey.input.functions[id]
            .traits
            .contains(Traits::GUESSED);
        for &address in symbols.iter().filter(|&&it| code.starts_instruction(it)) {
            self.enter(&[address], Roles::CALLED);
        }
        for mention in mentions_in(&self.survey.mentions, code.address..code.end()) {
            let (address, is_instruction) =
                (mention.address, code.starts_instruction(mention.address));
            let is_named = symbols.binary_search(&address).is_ok();
            match mention.kind {
                MentionKind::Jump | MentionKind::Call if !is_instruction => {
                    return Err(PinReason::OverlappingInstructions);
                }
                MentionKind::Jump => self.survey.marks.block_starts_at(id, address),
                MentionKind::Call => self.enter(&[address], Roles::CALLED),
                // A second entry and a tagged pointer keep their values, and the function its own.
                MentionKind::Value
                    if is_named || (!is_instruction && address - code.address < TAG_LIMIT) =>
                {
                    self.survey.marks.hold(address)
                }
                // Most likely another function, which must keep its address and alignment.
                MentionKind::Value if is_guessed => self.survey.marks.hold(address),
                MentionKind::Value => self.values.push(address),
                // Too unlikely for chance: a table of return addresses, as collectors keep.
                MentionKind::Possible
                    if !self.shape.contains(Shape::JUMPS_INDIRECTLY)
                        && code.follows_call(address) =>
                {
                    return Err(PinReason::InstructionAddressUsed);
                }
                MentionKind::Possible => self
                    .possible_values
                    .extend(is_instruction.then_some(address)),
                // Jump tables lead there for cases that cannot happen. Anything else marks a range.
                MentionKind::End if self.shape.contains(Shape::JUMPS_INDIRECTLY) => {}
                MentionKind::End => return Err(PinReason::InstructionAddressUsed),
            }
        }
        Ok(())
    }

    /// Without any of these, the scan has shown that all of it is code, and is reached.
    fn needs_flow(&self) -> bool {
        self.shape
            .intersects(Shape::IRREGULAR | Shape::HAS_ORPHANS | Shape::CALLS_INSIDE)
            || self
                .shape
                .contains(Shape::JUMPS_INDIRECTLY | Shape::TAKES_OWN_ADDRESS)
            || !self.values.is_empty()
            || !self.survey.tables_of(self.leader).is_empty()
    }
}

/// Following its control flow.
impl<'survey> Unit<'_, 'survey> {
    /// Relocations have suggested the tables, and data flow must confirm each.
    fn follow_flow(&mut self, arena: &Bump, steps: &mut StepDecoder) -> Result<(), PinReason> {
        let tables = self.survey.tables_of(self.leader);
        tables.iter().for_each(|table| self.enter_table(table));
        let (body, labels) = self.lift_with_labels(arena)?;
        self.check_unreached(&body);
        if !self.shape.contains(Shape::JUMPS_INDIRECTLY) {
            return Ok(());
        }
        let jumps = jumps::trace(&mut Tracer::new(arena, &body, steps), |block| {
            block.is_live()
        });
        let table_of = |route: &jumps::Route| {
            let index = tables
                .binary_search_by_key(&route.read.table, |table| table.address)
                .ok()?;
            (route.sum.is_some() && tables[index].width == route.read.width).then_some(index)
        };
        let mut is_confirmed = vec![false; tables.len()];
        let may_edit = !self.has_mark(Mark::TABLES_KEPT);
        jumps
            .iter()
            .flat_map(|jump| &jump.routes)
            .filter_map(table_of)
            .for_each(|index| is_confirmed[index] = may_edit);
        for (table, is_confirmed) in tables.iter().zip(is_confirmed) {
            if is_confirmed {
                self.findings.tables.push(*table)
            } else {
                self.keep_tables(&[*table])
            }
        }
        let computes = jumps
            .iter()
            .any(|jump| jump.computes && jump.routes.iter().all(|route| table_of(route).is_none()));
        let knows_own_address = !labels.is_empty() || self.shape.contains(Shape::TAKES_OWN_ADDRESS);
        self.conclude(&body, &jumps, &labels, computes && knows_own_address);
        Ok(())
    }

    /// Without relocations, only data flow finds the tables.
    fn follow_bare_jumps(
        &mut self,
        arena: &Bump,
        steps: &mut StepDecoder,
    ) -> Result<(), PinReason> {
        let (survey, certain) = (self.survey, self.findings.entries.len());
        let body = survey.lift(arena, self.leader, &self.findings.entries);
        let mut tracer = Tracer::new(arena, &body, steps);
        let mut jumps = jumps::trace(&mut tracer, |_| true);
        let mut tables = table_copies::measure(survey, self.leader, &jumps, &mut tracer);
        tables
            .iter()
            .for_each(|(_, targets)| self.enter(targets, Roles::TABLE_TARGET));
        if !tables.is_empty()
            && self
                .check_flow(&survey.lift(arena, self.leader, &self.findings.entries))
                .is_err()
        {
            self.findings.entries.truncate(certain);
            tables.clear();
        }
        // A table among the code is data, whatever it decodes as.
        for (table, _) in &tables {
            self.values.retain(|&value| value != table.address);
            survey.marks.hold(table.address);
        }
        let (mut body, mut labels) = self.lift_with_labels(arena)?;
        jumps
            .iter_mut()
            .for_each(|jump| jump.block = body.block_at(jump.address).unwrap_or_default());
        let is_redirected = table_copies::redirect(
            survey,
            &jumps,
            &tables,
            &mut Tracer::new(arena, &body, steps),
            &mut self.findings,
        );
        let stray = || {
            jumps
                .iter()
                .zip(&is_redirected)
                .filter(|(_, is_redirected)| !**is_redirected)
                .map(|it| it.0)
        };
        let is_measured = |route: &jumps::Route| {
            tables
                .binary_search_by_key(&route.read.table, |it| it.0.address)
                .is_ok()
        };
        let computes = stray().any(|jump| jump.computes && !jump.routes.iter().any(is_measured));
        if stray().next().is_some() && !self.possible_values.is_empty() {
            let possible = std::mem::take(&mut self.possible_values);
            if let Some(wider) = self.lift_also(arena, &possible) {
                (body, labels) = (wider, possible);
            }
        }
        self.targets.extend(
            tables
                .into_iter()
                .map(|(table, targets)| (table.address, targets)),
        );
        self.check_unreached(&body);
        self.conclude(&body, &jumps, &labels, computes);
        Ok(())
    }

    fn enter_table(&mut self, table: &Table) {
        let mut targets: Vec<u64> = table
            .entries(&self.survey.input.file)
            .map(|(_, target)| target)
            .collect();
        targets.dedup();
        targets.sort_unstable();
        targets.dedup();
        targets
            .extract_if(.., |target| self.own(*target).is_none())
            .for_each(|target| self.survey.marks.reach(target));
        self.enter(&targets, Roles::TABLE_TARGET);
        self.targets.insert(table.address, targets);
    }

    /// The body with `labels` as further entries, if it can jump to them and code follows each.
    fn lift_also<'arena>(&mut self, arena: &'arena Bump, labels: &[u64]) -> Option<Body<'arena>>
    where
        'survey: 'arena,
    {
        let certain = self.findings.entries.len();
        self.enter(labels, Roles::LABEL);
        let body = self.survey.lift(arena, self.leader, &self.findings.entries);
        if body
            .live_blocks()
            .any(|(_, block)| block.exit == Exit::Indirect)
            && self.check_flow(&body).is_ok()
        {
            return Some(body);
        }
        self.findings.entries.truncate(certain);
        None
    }

    /// An address inside the unit that is no label must be data, or code that only the old body runs.
    fn lift_with_labels<'arena>(
        &mut self,
        arena: &'arena Bump,
    ) -> Result<(Body<'arena>, Vec<u64>), PinReason>
    where
        'survey: 'arena,
    {
        let values = std::mem::take(&mut self.values);
        let may_be_labels = !values.is_empty()
            && self.shape.contains(Shape::JUMPS_INDIRECTLY)
            && values.iter().all(|&it| self.starts_instruction(it));
        if let Some(body) = may_be_labels
            .then(|| self.lift_also(arena, &values))
            .flatten()
        {
            return Ok((body, values));
        }
        let body = self.survey.lift(arena, self.leader, &self.findings.entries);
        self.check_flow(&body)?;
        for address in values {
            if body
                .block_at(address)
                .is_some_and(|block| body.blocks[block as usize].is_live())
            {
                return Err(PinReason::InstructionAddressUsed);
            }
            self.survey.marks.hold(address);
        }
        Ok((body, Vec::new()))
    }

    fn check_flow(&self, body: &Body) -> Result<(), PinReason> {
        body.live_blocks().try_for_each(|(_, block)| {
            let part = body.part_of(block);
            let calls_inside = |site: &crate::ir::Site| {
                let target = site.target(part.code.address);
                site.kind == SiteKind::Call
                    && site.reach > 0
                    && part.code.contains(target)
                    && !self
                        .survey
                        .input
                        .functions
                        .inner_symbols_of(part.id)
                        .contains(&target)
            };
            match block.exit {
                _ if self.shape.contains(Shape::CALLS_INSIDE)
                    && body.sites(block).iter().any(calls_inside) =>
                {
                    Err(PinReason::InnerCall)
                }
                Exit::Undecodable => Err(PinReason::Undecodable),
                Exit::Overlapping => Err(PinReason::OverlappingInstructions),
                _ => Ok(()),
            }
        })
    }

    /// Bytes that nothing is known to reach are data, or code that is reached in unknown ways.
    fn check_unreached(&self, body: &Body) {
        let mut unreached = body.blocks.iter().filter(|block| {
            let is_filler = || {
                x86::is_padding(body.bytes(block))
                    || matches!(body.sites(block), [site] if site.kind == SiteKind::Trap && u32::from(site.length) == block.size)
            };
            !(block.is_live() || (block.exit == Exit::Fall && is_filler()))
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

    /// `computes` says that a jump may lead to any instruction of the old body.
    fn conclude(&mut self, body: &Body, jumps: &[Jump], labels: &[u64], computes: bool) {
        if computes || (!labels.is_empty() && self.has_mark(Mark::COMPUTED_WITH)) {
            self.mark(Mark::ADDRESS_HELD | Mark::BODY_NEEDED | Mark::LABELS_HELD);
            for Part { id, code, .. } in body.parts {
                let early = (code.address..code.address + 2 * x86::ENTRY_JUMP_SIZE)
                    .filter(|&it| code.starts_instruction(it));
                early.for_each(|address| self.survey.marks.block_starts_at(*id, address));
            }
        } else {
            self.findings.roomy_labels = labels
                .iter()
                .copied()
                .filter(|&label| has_room_for_jump(body, label))
                .collect();
        }
        // A lone inner address that no jump is seen to take is more likely a constant than a label.
        if let [lone] = *labels
            && !jumps
                .iter()
                .any(|jump| jump.is_to_constant || !jump.routes.is_empty())
        {
            self.survey.marks.hold(lone);
        }
        self.read_label_tables(jumps, labels);
        jumps::group(jumps, &self.targets, labels, &mut self.findings);
    }

    /// Learns which of the sorted `labels` each table of addresses holds, where the file shows it.
    fn read_label_tables(&mut self, jumps: &[Jump], labels: &[u64]) {
        let routes = jumps
            .iter()
            .flat_map(|jump| &jump.routes)
            .filter(|route| route.sum.is_none());
        let mut bases: Vec<u64> = routes
            .map(|route| route.read.table)
            .filter(|base| !self.targets.contains_key(base))
            .collect();
        bases.sort_unstable();
        bases.dedup();
        let input = self.survey.input;
        for (index, &base) in bases.iter().enumerate() {
            let places = (base..bases.get(index + 1).copied().unwrap_or(u64::MAX)).step_by(8);
            let words = places.map_while(|place| {
                input
                    .file
                    .read_u64(place)
                    .filter(|&word| input.functions.is_code(word))
            });
            let is_near = |word: &u64| {
                self.own(*word).or(self.own(word - 1)).is_some()
                    || input.functions.starting_at(*word).is_some()
            };
            let targets: Vec<u64> = words
                .take_while(is_near)
                .filter(|&word| {
                    labels.binary_search(&word).is_ok()
                        || self
                            .own(word)
                            .is_some_and(|id| input.functions[id].address == word)
                })
                .collect();
            self.targets
                .extend((!targets.is_empty()).then_some((base, targets)));
        }
    }
}

/// Whether a jump fits at `label` without covering the start of another block, or the entry's jump.
fn has_room_for_jump(body: &Body, label: u64) -> bool {
    body.block_at(label).is_some_and(|index| {
        let code = &body.part_of(&body.blocks[index as usize]).code;
        let end = body
            .blocks
            .get(index as usize + 1)
            .map_or(code.end(), |next| next.address.min(code.end()));
        let offset = label - code.address;
        offset >= 2 * x86::ENTRY_JUMP_SIZE
            && label + x86::entry_jump_offset(&code.bytes[offset as usize..]) + x86::ENTRY_JUMP_SIZE
                <= end
    })
}
