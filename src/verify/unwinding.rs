//! Compares what an unwinder learns about a range of code in each file: the rules that restore the
//! frame, and where an exception lands.

use super::FileComparison;
use super::eh_frame::ValueChange;
use super::findings::{AddressPair, CheckLog};
use super::isa::CheckedCpu;
use super::lsda::ThrowOutcome;
use super::sorted::AddressOrdered;

/// Visits each part of the `length` bytes at `start` over which neither list changes, until `visit`
/// returns false.
#[inline]
fn side_by_side<T: Copy + Default>(
    [old, new]: [&AddressOrdered<ValueChange<T>>; 2],
    start: AddressPair,
    length: u64,
    mut visit: impl FnMut(AddressPair, T, T) -> bool,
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

impl<C: CheckedCpu> FileComparison<'_, C> {
    /// Compares the unwind rules and call sites of code that can run, whether it is a copy or old
    /// code that is still in its place.
    pub(super) fn compare_unwinding(&self, start: AddressPair, length: u64, log: &mut CheckLog) {
        let (before, after) = (&self.old_unwinding, &self.new_unwinding);
        let rules = [&before.rules, &after.rules];
        side_by_side(rules, start, length, |place, old, new| {
            log.checked.unwind_rows += 1;
            let agree = new.agrees_with(old, 0);
            if !agree {
                let problem = format!("the unwind rules differ from those at {:#x}", place.input);
                log.report(place, problem);
            }
            agree
        });
        let throw_outcomes = [&before.throw_outcomes, &after.throw_outcomes];
        side_by_side(throw_outcomes, start, length, |place, old, new| {
            self.compare_throw_outcomes(place, old, new, log);
            true
        });
    }

    fn compare_throw_outcomes(
        &self,
        place: AddressPair,
        old: ThrowOutcome,
        new: ThrowOutcome,
        log: &mut CheckLog,
    ) {
        match (old, new) {
            (
                ThrowOutcome::Lands { pad, actions },
                ThrowOutcome::Lands {
                    pad: new_pad,
                    actions: new_actions,
                },
            ) => {
                log.checked.landing_pads += 1;
                self.check_target(place, "the landing pad", pad, new_pad, log);
                if actions != new_actions {
                    log.report(place, "the call site catches other types of exception");
                }
            }
            (ThrowOutcome::Unreadable, _) => {}
            _ if old == new => {}
            _ => {
                let (old, new) = (describe(old), describe(new));
                log.report(place, format!("the call site has {new} in place of {old}"));
            }
        }
    }
}

fn describe(outcome: ThrowOutcome) -> &'static str {
    match outcome {
        ThrowOutcome::NoTable => "no exception table",
        ThrowOutcome::Unlisted => "no record",
        ThrowOutcome::Passes => "a record with no landing pad",
        ThrowOutcome::Lands { .. } => "a landing pad",
        ThrowOutcome::Unreadable => "a damaged exception table",
    }
}
