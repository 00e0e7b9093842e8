//! Recovers the input's symbols from those of the output.

use anyhow::{Result, ensure};
use hashbrown::HashSet;
use object::elf::{STB_WEAK, STV_HIDDEN};

use super::exact_note::name_hash;
use super::{OriginalFunction, Translation, TranslationSource};
use crate::binary::functions::part_names::{OLD_BODY_SUFFIX, fragment_addresses};
use crate::binary::{NamedSymbol, Names, Symbol, SymbolFacts, SymbolTable};
use crate::formats::output_names::made_up_name;

pub(crate) struct NamelessFunction {
    address: u64,
    size: u64,
    name: String,
}

impl Translation {
    /// Fails if the output lost the symbols that a profile of the input is written in.
    pub(crate) fn ensure_named(&self, has_symbols: bool) -> Result<()> {
        ensure!(
            has_symbols || self.source != TranslationSource::Exact { had_symbols: true },
            "it was stripped after the rewrite; use the file as it was written, which has the same \
             build id"
        );
        Ok(())
    }

    /// The address, size and made-up name of each function of the input that has no symbol.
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

    /// The input's names, from the output's `table` and from [`Self::nameless`].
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
        let extent = |symbol: &Symbol| {
            let (name, address) = (table.name(symbol), symbol.value());
            // In `.dynsym`, which is loaded, weak entries repeat a name for each part of its code.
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
            // The order of the input's addresses is lost, and with it the numbers of locals.
            TranslationSource::Bolt => Names::new(symbols).with_files(),
            _ => Names::new(symbols),
        }
    }
}
