//! The symbol names that compilers and rewrites give to the pieces of a function.
//!
//! A compiler that splits `f` calls the other *part* `f.cold` or the like. A rewrite that splits it
//! emits several *fragments*, and names all but the first as BOLT does: `f.cold.0`, or `f.warm` and
//! `f.cold`.

use std::fmt;

use hashbrown::HashSet;
use object::elf::STT_FILE;

use crate::binary::{SymbolFacts, SymbolTable};

/// What stands between a function's name and the number of a further fragment.
pub(crate) const FRAGMENT_MARK: &str = ".cold.";
/// What is added to a moved function's name to name its old body, if that can still run.
pub(crate) const OLD_BODY_SUFFIX: &[u8] = b".org.0";

/// The name of the `STT_FILE` symbol that comes before the symbols which a rewrite adds, so that
/// they are not attributed to a real source file. It is the name that BOLT uses.
pub(crate) const PSEUDO_FILE: &[u8] = b"bolt-pseudo.o";

/// What is added to a function's name to name a further fragment.
#[derive(Clone, Copy)]
pub(crate) enum FragmentSuffix {
    Numbered(u64),
    Warm,
    Cold,
}

impl fmt::Display for FragmentSuffix {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Numbered(number) => write!(formatter, "{FRAGMENT_MARK}{number}"),
            Self::Warm => formatter.write_str(".warm"),
            Self::Cold => formatter.write_str(".cold"),
        }
    }
}

fn without_number(name: &[u8]) -> &[u8] {
    let digits = name.iter().rev().take_while(|it| it.is_ascii_digit());
    &name[..name.len() - digits.count()]
}

/// Whether `name` is one that GCC or Clang gives to a part that it splits off a function.
pub(super) fn names_a_split_part(name: &[u8]) -> bool {
    let stem = without_number(name);
    let stem = stem.strip_suffix(b".").unwrap_or(stem);
    [&b".cold"[..], b".warm", b".__part", b".eh"]
        .iter()
        .any(|suffix| stem.ends_with(suffix))
}

/// The addresses of the further fragments that the symbol `table` of an output names.
///
/// Compilers call their own parts `f.cold` too. A rewrite's `f.cold` is recognised by where it
/// stands in the table: under the pseudo file, or just before the symbol `f`, with at most
/// `f.org.0` between them.
pub(in crate::binary) fn fragment_addresses(table: &SymbolTable) -> HashSet<u64> {
    let (mut addresses, mut is_added) = (HashSet::new(), false);
    for (index, symbol) in table.symbols.iter().enumerate() {
        let name = table.name(symbol);
        if symbol.st_info.st_type() == STT_FILE {
            is_added = name == PSEUDO_FILE;
        }
        let precedes = |stem: &[u8]| {
            let mut later = table.symbols[index + 1..]
                .iter()
                .take(2)
                .map(|it| table.name(it));
            later.find(|it| it.strip_prefix(stem) != Some(OLD_BODY_SUFFIX)) == Some(stem)
        };
        if without_number(name).ends_with(FRAGMENT_MARK.as_bytes())
            || name.ends_with(b".warm")
            || (name.strip_suffix(b".cold"))
                .is_some_and(|stem| symbol.is_local() && (is_added || precedes(stem)))
        {
            addresses.insert(symbol.value());
        }
    }
    addresses
}
