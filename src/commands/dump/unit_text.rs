//! Prints what is known of a unit beyond its blocks: the fate and marks of its parts, what
//! inspection found, and the *fragments*, which are the pieces that are emitted contiguously.

use std::fmt::{self, Write};

use super::symbolizer::function_name;
use crate::analysis::{FrozenMarks, JumpTable, Survey, UnitFindings};
use crate::ir::print::{BodyPrinter, PrintedCounts, Symbolizer, byte_count, flag_names};
use crate::ir::{BlockIndex, Destination, Exit, FunctionId, SiteKind};
use crate::rewrite::emit::choose_closing_branches;
use crate::rewrite::plan::{Fate, Plan};
use crate::rewrite::transform::{AddedCodeKind, Draft, FragmentLayout, PassChanges, Temperature};

/// Writes the name of the unit that `leader` leads, and then each of its parts.
pub(super) fn write_heading(
    out: &mut String,
    survey: &Survey,
    leader: FunctionId,
    marks: &FrozenMarks,
    plan: Option<&Plan>,
) -> fmt::Result {
    let name = |id| function_name(survey.input, id);
    // The leader is the part with the lowest address, which is often a `.cold` one.
    let main_part = (survey.units.parts(leader)).find(|&id| !survey.is_split_part(id));
    if !out.is_empty() {
        writeln!(out)?;
    }
    writeln!(out, "unit {}", name(main_part.unwrap_or(leader)))?;
    for id in survey.units.parts(leader) {
        let size = byte_count(survey.input.functions[id].size);
        writeln!(out, "  part {}, {size}", name(id))?;
        write_list(out, "    marks", &flag_names(marks.get(id)))?;
        let Some(plan) = plan else { continue };
        match plan.fate(id) {
            Fate::Left => writeln!(out, "    fate: left")?,
            Fate::Pinned(reason) => writeln!(out, "    fate: pinned ({reason})")?,
            Fate::Forwarded => writeln!(out, "    fate: forwarded")?,
            Fate::Repointed => writeln!(out, "    fate: repointed")?,
            Fate::Reclaimed => writeln!(out, "    fate: reclaimed")?,
        }
        write_list(out, "    treatment", &flag_names(plan.treatment(id)))?;
        if plan.folds.is_folded(id) {
            writeln!(
                out,
                "    folded: it has the new body of an identical function"
            )?;
        }
        let twins = spaced(plan.folds.twins(id).map(name));
        write_list(out, "    shares its new body with", &twins)?;
    }
    Ok(())
}

/// Writes nothing if `list` is empty.
fn write_list(out: &mut String, title: &str, list: &str) -> fmt::Result {
    match list.is_empty() {
        true => Ok(()),
        false => writeln!(out, "{title}: {list}"),
    }
}

fn spaced(words: impl Iterator<Item = String>) -> String {
    Vec::from_iter(words).join(" ")
}

/// Prints one unit that has been lifted, and perhaps transformed.
pub(super) struct UnitText<'a> {
    survey: &'a Survey<'a>,
    draft: &'a Draft<'a>,
    printer: BodyPrinter<'a>,
}

impl<'a> UnitText<'a> {
    pub(super) fn new(
        survey: &'a Survey<'a>,
        draft: &'a Draft<'a>,
        names: &'a dyn Symbolizer,
    ) -> Self {
        let counts = draft.counts.as_ref().map(|counts| PrintedCounts {
            blocks: &counts.blocks,
            exits: &counts.exits,
            indirect: &counts.indirect,
        });
        let body = &draft.body;
        Self {
            survey,
            draft,
            printer: BodyPrinter {
                body,
                counts,
                names,
            },
        }
    }

    fn labels(&self, addresses: impl IntoIterator<Item = u64>) -> String {
        spaced(addresses.into_iter().map(|it| self.printer.label(it)))
    }

    /// Writes why the unit cannot move, or how it is entered and what becomes of its jump tables.
    pub(super) fn write_findings(&self, out: &mut String) -> fmt::Result {
        let Some(findings) = self.draft.findings else {
            return Ok(());
        };
        if let Some(reason) = findings.pin {
            writeln!(out, "  cannot move: {reason}")?;
        }
        let entries = findings.entries.chunk_by(|a, b| a.address == b.address);
        let entries = self.labels(entries.map(|roles| roles[0].address));
        write_list(out, "  entered by address", &entries)?;
        let roomy = self.labels(findings.forwardable_labels.iter().copied());
        write_list(out, "  labels with room for a jump", &roomy)?;
        self.write_tables(out, findings)?;
        for part in self.draft.body.parts {
            let jumps = (part.code.sites.iter()).filter(|it| it.kind == SiteKind::IndirectJump);
            for jump in jumps.map(|site| part.code.address + u64::from(site.offset)) {
                if let Some(group) = findings.group_of(jump) {
                    let title = format!("  jump at {} may reach", self.printer.names.address(jump));
                    let targets = findings.groups[group as usize].iter().copied();
                    write_list(out, &title, &self.labels(targets))?;
                }
            }
        }
        Ok(())
    }

