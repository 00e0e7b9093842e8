//! Gives the new segments their places in the file.
//!
//! A segment's *distance* is its address less its file offset. Profilers and tracers see only where
//! a file is mapped, and many take one distance for all of its code. So new code gets the distance
//! of the old, and the file has a hole where `.bss` lies between the two.

use anyhow::{Result, ensure};
use object::elf;

use crate::binary::{Elf, Segment};

/// A hole costs no disk space, but archives and copies fill it. None is longer than this, or than
/// what precedes it.
const LONGEST_HOLE: u64 = 128 << 20;
/// How far new code may be raised above the input's memory for the sake of its distance.
const HIGHEST_RAISE: u64 = 1 << 29;
/// How far the old code may move in the file to share a distance with code on huge pages.
const LONGEST_NUDGE: u64 = 64 << 10;

/// How the input's file offsets have changed: in order, where each shift starts, and its amount.
#[derive(Default)]
pub(super) struct Shifts(Vec<(u64, i64)>);

impl Shifts {
    /// Moves all that lies at the offset `from` or later.
    pub(super) fn add(&mut self, headers: &mut [Segment], from: u64, amount: i64) {
        let is_placed =
            |it: &Segment| it.file_size > 0 || matches!(it.kind, elf::PT_LOAD | elf::PT_TLS);
        for header in headers
            .iter_mut()
            .filter(|it| is_placed(it) && it.offset >= from)
        {
            header.offset = header.offset.saturating_add_signed(amount);
        }
        self.0.push((from, amount));
    }

    pub(super) fn apply(&self, offset: u64) -> u64 {
        let shift = |offset: u64, &(from, amount): &(u64, i64)| match offset >= from {
            true => offset.saturating_add_signed(amount),
            false => offset,
        };
        self.0.iter().fold(offset, shift)
    }

    /// Moves the segments from the offset `from` on, if needed, so that the file is free up to `end`.
    fn clear(&mut self, headers: &mut [Segment], from: u64, end: u64, page_size: u64) {
        let later = || loads(headers).filter(|it| it.offset >= from);
        let alignment = later().map(|it| it.alignment).fold(page_size, u64::max);
        let next = later()
            .filter(|it| it.file_size > 0)
            .map(|it| it.offset)
            .min();
        if let Some(next) = next.filter(|&it| it < end) {
            let amount = (end - next).next_multiple_of(alignment.min(HIGHEST_RAISE));
            self.add(headers, from, amount as i64);
        }
    }

    /// Has the file hold the first `size` bytes of the segment at `address`.
    pub(super) fn store(
        &mut self,
        headers: &mut [Segment],
        address: u64,
        size: u64,
        page_size: u64,
    ) {
        let is_meant = |it: &Segment| it.kind == elf::PT_LOAD && it.address == address;
        let Some(index) = headers.iter().position(is_meant) else {
            return;
        };
        if headers[index].file_size == 0 {
            // A segment of nothing but zeros may claim any offset.
            headers[index].offset = first_offset(&headers[index], file_end(headers), page_size);
        }
        let load = headers[index];
        self.clear(
            headers,
            load.offset + load.file_size.max(1),
            load.offset + size,
            page_size,
        );
        headers[index].file_size = size;
        headers[index].memory_size = size.max(load.memory_size);
    }
}

fn loads(headers: &[Segment]) -> impl Iterator<Item = &Segment> {
    headers.iter().filter(|it| it.kind == elf::PT_LOAD)
}

fn is_code(load: &Segment) -> bool {
    load.flags.0 & elf::PF_X.0 != 0
}

fn distance(load: &Segment) -> i64 {
    load.address as i64 - load.offset as i64
}

/// The segment with the most code, or else the first.
fn main_code(headers: &[Segment]) -> Option<Segment> {
    let code = loads(headers).filter(|it| is_code(it));
    let largest = code.max_by_key(|it| it.file_size);
    largest.or(loads(headers).next()).copied()
}

/// The offset past the last loaded byte.
pub(super) fn file_end(headers: &[Segment]) -> u64 {
    let stored = loads(headers).filter(|it| it.file_size > 0);
    stored
        .map(|it| it.offset + it.file_size)
        .max()
        .unwrap_or_default()
}

/// The lowest offset from `start` on at which `load` can be mapped.
fn first_offset(load: &Segment, start: u64, page_size: u64) -> u64 {
    let alignment = load.alignment.clamp(page_size, HIGHEST_RAISE);
    start.next_multiple_of(page_size)
        + load.address.wrapping_sub(start.next_multiple_of(page_size)) % alignment
}

