//! Extends `.gnu.hash` and `.hash` over new entries at the end of `.dynsym`.
//!
//! `dladdr` learns from these tables which entries there are, so they must cover the new ones. Yet
//! a lookup by name must not find those entries (see `exports`).
//!
//! Each function takes a table that covers `old_count` symbols. It returns how many of the table's
//! last bytes to replace and the bytes to replace them with, or `None` if the table is damaged.

/// In a GNU table, this bit of a symbol's hash says that its chain ends.
const LAST_IN_CHAIN: u32 = 1;

fn word(table: &[u8], index: usize) -> Option<u32> {
    let bytes = table.get(index.checked_mul(4)?..)?.first_chunk()?;
    Some(u32::from_le_bytes(*bytes))
}

/// Continues the last chain over the new entries. They get zero in place of the hash of their name,
/// so a lookup passes over them.
pub(super) fn extend_gnu(table: &[u8], old_count: usize, added: usize) -> Option<(u64, Vec<u8>)> {
    // The table is a header of four words, a Bloom filter of 64-bit words, the buckets, and then a
    // hash for each symbol from `first_hashed` on.
    let [buckets, first_hashed, filter_words] = [0, 1, 2].map(|it| Some(word(table, it)? as usize));
    let chains = 4 + 2 * filter_words? + buckets?;
    let last = chains + old_count.checked_sub(first_hashed? + 1)?;
    let hashes = [word(table, last)? & !LAST_IN_CHAIN]
        .into_iter()
        .chain(std::iter::repeat_n(0, added.checked_sub(1)?))
        .chain([LAST_IN_CHAIN]);
    let tail = hashes.flat_map(u32::to_le_bytes).collect();
    (table.len() == 4 * last + 4).then_some((4, tail))
}

/// Raises `nchain`, the count of symbols, and links the new entries into no chain. The count is the
/// second word, so all that follows the first is replaced.
pub(super) fn extend_system_v(
    table: &[u8],
    old_count: usize,
    added: usize,
) -> Option<(u64, Vec<u8>)> {
    let (buckets, count) = (word(table, 0)? as usize, word(table, 1)? as usize);
    let links = &table[8..];
    let new_count = u32::try_from(old_count + added).ok()?;
    let mut tail = [&new_count.to_le_bytes(), links].concat();
    tail.resize(tail.len() + 4 * added, 0);
    (count == old_count && links.len() == 4 * (buckets + count))
        .then_some((table.len() as u64 - 4, tail))
}
