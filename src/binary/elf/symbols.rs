//! Symbol tables as typed views.

use object::LittleEndian as LE;
use object::elf::{self, SectionType, Sym64};

use super::{Elf, Section};
use crate::binary::NamedSymbol;

pub(crate) type Symbol = Sym64<LE>;

/// `.symtab` or `.dynsym`. A file that lacks the table has an empty one.
#[derive(Clone, Copy, Default)]
pub(crate) struct SymbolTable<'data> {
    pub(crate) symbols: &'data [Symbol],
    pub(crate) strings: &'data [u8],
    /// Where the table is loaded, if it is.
    pub(crate) address: u64,
}

impl<'data> SymbolTable<'data> {
    pub(crate) fn read(file: &Elf<'data>, kind: SectionType) -> Self {
        Self::among(&file.sections, kind)
    }

    pub(crate) fn among(sections: &[Section<'data>], kind: SectionType) -> Self {
        let Some(section) = sections.iter().find(|it| it.kind == kind) else {
            return Self::default();
        };
        let strings = sections.get(section.link as usize).map(|it| it.data);
        Self {
            symbols: section.records(),
            strings: strings.unwrap_or_default(),
            address: section.address,
        }
    }

    /// `.symtab`, or `.dynsym` if the file is stripped.
    pub(in crate::binary) fn naming(file: &Elf<'data>) -> Self {
        Some(Self::read(file, elf::SHT_SYMTAB))
            .filter(|table| !table.symbols.is_empty())
            .unwrap_or_else(|| Self::read(file, elf::SHT_DYNSYM))
    }

    /// The symbols that name an address, if `extent` gives them an address and a size.
    pub(in crate::binary) fn named(
        &self,
        mut extent: impl FnMut(&Symbol) -> Option<(u64, u64)>,
    ) -> Vec<NamedSymbol<'data>> {
        let mut file: &[u8] = &[];
        let mut named = Vec::with_capacity(self.symbols.len());
        for symbol in self.symbols {
            if symbol.st_info.st_type() == elf::STT_FILE {
                file = self.name(symbol);
            } else if symbol.names_an_address() {
                named.extend(extent(symbol).map(|(address, size)| NamedSymbol {
                    name: self.name(symbol),
                    file,
                    address,
                    size,
                    local: symbol.is_local(),
                }));
            }
        }
        named
    }

    pub(crate) fn name(&self, symbol: &Symbol) -> &'data [u8] {
        self.string(symbol.st_name.get(LE) as usize)
    }

    pub(crate) fn string(&self, offset: usize) -> &'data [u8] {
        let rest = self.strings.get(offset..).unwrap_or_default();
        &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
    }
}

/// What the rewriter asks of a symbol.
pub(crate) trait SymbolFacts {
    fn value(&self) -> u64;
    fn size(&self) -> u64;
    /// The index of the section that defines it.
    fn section(&self) -> Option<usize>;
    fn is_function(&self) -> bool;
    fn is_local(&self) -> bool;
    /// Whether it is defined, and its value is the address of what it names.
    fn names_an_address(&self) -> bool;
}

impl SymbolFacts for Symbol {
    fn value(&self) -> u64 {
        self.st_value.get(LE)
    }

    fn size(&self) -> u64 {
        self.st_size.get(LE)
    }

    fn section(&self) -> Option<usize> {
        let index = self.st_shndx.get(LE).0;
        (index != 0 && index < elf::SHN_LORESERVE).then_some(usize::from(index))
    }

    fn is_function(&self) -> bool {
        matches!(self.st_info.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC)
    }

    fn is_local(&self) -> bool {
        self.st_info.st_bind() == elf::STB_LOCAL
    }

    fn names_an_address(&self) -> bool {
        let kind = self.st_info.st_type();
        self.section().is_some() && !matches!(kind, elf::STT_FILE | elf::STT_SECTION | elf::STT_TLS)
    }
}
