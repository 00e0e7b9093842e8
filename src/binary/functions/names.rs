//! The names by which profiles know symbols. They follow BOLT's convention, so that profiles can be
//! exchanged with it.
//!
//! A global or weak symbol goes by its own name, whatever its visibility or `@VERSION`. Local
//! symbols need not be unique, so they are numbered:
//!
//! ```text
//! parse           a global
//! init/2          the second local `init`, by address
//! init/lex.c/1    the first local `init` in the source file lex.c
//! memcpy@2        the second global `memcpy`, by address
//! ```
//!
//! The last form is needed because `.dynsym` gives all versions of a symbol the same name.
//!
//! A large file has millions of symbols, so these names are never all built. The symbols are sorted
//! by the hash of their name, which puts namesakes side by side in the order of their numbers. A
//! name is then parsed and looked up by binary search, and built only when it is asked for.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use hashbrown::HashMap;
use rayon::prelude::*;
use regex::bytes::RegexSetBuilder;
use xxhash_rust::xxh3::xxh3_64;

/// A defined symbol that is not a file, section or TLS symbol.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NamedSymbol<'a> {
    pub(crate) name: &'a [u8],
    /// The name of the preceding `STT_FILE` symbol, or empty.
    pub(crate) file: &'a [u8],
    pub(crate) address: u64,
    pub(crate) size: u64,
    /// Whether the binding is `STB_LOCAL`.
    pub(crate) local: bool,
}

/// 32 bits of a name's hash above its symbol's index, so that sorting compares plain integers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NameKey(u64);

impl NameKey {
    fn new(name: &[u8], index: usize) -> Self {
        Self(xxh3_64(name) << 32 | index as u64)
    }

    fn hash(self) -> u32 {
        (self.0 >> 32) as u32
    }

    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// The addresses that [`Names::location`] attributes to the symbol with this index.
struct SymbolSpan {
    start: u64,
    end: u64,
    index: usize,
}

/// Translates between the addresses of one binary and profile names.
pub(crate) struct Names<'a> {
    symbols: Vec<NamedSymbol<'a>>,
    /// One for each symbol, sorted by hash, name, binding and address.
    keys: Vec<NameKey>,
    /// By address. They are built when an address is first looked up.
    spans: OnceLock<Vec<SymbolSpan>>,
    /// Whether locals that have namesakes are written with their files.
    writes_files: bool,
}

impl<'a> Names<'a> {
    /// `symbols` must be in symbol-table order.
    pub(crate) fn new(symbols: Vec<NamedSymbol<'a>>) -> Self {
        let mut keys: Vec<NameKey> = symbols
            .par_iter()
            .enumerate()
            .map(|(index, symbol)| NameKey::new(symbol.name, index))
            .collect();
        keys.par_sort_unstable();
        keys.par_chunk_by_mut(|a, b| a.hash() == b.hash())
            .for_each(|same_hash| {
                same_hash.sort_by_key(|key| {
                    let symbol = &symbols[key.index()];
                    (symbol.name, symbol.local, symbol.address)
                });
            });
        Self {
            symbols,
            keys,
            spans: OnceLock::new(),
            writes_files: false,
        }
    }

    /// Writes locals that have namesakes as `name/file/N`. This is for symbols whose order by
    /// address is not that of the binary which the profile is for, so that `name/N` would be wrong.
    pub(in crate::binary) fn with_files(self) -> Self {
        Self {
            writes_files: true,
            ..self
        }
    }

    /// Each range of addresses that [`Self::location`] attributes to one symbol, with its profile
    /// name, in address order.
    pub(crate) fn extents(&self) -> impl Iterator<Item = (Range<u64>, Cow<'a, [u8]>)> {
        let spans = self.spans.get_or_init(|| spans(&self.symbols)).iter();
        spans.map(|span| (span.start..span.end, self.profile_name(span.index)))
    }

    pub(crate) fn address(&self, profile_name: &[u8]) -> Option<u64> {
        self.symbol(profile_name).map(|symbol| symbol.address)
    }

    pub(crate) fn symbols(&self) -> &[NamedSymbol<'a>] {
        &self.symbols
    }