    fn write_tables(&self, out: &mut String, findings: &UnitFindings) -> fmt::Result {
        let name = |address| self.printer.names.address(address);
        for table in &findings.tables {
            writeln!(out, "  relocated table {}", self.table(table))?;
        }
        for (copy, table) in (0..).zip(&findings.copies) {
            writeln!(out, "  copy of table {}", self.table(table))?;
            for redirect in findings.redirects.iter().filter(|it| it.copy == copy) {
                writeln!(out, "    named instead at {}", name(redirect.address))?;
            }
        }
        for (copy, table) in (0..).zip(&findings.guarded_copies) {
            writeln!(out, "  guarded copy of table {}", self.table(table))?;
            for &(load, _) in findings.guards.iter().filter(|it| it.1 == copy) {
                writeln!(out, "    read behind a guard at {}", name(load))?;
            }
        }
        Ok(())
    }

    fn table(&self, table: &JumpTable) -> String {
        let entries = table.entries(&self.survey.input.file);
        format!(
            "{}, {}-byte {} entries: {}",
            self.printer.names.address(table.address),
            table.width,
            if table.is_relative {
                "relative"
            } else {
                "absolute"
            },
            self.labels(entries.map(|(_, target)| target)),
        )
    }

    /// Writes every block by address, with those that nothing reaches.
    pub(super) fn write_input_blocks(&self, out: &mut String) -> fmt::Result {
        let mut blocks = self.draft.body.indexed_blocks();
        blocks.try_for_each(|(index, _)| self.printer.write_block(out, index))
    }

    /// Writes what the passes changed, and the blocks in the order in which they are emitted.
    pub(super) fn write_fragments(
        &self,
        out: &mut String,
        fragments: &[FragmentLayout],
        changes: &PassChanges,
    ) -> fmt::Result {
        let body = &self.draft.body;
        for (pass, count) in changes.by_pass() {
            writeln!(out, "  changes by {}: {count}", pass.name())?;
        }
        let labels = |blocks: &[BlockIndex]| spaced(blocks.iter().map(|index| format!("b{index}")));
        let dropped = body.indexed_blocks().filter(|(_, it)| !it.is_live());
        let dropped = Vec::from_iter(dropped.map(|(index, _)| index));
        write_list(out, "  not emitted", &labels(&dropped))?;
        for fragment in fragments {
            let part = function_name(self.survey.input, body.parts[fragment.part as usize].id);
            let temperature = match fragment.temperature {
                Temperature::Hot => "hot",
                Temperature::Warm => "warm",
                Temperature::Cold => "cold",
            };
            let (ordinal, order) = (fragment.ordinal, labels(fragment.blocks));
            writeln!(
                out,
                "  fragment {ordinal} of {part}, {temperature}: {order}"
            )?;
            for positions in fragment.loops {
                let blocks = labels(&fragment.blocks[positions.clone()]);
                writeln!(out, "    aligned loop: {blocks}")?;
            }
            for (position, &index) in fragment.blocks.iter().enumerate() {
                self.printer.write_block(out, index)?;
                self.write_closing(out, fragment, position)?;
                self.write_stand_ins(out, index)?;
            }
        }
        Ok(())
    }

    /// Writes which branch and jump the block at `position` needs, given the block that follows it.
    fn write_closing(
        &self,
        out: &mut String,
        fragment: &FragmentLayout,
        position: usize,
    ) -> fmt::Result {
        let index = fragment.blocks[position];
        let block = &self.draft.body.blocks[index];
        let exits = self.draft.exits(index);
        let following = fragment.blocks.get(position + 1).copied();
        let (branch, jump) =
            choose_closing_branches(block, following, fragment.branches_to_next(exits));
        let branch = branch.map(
            |(condition, to)| match block.exit == Exit::Branch(condition) {
                true => format!("branch to {}", self.printer.destination(to)),
                false => format!("inverted branch to {}", self.printer.destination(to)),
            },
        );
        let jump = jump.map(|to| match to {
            Destination::NOWHERE => "trap".into(),
            _ => format!("jump to {}", self.printer.destination(to)),
        });
        let mut closing = Vec::from_iter(branch.into_iter().chain(jump));
        if closing.is_empty() && block.exit == Exit::Jump {
            closing.push("fall-through".into());
        }
        write_list(out, "    emitted as", &closing.join(", then "))
    }

    /// Writes what debuggers are told of the code that passes added to a block.
    fn write_stand_ins(&self, out: &mut String, index: BlockIndex) -> fmt::Result {
        let name = |address| self.printer.names.address(address);
        for (_, added) in self.draft.added_code.iter().filter(|it| it.0 == index) {
            match &added.kind {
                AddedCodeKind::Guard => {
                    writeln!(out, "    tests the target of {}", name(added.input))?
                }
                AddedCodeKind::Inlined { source, .. } => {
                    writeln!(out, "    inlined from {}", name(source.start))?
                }
            }
        }
        Ok(())
    }
}
