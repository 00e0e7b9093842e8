//! Numbers names without copying them. Hashes are computed beforehand, in parallel.

use std::hash::BuildHasher;

use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};

/// A name with its hash.
#[derive(Clone, Copy, Default)]
pub(super) struct HashedName<'data> {
    pub(super) bytes: &'data [u8],
    hash: u32,
}

/// Its seed is random, so all names in one table must be hashed by the same hasher.
#[derive(Default)]
pub(super) struct NameHasher(DefaultHashBuilder);

impl NameHasher {
    #[inline]
    pub(super) fn name<'data>(&self, bytes: &'data [u8]) -> HashedName<'data> {
        let hash = self.0.hash_one(bytes) as u32;
        HashedName { bytes, hash }
    }
}

#[derive(Default)]
pub(super) struct NameInterner<'data> {
    /// Each name's hash, and its index in `names`.
    table: HashTable<(u32, u32)>,
    pub(super) names: Vec<&'data [u8]>,
}

/// Repeats a hash in both halves of a word, because `hashbrown` takes its tag from the top bits and
/// its bucket from the bottom ones.
#[inline]
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

/// Tests whether an entry of the table is that of `name`. Comparing the hashes first avoids most
/// reads of the strings.
#[inline]
fn matcher(names: &[&[u8]], name: HashedName<'_>) -> impl Fn(&(u32, u32)) -> bool {
    move |&(hash, id)| hash == name.hash && names[id as usize] == name.bytes
}

impl<'data> NameInterner<'data> {
    pub(super) fn reserve(&mut self, more: usize) {
        self.table.reserve(more, |&(hash, _)| widen(hash));
        self.names.reserve(more);
    }

    /// The name's number, and whether it is new.
    #[inline]
    pub(super) fn insert(&mut self, name: HashedName<'data>) -> (u32, bool) {
        let is_same = matcher(&self.names, name);
        match self
            .table
            .entry(widen(name.hash), is_same, |&(hash, _)| widen(hash))
        {
            Entry::Occupied(entry) => (entry.get().1, false),
            Entry::Vacant(entry) => {
                let id = self.names.len() as u32;
                entry.insert((name.hash, id));
                self.names.push(name.bytes);
                (id, true)
            }
        }
    }

    #[inline]
    pub(super) fn find(&self, name: HashedName<'_>) -> Option<u32> {
        let is_same = matcher(&self.names, name);
        self.table
            .find(widen(name.hash), is_same)
            .map(|&(_, id)| id)
    }
}
