//! The optional parts of an output, which the later links must take into account beside the moved
//! functions.

use relace_linker::{BlockId, Label};

use super::reuse::ReusedOldCode;
use crate::rewrite::emit::{Patch, RoutineUnwind};
use crate::rewrite::output::DynamicTableExtension;
use crate::rewrite::runtime::StartUpRoutine;

/// Each is empty unless it was asked for.
#[derive(Default)]
pub(crate) struct OutputExtras {
    /// The old code that is overwritten, with new code or with traps.
    pub(crate) reuse: ReusedOldCode,
    pub(crate) start_up: Option<StartUpRoutine>,
    pub(crate) table_entries: ExtraTableEntries,
}

/// Entries for the output's tables that describe no moved function. `relace patch` adds them for
/// the objects that it links in, and `-hot-text` adds patches.
#[derive(Default)]
pub(crate) struct ExtraTableEntries {
    /// The CIEs and FDEs of the objects' `.eh_frame`, as blocks of a section that is not placed.
    pub(crate) frames: Vec<BlockId>,
    /// The unwind programs of generated routines, such as wrappers.
    pub(crate) routine_unwinds: Vec<RoutineUnwind>,
    /// Symbols for `.symtab`.
    pub(crate) labels: Vec<Label>,
    /// Entries that are appended to the input's dynamic tables.
    pub(crate) extensions: Vec<DynamicTableExtension>,
    /// Edits to the input's bytes. They overrule the rewriter's own at the same places.
    pub(crate) patches: Vec<Patch>,
}
