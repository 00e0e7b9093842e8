//! Overwrites the old code that nothing can reach: with new code if asked, and else with traps.
//!
//! Hot code must stay dense and in order, so a window of the old code is cleared for it. Cold
//! fragments go into any hole that fits them. What finds no room goes to the new segment.

mod dead_code;
mod old_tables;
mod packing;
mod window;

use std::ops::Range;

use anyhow::Result;
use relace_linker::{BlockId, LinkGraph, Protection, Section, SectionId};

pub(crate) use self::old_tables::OldTables;
use self::packing::Packing;
use crate::analysis::Survey;
use crate::profile::Heat;
use crate::rewrite::config::Config;
use crate::rewrite::emit::{Code, Patch, PatchKind};
use crate::rewrite::plan::{Plan, Selection};
use crate::rewrite::warning::Warning;
use crate::support::ranges::{range_at, without};

/// Whether new code may go where old code was. It is known before the plan.
#[derive(Default)]
pub(crate) struct Prospect {
    /// `None` if it was not asked for, or no old code can be shown to be dead.
    tables: Option<OldTables>,
    is_profiled: bool,
}

/// What becomes of the dead code.
#[derive(Default)]
pub(crate) struct Reuse {
    /// The old code that does not survive, by address. What is not new code there is traps.
    pub(crate) overwritten: Vec<Range<u64>>,
    /// The input's unwind tables, if they make way too.
    pub(crate) tables: Option<OldTables>,
    /// Sections at fixed addresses in the old code, each with the one that its blocks came from.
    pieces: Vec<(SectionId, SectionId)>,
    /// The part of the old code through which the hot code was laid.
    pub(crate) window: Option<Range<u64>>,
}

impl Prospect {
    /// Also adds to `selection` the functions that are in the way of the hot code.
    pub(crate) fn open(
        survey: &Survey,
        heat: Option<&Heat>,
        config: &Config,
        selection: &mut Selection,
    ) -> Self {
        let is_wanted = config.use_old_text && survey.references.are_complete;
        let tables = is_wanted
            .then(|| match config.branch_reach {
                Some(_) => Err("its holes have no room for veneers"),
                None => OldTables::find(survey.input, config.functions.excluded_ranges),
            })
            .transpose()
            .unwrap_or_else(|reason| {
                selection.warnings.push(Warning::OldCodeNotReused(reason));
                None
            });
        let wants_window = heat.is_some() && !config.aligns_hot_code();
        if tables.is_some() && wants_window && !config.functions.is_stated {
            window::clear(survey, selection);
        }
        Self {
            tables,
            is_profiled: heat.is_some(),
        }
    }

    /// Moves as many fragments as fit into the dead code. They must have their final order.
    pub(crate) fn fill(
        self,
        survey: &Survey,
        plan: &Plan,
        code: &Code,
        config: &Config,
        graph: &mut LinkGraph,
    ) -> Result<Reuse> {
        let mut reuse = Reuse {
            tables: self.tables,
            ..Reuse::default()
        };
        if config.trap_old_code || reuse.tables.is_some() {
            reuse.overwritten = dead_code::find(survey, plan, config.functions.excluded_ranges);
        }
        if reuse.tables.is_none() {
            return Ok(reuse);
        }
        let (sections, file) = (code.sections, &survey.input.file);
        // gdb takes code below a function's entry for its prologue, and moves breakpoints out of it.
        let has_debug_link = file.has_debug_link();
        let entries = code.entry_blocks(|id| has_debug_link || plan.is_described(id));
        let mut packing = Packing::new(&reuse.overwritten, entries, graph);
        // Huge pages need a boundary and padding, which only the new segment has.
        let ordered = sections.in_order();
        let ordered = if config.aligns_hot_code() {
            &[][..]
        } else {
            &ordered
        };
        let holes = if self.is_profiled {
            let blocks = ordered.iter().flat_map(|&it| graph.section_blocks(it));
            let size = blocks.fold(0, |end, &block| packing.end_of(block, end));
            window::densest(&reuse.overwritten, size + size / 16)
        } else {
            0..reuse.overwritten.len()
        };
        let mut loose = packing.lay_in_order(ordered, holes);
        reuse.window = packing.extent();
        // Small hot fragments that are left over stay together, in the new segment.
        loose.retain(|it| {
            !self.is_profiled || u64::from(graph.block_size(it.1)) >= survey.input.isa.page_size
        });
        let cold = graph.section_blocks(sections.cold).iter();
        loose.extend(cold.map(|&block| (sections.cold, block)));
        packing.scatter(loose);

        let mut moves: Vec<(BlockId, SectionId)> = Vec::new();
        for piece in packing.finish() {
            let name = format!("new code at {:#x}", piece.address);
            let id =
                graph.add_section(Section::new(name, Protection::ReadExecute).at(piece.address));
            moves.extend(piece.blocks.into_iter().map(|block| (block, id)));
            reuse.pieces.push((id, piece.origin));
        }
        graph.move_blocks(&moves)?;
        Ok(reuse)
    }
}

impl Reuse {
    pub(crate) fn has_new_code(&self) -> bool {
        !self.pieces.is_empty()
    }

    /// Whether the old code at `address` is gone.
    pub(crate) fn overwrites(&self, address: u64) -> bool {
        range_at(&self.overwritten, address).is_some()
    }

    /// How much of the old code in `range` is left, which is always at its start.
    pub(crate) fn surviving(&self, range: Range<u64>) -> u64 {
        let next = (self.overwritten).partition_point(|it| it.end <= range.start);
        let end = self.overwritten.get(next).map_or(range.end, |it| it.start);
        end.clamp(range.start, range.end) - range.start
    }

    /// Where new code lies among the old, by address, once it is linked.
    pub(crate) fn new_code(&self, graph: &LinkGraph) -> Vec<Range<u64>> {
        let ranges = self.pieces.iter().map(|it| graph.section_range(it.0));
        ranges.flatten().filter(|it| !it.is_empty()).collect()
    }

    /// All the ranges that hold the blocks emitted for `section`, once they are linked.
    pub(crate) fn ranges_of(
        &self,
        section: SectionId,
        graph: &LinkGraph,
    ) -> impl Iterator<Item = Range<u64>> {
        let pieces = self.pieces.iter().filter(move |it| it.1 == section);
        let sections = pieces.map(|it| it.0).chain([section]);
        sections
            .filter_map(|it| graph.section_range(it))
            .filter(|it| !it.is_empty())
    }

    /// Traps for the dead code that `new_code` does not cover.
    pub(crate) fn traps(&self, new_code: &[Range<u64>]) -> impl Iterator<Item = Patch> {
        let rest = (self.overwritten.iter()).flat_map(|hole| without(hole.clone(), new_code));
        rest.map(|range| Patch {
            place: range.start,
            value: range.end - range.start,
            change: PatchKind::Traps,
        })
    }
}