    /// The symbol that has this profile name.
    pub(crate) fn symbol(&self, profile_name: &[u8]) -> Option<&NamedSymbol<'a>> {
        self.local(profile_name)
            .or_else(|| self.named(profile_name, false).first())
            .or_else(|| self.further_version(profile_name))
            .map(|key| &self.symbols[key.index()])
    }

    /// Looks up a name of the form `name@N`.
    fn further_version(&self, profile_name: &[u8]) -> Option<&NameKey> {
        let at_sign = memchr::memrchr(b'@', profile_name)?;
        let number = str::from_utf8(&profile_name[at_sign + 1..]).ok()?;
        let rank = number.parse::<usize>().ok()?.checked_sub(1)?;
        self.named(&profile_name[..at_sign], false).get(rank)
    }

    /// Looks up a name of the form `name/N` or `name/file/N`.
    fn local(&self, profile_name: &[u8]) -> Option<&NameKey> {
        let slash = memchr::memrchr(b'/', profile_name)?;
        let stem = &profile_name[..slash];
        let number = str::from_utf8(&profile_name[slash + 1..]).ok()?;
        let rank = number.parse::<usize>().ok()?.checked_sub(1)?;
        self.named(stem, true).get(rank).or_else(|| {
            // Both the name and the file may hold slashes of their own.
            memchr::memchr_iter(b'/', stem).take(8).find_map(|slash| {
                let in_file = |key: &&NameKey| self.symbols[key.index()].file == &stem[slash + 1..];
                self.named(&stem[..slash], true)
                    .iter()
                    .filter(in_file)
                    .nth(rank)
            })
        })
    }

    /// The keys of all local symbols with this name, or of all others, by address.
    fn named(&self, name: &[u8], local: bool) -> &[NameKey] {
        let hash = NameKey::new(name, 0).hash();
        let compare = |key: &NameKey| {
            key.hash().cmp(&hash).then_with(|| {
                let symbol = &self.symbols[key.index()];
                (symbol.name, symbol.local).cmp(&(name, local))
            })
        };
        let rest = &self.keys[self.keys.partition_point(|key| compare(key).is_lt())..];
        // Nearly every name is unique, and then the end of its keys needs no second search.
        let unique = rest.get(1).is_none_or(|key| key.hash() != hash);
        let rest = if unique {
            &rest[..rest.len().min(1)]
        } else {
            rest
        };
        &rest[..rest.partition_point(|key| compare(key).is_eq())]
    }

    /// The profile name of the symbol that holds `address`, and the offset from it.
    ///
    /// A label inside a sized symbol is passed over. A symbol with no size reaches to the next.
    pub(crate) fn location(&self, address: u64) -> Option<(Cow<'a, [u8]>, u64)> {
        let index = self.holder(address)?;
        Some((
            self.profile_name(index),
            address - self.symbols[index].address,
        ))
    }

    /// The index of the symbol that [`Self::location`] names.
    pub(crate) fn holder(&self, address: u64) -> Option<usize> {
        let spans = self.spans.get_or_init(|| spans(&self.symbols));
        let span = spans[..spans.partition_point(|span| span.start <= address)].last()?;
        (address < span.end).then_some(span.index)
    }

    /// The profile name of the symbol with this index.
    pub(crate) fn profile_name(&self, index: usize) -> Cow<'a, [u8]> {
        let symbol = &self.symbols[index];
        let namesakes = self.named(symbol.name, symbol.local);
        let rank = namesakes.partition_point(|key| {
            (self.symbols[key.index()].address, key.index()) < (symbol.address, index)
        });
        if !symbol.local {
            return match rank {
                0 => Cow::Borrowed(symbol.name),
                _ => Cow::Owned([symbol.name, format!("@{}", rank + 1).as_bytes()].concat()),
            };
        }
        if self.writes_files && namesakes.len() > 1 && !symbol.file.is_empty() {
            let in_file = |key: &&NameKey| self.symbols[key.index()].file == symbol.file;
            let rank = namesakes[..rank].iter().filter(in_file).count();
            return Cow::Owned(numbered(&[symbol.name, symbol.file], rank + 1));
        }
        Cow::Owned(numbered(&[symbol.name], rank + 1))
    }

    /// The sorted addresses of the symbols for which one of the regular expressions matches a whole
    /// profile name, or the bare name of a local.
    pub(crate) fn matching(&self, patterns: &[String]) -> Result<Vec<u64>> {
        let mut addresses = Vec::from_iter(self.matches(patterns)?.iter().map(|it| it.0));
        addresses.dedup();
        Ok(addresses)
    }

    /// As [`Self::matching`], but pairs each address with the index of each pattern that matches
    /// there.
    pub(crate) fn matches(&self, patterns: &[String]) -> Result<Vec<(u64, usize)>> {
        if patterns.is_empty() {
            return Ok(Vec::new());
        }
        for pattern in patterns {
            // Each pattern is checked alone, since a stray parenthesis could pair up with those
            // that are added below.
            regex::bytes::Regex::new(pattern)
                .with_context(|| format!("`{pattern}` is not a regular expression"))?;
        }
        let set = RegexSetBuilder::new(patterns.iter().map(|pattern| format!("^(?:{pattern})$")))
            .size_limit(1 << 30)
            .build()
            .context("cannot use the function name patterns")?;
        let same_name = |a: &NameKey, b: &NameKey| {
            let (first, second) = (&self.symbols[a.index()], &self.symbols[b.index()]);
            a.hash() == b.hash() && (first.name, first.local) == (second.name, second.local)
        };
        let mut addresses: Vec<(u64, usize)> = self
            .keys
            .par_chunk_by(same_name)
            .flat_map_iter(|namesakes| {
                let mut seen_in_file: HashMap<&[u8], usize> = HashMap::new();
                let set = &set;
                (1..).zip(namesakes).flat_map(move |(number, key)| {
                    let NamedSymbol {
                        name,
                        file,
                        address,
                        local,
                        ..
                    } = self.symbols[key.index()];
                    let in_file = seen_in_file.entry(file).or_default();
                    *in_file += 1;
                    let mut found = Vec::new();
                    let mut look_at = |name: &[u8]| {
                        if set.is_match(name) {
                            found.extend(set.matches(name).iter().map(|it| (address, it)));
                        }
                    };
                    look_at(name);
                    if local {
                        look_at(&numbered(&[name], number));
                    }
                    if local && !file.is_empty() {
                        look_at(&numbered(&[name, file], *in_file));
                    }
                    found
                })
            })
            .collect();
        addresses.sort_unstable();
        addresses.dedup();
        Ok(addresses)
    }
}

