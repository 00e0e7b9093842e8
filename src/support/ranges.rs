//! Queries on slices of address ranges. The slices must be sorted and disjoint.

use std::ops::Range;

/// The index of the range that holds `address`.
pub(crate) fn range_at(ranges: &[Range<u64>], address: u64) -> Option<usize> {
    let index = ranges.partition_point(|range| range.end <= address);
    ranges
        .get(index)
        .is_some_and(|range| range.start <= address)
        .then_some(index)
}

/// The non-empty parts of `range` that lie outside all of `cuts`, in order.
pub(crate) fn without(range: Range<u64>, cuts: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    let Range { mut start, end } = range;
    let cuts = cuts[cuts.partition_point(|cut| cut.end <= start)..].iter();
    let cuts = cuts.take_while(move |cut| cut.start < end).cloned();
    (cuts.chain(std::iter::once(end..end)))
        .map(move |cut| std::mem::replace(&mut start, cut.end)..cut.start)
        .filter(|part| !part.is_empty())
}
