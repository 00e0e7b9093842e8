//! Checks the entries that the output adds to `.dynsym`, which only name moved code for `dladdr`
//! and debuggers. The loader must bind every name as it did before, so no lookup by name may find
//! them.

use hashbrown::HashMap;
use object::LittleEndian as LE;
use object::elf;

use crate::formats::output_names::UNLISTED_SYMBOLS_SECTION;
use crate::verify::FileComparison;
use crate::verify::isa::CheckedCpu;
use crate::verify::log::{AddressPair, CheckLog};
use crate::verify::read::elf_view::{SectionView, StoredSymbol, StoredSymbolFields};
use crate::verify::read::sections::KeptSectionPair;

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes)
}

impl<C: CheckedCpu> FileComparison<'_, C> {
    pub(crate) fn check_added_exports(&self, log: &mut CheckLog) {
        let table = |kind| self.sections.kept.iter().find(|it| it.old.kind == kind);
        let listed = table(elf::SHT_DYNSYM)
            .map(KeptSectionPair::tail)
            .unwrap_or_default();
        let mut sections = self.output.sections.iter();
        let unlisted = sections.find(|it| {
            it.name == UNLISTED_SYMBOLS_SECTION.as_bytes()
                && it.is_loaded()
                && it.address == listed.range().end
        });
        let [listed, unlisted] = [Some(&listed), unlisted]
            .map(|it| it.map_or(&[][..], SectionView::records::<StoredSymbol>));
        let added = [listed, unlisted].concat();
        // The imports of a patch come first. They are undefined, so no lookup can find them either.
        let is_import = |it: &&StoredSymbol| {
            it.st_shndx.get(LE) == elf::SHN_UNDEF
                && it.value() == 0
                && !self.claims.stated.patched.is_empty()
        };
        let imports = listed.iter().take_while(is_import).count();
        let hashed = if imports == added.len() {
            0
        } else {
            added.len()
        };
        if listed.len() > imports && !self.input.is_program() {
            let problem = "linkers would see the added dynamic symbols of a library";
            log.report(AddressPair::default(), problem);
        }
        for kept in &self.sections.kept {
            let is_right = match kept.old.kind {
                elf::SHT_GNU_HASH => self.is_gnu_hash_right(kept, hashed),
                elf::SHT_HASH => self.is_hash_right(kept, hashed),
                elf::SHT_GNU_VERSYM => kept.tail().data.len() == 2 * listed.len(),
                _ => true,
            };
            if !is_right {
                let name = kept.old.name.escape_ascii();
                let problem = format!("{name} does not fit the added dynamic symbols");
                log.report(AddressPair::output_only(kept.new.address), problem);
            }
        }
        let Some(symbols) = table(elf::SHT_DYNSYM).filter(|_| !added.is_empty()) else {
            return;
        };
        let versions = table(elf::SHT_GNU_VERSYM).filter(|_| unlisted.is_empty());
        let versions = versions.map_or(&[][..], |it| it.new.records::<[u8; 2]>());
        let identity = |index: usize, symbol: &StoredSymbol| {
            let kind = (symbol.st_info.st_type().0, symbol.st_other.0);
            (symbol.st_name.get(LE), versions.get(index), kind)
        };
        let old = symbols.old.records::<StoredSymbol>();
        let mut originals: HashMap<_, Vec<u64>> = HashMap::new();
        for (index, symbol) in old.iter().enumerate() {
            if symbol.names_an_address() && self.claims.has_entry(symbol.value()) {
                let addresses = originals.entry(identity(index, symbol));
                addresses.or_default().push(symbol.value());
            }
        }
        log.check_each(
            &Vec::from_iter(added.iter().enumerate().skip(imports)),
            |&(index, symbol), log| {
                let moved = originals.get(&identity(old.len() + index, symbol));
                let home = symbol.section().and_then(|it| self.output.sections.get(it));
                let is_in_code = home.is_some_and(|it| {
                    it.is_executable()
                        && it.range().contains(&symbol.value())
                        && symbol.size() <= it.range().end - symbol.value()
                });
                let is_its_code = moved.is_some_and(|it| {
                    it.contains(&symbol.value()) || self.is_new_code(symbol.value())
                });
                if !(is_in_code && is_its_code && symbol.st_info.st_bind() == elf::STB_WEAK) {
                    let place = symbols.tail().address + size_of_val(&added[..index]) as u64;
                    let problem = "the added dynamic symbol is no weak name for moved code";
                    log.report(AddressPair::output_only(place), problem);
                }
            },
        );
    }

    /// The only change allowed in `.gnu.hash` is that the last chain grows by a hash of zero for
    /// each added symbol. The lowest bit of a hash marks the end of its chain.
    fn is_gnu_hash_right(&self, kept: &KeptSectionPair, added: usize) -> bool {
        if added == 0 {
            return kept.tail().data.is_empty();
        }
        let Some(last) = kept.old.data.len().checked_sub(4) else {
            return false;
        };
        self.explained.insert_all(kept.old.address + last as u64, 1);
        let old = words(&kept.old.data[last..]).map(|hash| hash & !1);
        let expected = old.chain((1..=added).map(|it| u32::from(it == added)));
        words(&kept.new.data[last..]).eq(expected)
    }

    /// The only change allowed in `.hash` is that `nchain` grows, with an empty chain entry for
    /// each added symbol.
    fn is_hash_right(&self, kept: &KeptSectionPair, added: usize) -> bool {
        let count = |bytes| words(bytes).nth(1).map(|it| it as usize);
        self.explained.insert_all(kept.old.address + 4, 4);
        count(kept.new.data) == count(kept.old.data).map(|it| it + added)
            && words(kept.tail().data).eq(std::iter::repeat_n(0, added))
    }
}