/// Joins `parts` and `number` with slashes.
fn numbered(parts: &[&[u8]], number: usize) -> Vec<u8> {
    let mut name = parts.join(&b'/');
    name.push(b'/');
    name.extend_from_slice(number.to_string().as_bytes());
    name
}

/// Divides the addresses among the symbols. Of several at one address, the largest wins, and then a
/// global one.
///
/// This is serial on purpose. It runs inside `get_or_init`, and a rayon worker that waited there
/// for others could be handed a task that asks for the same value, which would deadlock.
fn spans(symbols: &[NamedSymbol]) -> Vec<SymbolSpan> {
    let mut sorted: Vec<_> = symbols
        .iter()
        .enumerate()
        .filter(|(_, symbol)| !symbol.name.is_empty())
        .map(|(index, symbol)| (symbol.address, Reverse(symbol.size), symbol.local, index))
        .collect();
    sorted.sort_unstable();
    sorted.dedup_by_key(|symbol| symbol.0);
    let mut spans: Vec<SymbolSpan> = Vec::with_capacity(sorted.len());
    for (position, &(start, Reverse(size), _, index)) in sorted.iter().enumerate() {
        let covered = spans.last().map_or(0, |span| span.end);
        let mut end = start.saturating_add(size.max(1));
        if end > covered {
            if let (0, Some(next)) = (size, sorted.get(position + 1)) {
                end = next.0;
            }
            spans.push(SymbolSpan { start, end, index });
        }
    }
    spans
}
