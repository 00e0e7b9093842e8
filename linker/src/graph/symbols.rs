//! Symbols: targets whose place is given later, or that someone looks up by name.

use super::LinkGraph;
use crate::{BlockId, SymbolId};

/// A symbol's definition. An offset is into the block's bytes as they were emitted.
#[derive(Clone, Copy)]
pub(crate) enum Symbol {
    Undefined,
    InBlock { block: BlockId, offset: u32 },
    // The address is kept as bytes, because the alignment of a `u64` would grow the record to 16.
    Absolute([u8; 8]),
}

impl LinkGraph<'_> {
    /// Adds `count` nameless, undefined symbols with consecutive ids, and returns the first.
    pub fn add_symbols(&mut self, count: u32) -> SymbolId {
        let first = self.symbols.len() as u32;
        match first.checked_add(count) {
            Some(end) => self.symbols.resize(end as usize, Symbol::Undefined),
            None => self.fail("too many symbols"),
        }
        SymbolId(first)
    }

    /// The symbol of this name, which is added, undefined, if there is none yet.
    pub fn add_symbol(&mut self, name: &str) -> SymbolId {
        let next = SymbolId(self.symbols.len() as u32);
        let symbol = *self.names.entry_ref(name).or_insert(next);
        if symbol == next {
            self.add_symbols(1);
        }
        symbol
    }

    /// The symbol of this name.
    pub fn find_symbol(&self, name: &str) -> Option<SymbolId> {
        self.names.get(name).copied()
    }

    /// Puts a symbol at an emitted offset in a block, replacing any earlier definition.
    #[inline]
    pub fn define(&mut self, symbol: SymbolId, block: BlockId, offset: u32) {
        self.set_symbol(symbol, Symbol::InBlock { block, offset });
    }

    /// Puts a symbol at an address, replacing any earlier definition.
    #[inline]
    pub fn define_absolute(&mut self, symbol: SymbolId, address: u64) {
        self.set_symbol(symbol, Symbol::Absolute(address.to_le_bytes()));
    }

    /// The named symbols that have no definition, in order of id.
    pub(crate) fn undefined_symbols(&self) -> Vec<(SymbolId, &str)> {
        let mut undefined: Vec<_> = self
            .names
            .iter()
            .filter(|(_, id)| matches!(self.symbols.get(id.index()), Some(Symbol::Undefined)))
            .map(|(name, &id)| (id, name.as_str()))
            .collect();
        undefined.sort_unstable();
        undefined
    }

    /// Every symbol that has a name, in no particular order.
    #[cfg(feature = "inspect")]
    pub(crate) fn named_symbols(&self) -> impl Iterator<Item = (SymbolId, &str)> {
        self.names.iter().map(|(name, &id)| (id, name.as_str()))
    }

    /// A symbol's name, if it has one. This searches every name, so it suits only error messages.
    pub(crate) fn symbol_name(&self, symbol: SymbolId) -> Option<&str> {
        let (name, _) = self.names.iter().find(|&(_, &id)| id == symbol)?;
        Some(name)
    }

    #[inline]
    fn set_symbol(&mut self, id: SymbolId, symbol: Symbol) {
        match self.symbols.get_mut(id.index()) {
            Some(slot) => *slot = symbol,
            None => self.fail("a symbol was defined that was never added"),
        }
    }
}
