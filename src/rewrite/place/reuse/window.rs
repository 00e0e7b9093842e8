//! Chooses the *window*: the stretch of the old code, as free of obstacles as possible, that takes
//! the hot code.

use std::cmp::Reverse;
use std::ops::Range;

use crate::analysis::{Mark, Survey};
use crate::rewrite::plan::{MoveRequest, Selection};

/// Code that stays may take the window's size divided by this, and [`OBSTACLE_BYTES`] more.
const OBSTACLE_SHARE: u64 = 16;
const OBSTACLE_BYTES: u64 = 1024;

/// The indices of the consecutive `ranges` that hold the most bytes, up to `size`, within the
/// allowance for obstacles between them. Of equally good runs, the one with the fewest bytes in
/// between wins. `ranges` are sorted.
pub(super) fn densest(ranges: &[Range<u64>], size: u64) -> Range<usize> {
    let length = |index: usize| ranges[index].end - ranges[index].start;
    let allowance = size / OBSTACLE_SHARE + OBSTACLE_BYTES;
    let (mut first, mut held) = (0, 0);
    let runs = (0..ranges.len()).map(|last| {
        held += length(last);
        let between = |first: usize, held| ranges[last].end - ranges[first].start - held;
        while first < last && (held - length(first) >= size || between(first, held) > allowance) {
            held -= length(first);
            first += 1;
        }
        let cost = (Reverse(held.min(size)), between(first, held));
        (cost, first..last + 1)
    });
    runs.min_by_key(|run| run.0).map_or(0..0, |run| run.1)
}

/// Chooses the functions in one window for rewriting, although the profile never saw them.
///
/// The hot code's size is not known yet, so the window is as large as all that is chosen already.
pub(super) fn clear(survey: &Survey, selection: &mut Selection) {
    let (marks, requests) = (&selection.marks, &mut selection.choices);
    let functions = &survey.input.functions;
    // A function with any of these marks will not be reclaimed, so moving it would free nothing.
    let holds = Mark::ADDRESS_HELD
        | Mark::BODY_NEEDED
        | Mark::LABELS_HELD
        | Mark::UNPATCHED
        | Mark::WRITTEN
        | Mark::POSITION_OBSERVED;
    let (mut size, mut follows_movable) = (0, false);
    let mut movable: Vec<Range<u64>> = Vec::new();
    for id in functions.ids() {
        let (function, request) = (&functions[id], requests[id.index()]);
        if request == MoveRequest::Rewrite {
            // With the most padding that it is likely to get.
            size += u64::from(function.size) + 32;
        }
        let can_move = !matches!(request, MoveRequest::Pin(_)) && !marks.get(id).intersects(holds);
        match movable.last_mut() {
            _ if !can_move => {}
            Some(last) if follows_movable => last.end = function.end(),
            _ => movable.push(function.range()),
        }
        follows_movable = can_move;
    }
    // The window gets an eighth more than the estimate.
    let mut missing = size + size / 8;
    for range in &movable[densest(&movable, missing)] {
        let length = missing.min(range.end - range.start);
        missing -= length;
        for id in functions.overlapping(range.start..range.start + length) {
            if requests[id.index()] == MoveRequest::Leave {
                (survey.units.parts(id))
                    .for_each(|part| requests[part.index()] = MoveRequest::Rewrite);
            }
        }
    }
}

#[test]
fn the_window_spans_small_obstacles_only() {
    let ranges = [0..4000, 9000..12_000, 12_100..15_000, 15_010..18_000];
    assert_eq!(densest(&ranges, 3500), 0..1);
    assert_eq!(densest(&ranges, 5000), 2..4);
    assert_eq!(densest(&ranges, 50_000), 1..4);
    assert_eq!(densest(&[], 1), 0..0);
}
