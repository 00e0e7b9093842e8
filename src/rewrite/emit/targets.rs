//! Turns input addresses into link targets.

use relace_linker::{SymbolId, Target};

use crate::rewrite::plan::{EntryId, Plan};

/// Code that moves is named by a symbol, as the worker that emits it may not have run yet. Code
/// that stays is named by its address.
#[derive(Clone, Copy)]
pub(crate) struct Targets<'a> {
    pub(super) plan: &'a Plan<'a>,
    /// The symbol of the plan's first [`EntryId`]. Those of the others follow.
    pub(super) first_symbol: SymbolId,
}

impl Targets<'_> {
    pub(super) fn symbol(&self, entry: EntryId) -> SymbolId {
        self.first_symbol.offset(entry.0)
    }

    /// Where a direct call or jump to `address` now goes.
    pub(crate) fn code(&self, address: u64) -> Target {
        self.plan
            .moved_code(address)
            .map_or(Target::Absolute(address), |it| self.symbol(it).into())
    }

    /// What a pointer that held `address` now holds. Unlike a call, a pointer to a forwarded
    /// function keeps the old address.
    pub(super) fn pointer(&self, address: u64) -> Target {
        self.plan
            .moved_pointer(address)
            .map_or(Target::Absolute(address), |it| self.symbol(it).into())
    }
}
