//! Lookup by address: sorted lists with an index, and sets of bytes.

use std::ops::{Deref, Range};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::elf_view::ElfView;

pub(crate) trait OrderedByAddress {
    fn address(&self) -> u64;
}

/// A list in address order, with an index of equally wide buckets that narrows each binary search
/// to a few items.
pub(crate) struct AddressOrdered<T> {
    items: Vec<T>,
    /// For each range of `1 << shift` addresses from `start` on, how many items come before the
    /// range.
    buckets: Vec<u32>,
    start: u64,
    shift: u32,
}

impl<T: OrderedByAddress> AddressOrdered<T> {
    pub(crate) fn new(items: Vec<T>) -> Self {
        let start = items.first().map_or(0, T::address);
        let span = items.last().map_or(0, T::address) - start;
        let shift = (span / (items.len() as u64 / 2 + 1)).max(1).ilog2();
        let mut buckets = Vec::with_capacity((span >> shift) as usize + 2);
        for (index, item) in (0..).zip(&items) {
            buckets.resize(((item.address() - start) >> shift) as usize + 1, index);
        }
        buckets.push(items.len() as u32);
        Self {
            items,
            buckets,
            start,
            shift,
        }
    }

    /// The items, whose addresses must not be changed.
    pub(crate) fn items_mut(&mut self) -> &mut [T] {
        &mut self.items
    }

    /// How many items lie below `address`.
    #[inline]
    pub(crate) fn rank(&self, address: u64) -> usize {
        let bucket = (address.saturating_sub(self.start) >> self.shift) as usize;
        let Some(&[first, last, ..]) = self.buckets.get(bucket..) else {
            return self.items.len();
        };
        let near = &self.items[first as usize..last as usize];
        first as usize + near.partition_point(|item| item.address() < address)
    }

    #[inline]
    pub(crate) fn within(&self, range: Range<u64>) -> impl Iterator<Item = &T> {
        let rest = self.items[self.rank(range.start)..].iter();
        rest.take_while(move |item| item.address() < range.end)
    }

    #[inline]
    pub(crate) fn at(&self, address: u64) -> impl Iterator<Item = &T> {
        self.within(address..address.saturating_add(1))
    }

    /// The last item at or below `address`, and those after it.
    #[inline]
    pub(crate) fn around(&self, address: u64) -> (Option<&T>, &[T]) {
        let (before, after) = self.items.split_at(self.rank(address.saturating_add(1)));
        (before.last(), after)
    }
}

impl<T> Deref for AddressOrdered<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

/// How many bytes of the file one page of a [`LoadedByteSet`] covers.
const PAGE_BYTES: u64 = 1 << 16;

/// A set of a file's loaded bytes, which many threads can add to. Most parts of a file have none in
/// it, and take no memory.
pub(crate) struct LoadedByteSet<'a> {
    file: &'a ElfView<'a>,
    pages: Vec<OnceLock<Vec<AtomicU64>>>,
}

impl<'a> LoadedByteSet<'a> {
    pub(crate) fn new(file: &'a ElfView<'a>) -> Self {
        let stored = file.loads.iter().filter(|load| load.file_size > 0);
        let size = stored.map(|load| load.offset + load.file_size).max();
        let pages = (0..size.unwrap_or(0).div_ceil(PAGE_BYTES)).map(|_| OnceLock::new());
        Self {
            file,
            pages: pages.collect(),
        }
    }

    /// The page, the word in it and the bit in that.
    #[inline]
    fn locate(&self, address: u64) -> Option<(&OnceLock<Vec<AtomicU64>>, usize, u64)> {
        let load = self.file.load_at(address)?;
        let offset = load.offset + (address - load.address);
        let page = &self.pages[(offset / PAGE_BYTES) as usize];
        Some((
            page,
            (offset % PAGE_BYTES / 64) as usize,
            1 << (offset % 64),
        ))
    }

    /// Returns whether the byte is loaded and was not yet in the set.
    #[inline]
    pub(crate) fn insert(&self, address: u64) -> bool {
        (self.locate(address)).is_some_and(|(page, word, bit)| {
            Self::words(page)[word].fetch_or(bit, Relaxed) & bit == 0
        })
    }

    pub(crate) fn insert_all(&self, mut address: u64, mut length: usize) {
        while length > 0
            && let Some((page, word, bit)) = self.locate(address)
        {
            let count = length.min(1 + bit.leading_zeros() as usize);
            Self::words(page)[word].fetch_or((u64::MAX >> (64 - count)) * bit, Relaxed);
            (address, length) = (address + count as u64, length - count);
        }
    }

    fn words(page: &OnceLock<Vec<AtomicU64>>) -> &[AtomicU64] {
        page.get_or_init(|| (0..PAGE_BYTES / 64).map(|_| AtomicU64::new(0)).collect())
    }

    #[inline]
    pub(crate) fn contains(&self, address: u64) -> bool {
        (self.locate(address)).is_some_and(|(page, word, bit)| {
            page.get()
                .is_some_and(|it| it[word].load(Relaxed) & bit != 0)
        })
    }
}

#[cfg(test)]
impl OrderedByAddress for u64 {
    fn address(&self) -> u64 {
        *self
    }
}

#[test]
fn the_index_agrees_with_a_plain_search() {
    let mut random = fastrand::Rng::with_seed(1);
    for length in 0..60 {
        let mut items: Vec<u64> = (0..length).map(|_| random.u64(20..200)).collect();
        items.extend((length % 7 == 6).then_some(u64::MAX - 1));
        items.sort_unstable();
        let sorted = AddressOrdered::new(items.clone());
        for address in (0..220).chain([u64::MAX]) {
            let expected = items.partition_point(|&item| item < address);
            assert_eq!(sorted.rank(address), expected);
        }
    }
}
