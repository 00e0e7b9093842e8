//! What one parallel task emits, and how that joins the link graph.

use relace_linker::{Batch, BlockId, LinkGraph, SymbolId};

use super::code::LocalAnchor;
use super::jump_tables::TableCopy;
use super::{EmittedCode, Fragment, FragmentGroup};
use crate::binary::CallSite;
use crate::rewrite::transform::instrument::TaskCounters;
use crate::rewrite::transform::{AddedCode, DynamicStatistics, PassChanges};

/// The units of one task, emitted but not yet in the graph.
#[derive(Default)]
pub(super) struct EmittedTask<'data> {
    /// The linker blocks: the fragments, the copies of jump tables, and a part of the address map.
    pub(super) batch: Batch<'data>,
    pub(super) fragments: Vec<Fragment>,
    /// The unwind rows of all fragments, end to end. Each [`Fragment`] knows its range.
    pub(super) unwind_rows: Vec<u8>,
    /// The LSDA call sites of all fragments, likewise.
    pub(super) call_sites: Vec<CallSite>,
    pub(super) added_code: Vec<(AddedCode, LocalAnchor)>,
    /// The symbols of the entry points that this task emitted.
    pub(super) definitions: Vec<(SymbolId, LocalAnchor)>,
    pub(super) table_copies: Vec<TableCopy>,
    pub(super) statistics: DynamicStatistics,
    pub(super) changes: PassChanges,
    /// Set when instrumenting.
    pub(super) counters: Option<TaskCounters>,
}

impl<'data> EmittedTask<'data> {
    /// Adds the task's blocks and symbols to `graph`, and its fragments to `code`. Each copy of a
    /// jump table goes into `tables`, after the number of times that it is used.
    pub(super) fn join(
        self,
        code: &mut EmittedCode,
        tables: &mut Vec<(u64, BlockId)>,
        graph: &mut LinkGraph<'data>,
    ) {
        let appended = graph.append(self.batch);
        for (symbol, anchor) in self.definitions {
            graph.define(symbol, appended.block(anchor.block), anchor.offset);
        }
        code.statistics.add(&self.statistics);
        code.changes.add(&self.changes);
        tables.extend((self.table_copies.iter()).map(|it| (it.uses, appended.block(it.block))));
        (code.table_copies).extend(
            self.table_copies
                .iter()
                .map(|it| (it.claim, appended.block(it.block))),
        );
        code.groups.push(FragmentGroup {
            appended,
            fragments: self.fragments,
            unwind_rows: self.unwind_rows,
            call_sites: self.call_sites,
            added_code: self.added_code,
        });
    }
}
