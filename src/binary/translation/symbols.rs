//! Recovers the input's symbols from those of an output, so that a profile of the output can be
//! written in the names of the input without the input at hand.
//!
//! A rewrite points the symbols of moved functions at their new bodies, and adds symbols for
//! further fragments, old bodies and inlined labels. This undoes both: it takes each moved symbol
//! back to its input address and size, and drops the added ones. The order of addresses matters,
//! because local symbols of the same name are numbered by it.

use anyhow::{Result, ensure};
use hashbrown::HashSet;
use object::elf::{STB_WEAK, STV_HIDDEN};

use super::exact_note::name_hash;
use super::{OriginalFunction, Translation, TranslationSource};
use crate::binary::functions::part_names::{OLD_BODY_SUFFIX, fragment_addresses};
use crate::binary::{NamedSymbol, Names, Symbol, SymbolFacts, SymbolTable};
use crate::formats::output_names::made_up_name;

/// A function of the input that has no symbol, with the name that is made up from its address.
pub(crate) struct NamelessFunction {
    address: u64,
    size: u64,
    name: String,
}

impl Translation {
    /// Fails if the input had symbols, in which its profile must be written, and the output has
    /// since been stripped of them.
    pub(crate) fn ensure_named(&self, has_symbols: bool) -> Result<()> {
        ensure!(
            has_symbols || self.source != TranslationSource::Exact { had_symbols: true },
            "it was stripped after the rewrite; use the file as it was written, which has the same \
             build id"
        );
        Ok(())
    }

    /// The functions of the input that have no symbol. The caller keeps them, so that the result of
    /// [`Self::input_names`] can borrow their names.
    pub(crate) fn nameless(&self) -> Vec<NamelessFunction> {
        let nameless = self.originals.iter().filter(|it| it.name_hash.is_none());
        nameless
            .map(|it| NamelessFunction {
                address: it.address,
                size: it.size.into(),
                name: made_up_name(it.address),
            })
            .collect()
    }

    /// The input's profile names, from the output's symbol `table` and from [`Self::nameless`].
    pub(crate) fn input_names<'a>(
        &self,
        table: &SymbolTable<'a>,
        nameless: &'a [NamelessFunction],
    ) -> Names<'a> {
        // A saved map lists no functions, so only the symbols tell an entry from a fragment.
        let fragments = match self.source {
            TranslationSource::SavedMap => fragment_addresses(table),
            _ => HashSet::new(),
        };
        let is_old_body = |it: &&Symbol| table.name(it).ends_with(OLD_BODY_SUFFIX);
        let old_bodies = table.symbols.iter().filter(is_old_body);
        let old_bodies: HashSet<u64> = old_bodies.map(SymbolFacts::value).collect();
        let (mut claimed, mut exported) = (HashSet::new(), HashSet::new());
        // The address and size that a symbol had in the input, or `None` if the rewrite added it.
        let extent = |symbol: &Symbol| {
            let (name, address) = (table.name(symbol), symbol.value());
            // Only `.dynsym` has an address. There, the rewrite repeats an exported name in a weak
            // symbol for each further piece of its code.
            let is_repeated = table.address != 0 && !exported.insert(symbol.st_name);
            let is_new =
                || !self.entered_at(address).is_empty() || self.stretch_at(address).is_some();
            if is_repeated && symbol.st_info.st_bind() == STB_WEAK && is_new() {
                return None;
            }
            if !symbol.is_function() {
                // The labels of inlined copies are no symbols of the input.
                let is_added = symbol.size() == 0 && symbol.st_other.0 == STV_HIDDEN.0 && is_new();
                return (!is_added).then(|| (address, symbol.size()));
            }
            // The functions whose new body starts here. If there is none, the symbol names code
            // that stayed, an old body or a further fragment, or it is an entry that a saved map
            // does not list.
            let sharers = self.entered_at(address);
            let Some(first) = sharers.first() else {
                return match self.stretch_at(address) {
                    None if old_bodies.contains(&address) => None,
                    None => Some((address, symbol.size())),
                    Some(_)
                        if self.source != TranslationSource::SavedMap
                            || fragments.contains(&address) =>
                    {
                        None
                    }
                    Some(range) => Some((range.input_of(address), 0)),
                };
            };
            // Of folded functions, each goes to the first symbol that has the hash of its name.
            let is_meant = |it: &&OriginalFunction| {
                sharers.len() > 1
                    && it.name_hash == Some(name_hash(name))
                    && claimed.insert(it.address)
            };
            let original = sharers.iter().find(is_meant).unwrap_or(first);
            original
                .name_hash
                .map(|_| (original.address, original.size.into()))
        };
        let mut symbols = table.named(extent);
        symbols.extend(nameless.iter().map(|function| NamedSymbol {
            name: function.name.as_bytes(),
            file: &[],
            address: function.address,
            size: function.size,
            local: false,
        }));
        match self.source {
            // The BAT note loses the order of the input's addresses, and with it the numbers of
            // locals.
            TranslationSource::Bolt => Names::new(symbols).with_files(),
            _ => Names::new(symbols),
        }
    }
}