/// The offset at which `load` has this distance, or zero if that would be negative.
fn offset_at(load: &Segment, distance: i64, page_size: u64) -> u64 {
    load.address.saturating_add_signed(-distance) / page_size * page_size
}

/// Where the first new section goes: past the input's memory, and so high that it also lies past
/// the input's bytes in the file.
pub(crate) fn first_free_page(file: &Elf) -> u64 {
    let code = main_code(&file.loads).map_or(0, |it| distance(&it));
    let distance = code.max(distance(&file.loads[0]));
    let ends = file.loads.iter().map(|it| it.offset + it.memory_size);
    let lowest = ends
        .max()
        .unwrap_or_default()
        .saturating_add_signed(distance);
    lowest
        .clamp(file.memory_end(), file.memory_end() + HIGHEST_RAISE)
        .next_multiple_of(file.isa.page_size)
}

/// Lays `new` out from the offset `start`, each at the distance that `wanted` gives it if it can be
/// there. Returns the end.
fn lay_out(
    new: &mut [Segment],
    start: u64,
    page_size: u64,
    wanted: impl Fn(&Segment) -> Option<i64>,
) -> u64 {
    new.iter_mut().fold(start, |end, load| {
        let offset = wanted(load).map_or(0, |distance| offset_at(load, distance, page_size));
        load.offset = first_offset(load, offset.max(end), page_size);
        match load.file_size {
            0 => end,
            size => load.offset + size,
        }
    })
}

/// Gives each of `new` its offset. Some of the input's `headers` may move for that.
pub(super) fn place(
    headers: &mut [Segment],
    shifts: &mut Shifts,
    new: &mut [Segment],
    page_size: u64,
) {
    let code = new.iter().find(|it| is_code(it)).copied();
    let Some((old, code)) = main_code(headers).zip(code) else {
        lay_out(new, file_end(headers), page_size, |_| None);
        return;
    };
    // Code on huge pages needs a distance that is a multiple of their size, which lld's is not.
    let mut distance = distance(&old);
    let nudge = distance.rem_euclid(code.alignment as i64) as u64;
    let allows_nudge = |it: &Segment| it.offset < old.offset || nudge.is_multiple_of(it.alignment);
    if nudge <= LONGEST_NUDGE && old.offset > 0 && loads(headers).all(allows_nudge) {
        shifts.add(headers, old.offset, nudge as i64);
        distance -= nudge as i64;
    }
    let end = file_end(headers);
    if offset_at(&code, distance, page_size).saturating_sub(end) <= LONGEST_HOLE.max(end) {
        lay_out(new, end, page_size, |load| {
            is_code(load).then_some(distance)
        });
        return;
    }
    // perf gives the variables in `.bss` the offsets that they would have if they were stored, and
    // would name new code there after them. So the code goes before the data in the file.
    let data = loads(headers).filter(|it| it.file_size < it.memory_size && it.offset > old.offset);
    let start = data.map(|it| it.offset).min();
    let is_between = |&start: &u64| {
        loads(headers).all(|it| start <= it.offset || it.offset + it.file_size <= start)
    };
    let start = start.filter(is_between).unwrap_or(end);
    let end = lay_out(new, start, page_size, |_| None);
    shifts.clear(headers, start, end, page_size);
}

/// The same where the last of `new` holds the program headers.
///
/// Linux before 5.18, and programs that start from their ELF header, look for those at the distance
/// of the first segment. Strip packs a file as tightly as the alignment of its segments allows, so
/// the segment before the table is aligned to more than strip could save.
pub(super) fn place_with_table(
    headers: &[Segment],
    new: &mut [Segment],
    page_size: u64,
) -> Result<()> {
    let first = loads(headers).next().map_or(0, distance);
    let code = main_code(headers).map_or(first, |it| distance(&it).max(first));
    let (others, last) = new.split_at_mut(new.len().saturating_sub(2));
    let end = lay_out(others, file_end(headers), page_size, |load| {
        is_code(load).then_some(code)
    });
    lay_out(last, end, page_size, |_| Some(first));
    ensure!(
        last.iter().all(|load| distance(load) == first),
        "its segments lie so far apart in the file that the program headers cannot follow them"
    );
    let packed: u64 = loads(headers).chain(&*others).map(|it| it.file_size).sum();
    if let Some(before) = last.first_mut() {
        let needed = (before.offset.saturating_sub(packed) + 1).next_power_of_two();
        let possible = 1 << (first | 1 << 62).trailing_zeros();
        before.alignment = before.alignment.max(needed.min(possible));
    }
    Ok(())
}
