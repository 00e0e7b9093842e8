//! Extends the two kinds of hash table over new entries at the end of `.dynsym`.
//!
//! `dladdr` learns from these tables which entries there are, so they must cover the new ones. A
//! search by name must not find those. Each function takes a table that covers `old_count` entries,
//! and returns how many of its last bytes to replace, and with what; or `None` if it is damaged.

/// In a GNU table, this bit of a symbol's hash says that its chain ends.
const LAST_IN_CHAIN: u32 = 1;

fn word(table: &[u8], index: usize) -> Option<u32> {
    let bytes = table.get(index.checked_mul(4)?..)?.first_chunk()?;
    Some(u32::from_le_bytes(*bytes))
}

/// The last chain runs on over the new entries. They have the hash zero in place of their names'.
pub(super) fn extend_gnu(table: &[u8], old_count: usize, added: usize) -> Option<(u64, Vec<u8>)> {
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

/// The count of entries grows, and no chain leads to the new ones.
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
