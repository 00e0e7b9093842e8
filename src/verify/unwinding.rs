//! Compares what an unwinder learns about a stretch of code in each file.

use super::Subject;
use super::call_sites::Handling;
use super::findings::{Findings, Place};
use super::frames::Change;
use super::sorted::Sorted;

/// Visits each part of `length` bytes over which neither side changes, until `visit` objects.
#[inline]
fn side_by_side<T: Copy + Default>(
    [old, new]: [&Sorted<Change<T>>; 2],
    start: Place,
    length: u64,
    mut visit: impl FnMut(Place, T, T) -> bool,
) {
    let mut sides = [(old, start.input), (new, start.output)].map(|(list, origin)| {
        let (current, later) = list.around(origin);
        let value = current.map(|it| it.value).unwrap_or_default();
        (value, later, origin)
    });
    let mut offset = 0;
    while offset < length && visit(start.plus(offset), sides[0].0, sides[1].0) {
        let [first, second] =
            sides.map(|(_, later, origin)| later.first().map_or(length, |it| it.address - origin));
        offset = first.min(second);
        for (value, later, origin) in &mut sides {
            while let [change, rest @ ..] = later
                && change.address - *origin == offset
            {
                (*value, *later) = (change.value, rest);
            }
        }
    }
}

impl Subject<'_> {
    /// For code that can run: a copy, or old code where it lies.
    pub(super) fn compare_unwinding(&self, start: Place, length: u64, findings: &mut Findings) {
        let (before, after) = (&self.old_unwinding, &self.new_unwinding);
        let rules = [&before.rules, &after.rules];
        side_by_side(rules, start, length, |place, old, new| {
            findings.checked.unwind_rows += 1;
            let agree = new.stand_for(old, 0);
            if !agree {
                let problem = format!("the unwind rules differ from those at {:#x}", place.input);
                findings.report(place, problem);
            }
            agree
        });
        let handling = [&before.handling, &after.handling];
        side_by_side(handling, start, length, |place, old, new| {
            self.compare_handling(place, old, new, findings);
            true
        });
    }

    fn compare_handling(
        &self,
        place: Place,
        old: Handling,
        new: Handling,
        findings: &mut Findings,
    ) {
        match (old, new) {
            (
                Handling::Lands { pad, actions },
                Handling::Lands {
                    pad: new_pad,
                    actions: new_actions,
                },
            ) => {
                findings.checked.landing_pads += 1;
                self.check_target(place, "the landing pad", pad, new_pad, findings);
                if actions != new_actions {
                    findings.report(place, "the call site catches other types of exception");
                }
            }
            (Handling::Unreadable, _) => {}
            _ if old == new => {}
            _ => {
                let (old, new) = (describe(old), describe(new));
                findings.report(place, format!("the call site has {new} in place of {old}"));
            }
        }
    }
}

fn describe(handling: Handling) -> &'static str {
    match handling {
        Handling::NoTable => "no exception table",
        Handling::Unlisted => "no record",
        Handling::Passes => "a record with no landing pad",
        Handling::Lands { .. } => "a landing pad",
        Handling::Unreadable => "a damaged exception table",
    }
}
