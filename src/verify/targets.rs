//! Whether an address in the output means what its counterpart in the input did.

use rayon::prelude::*;

use super::Subject;
use super::findings::{Findings, Place, Vote};
use super::isa::x86_64::audit::{self, LANDING_MARK, Link, WIDE_JUMP_SIZE};

impl Subject<'_> {
    /// `what` sends control to `old` in the input, and to `new` in the output.
    #[inline]
    pub(super) fn check_target(
        &self,
        place: Place,
        what: &str,
        old: u64,
        new: u64,
        findings: &mut Findings,
    ) {
        // A new body may start just where its old one did.
        if new == old && !(self.sections.is_reused(old, 1) && self.map.is_point(old, new)) {
            self.reach(place, what, old, findings);
        } else if self.map.is_point(old, new) {
            self.enter(old, findings);
        } else {
            findings.report(place, self.astray(what, old, new));
        }
    }

    #[cold]
    pub(super) fn astray(&self, what: &str, old: u64, new: u64) -> String {
        match self.map.points.at(old).next() {
            Some(point) => format!(
                "{what} leads to {new:#x}, but {old:#x} moved to {:#x}",
                point.output
            ),
            None => format!("{what} leads to {new:#x} in place of {old:#x}"),
        }
    }

    /// An address that the program holds as a value, and so may compare.
    pub(super) fn check_pointer(
        &self,
        place: Place,
        what: &str,
        old: u64,
        new: u64,
        findings: &mut Findings,
    ) {
        findings.checked.references += 1;
        let has_moved = self.map.has_point(old);
        if has_moved && (new == old || self.map.is_point(old, new)) {
            findings.votes.push(Vote {
                target: old,
                value: new,
                place: place.output,
            });
        }
        if has_moved || new != old || self.functions.starts_stretch(old) {
            self.check_target(place, what, old, new, findings);
        } else if self.functions.is_code(old) {
            // It may as well be data among the code, so it is not decoded.
            self.check_intact(place, what, old, findings);
        }
    }

    /// Notes that control can arrive at the old address `target`.
    pub(super) fn reach(&self, place: Place, what: &str, target: u64, findings: &mut Findings) {
        if (self.functions.containing(target)).is_some_and(|stretch| !stretch.has_stayed())
            && self.forwarding_jump(target).is_none()
            && self.check_intact(place, what, target, findings)
        {
            findings.reached.push(target);
        }
    }

    pub(super) fn check_intact(
        &self,
        place: Place,
        what: &str,
        target: u64,
        findings: &mut Findings,
    ) -> bool {
        let is_intact = self.is_unchanged(target, 1);
        if !is_intact {
            let problem = format!("{what} leads to {target:#x}, where the code was overwritten");
            findings.report(place, problem);
        }
        is_intact
    }

    pub(super) fn is_unchanged(&self, address: u64, length: usize) -> bool {
        let (old, new) = (&self.input, &self.output);
        let old = old.bytes_from(address).iter().take(length);
        old.eq(new.bytes_from(address).iter().take(length))
            && !self.sections.is_reused(address, length)
    }

    /// Where the jump lies that sends the old entry at `entry` on to its new body.
    pub(super) fn forwarding_jump(&self, entry: u64) -> Option<u64> {
        let bytes = self.output.bytes_from(entry);
        let is_marked = self.input.bytes_from(entry).starts_with(LANDING_MARK);
        let jump = bytes.strip_prefix(if is_marked { LANDING_MARK } else { &[] })?;
        let address = entry + (bytes.len() - jump.len()) as u64;
        match audit::link(jump, address) {
            _ if self
                .sections
                .is_reused(entry, (address + WIDE_JUMP_SIZE - entry) as usize) =>
            {
                None
            }
            (Link::Jump(new), WIDE_JUMP_SIZE) if self.map.is_point(entry, new) => Some(address),
            _ => None,
        }
    }
}

/// A function with two addresses would compare unequal to itself.
pub(super) fn check_agreement(findings: &mut Findings) {
    let mut votes = std::mem::take(&mut findings.votes);
    votes.par_sort_unstable();
    for votes in votes.chunk_by(|a, b| a.target == b.target) {
        let sides = || votes.chunk_by(|a, b| a.value == b.value);
        let Some(most) = sides().max_by_key(|side| side.len()).map(|side| side[0]) else {
            continue;
        };
        for vote in sides().map(|it| it[0]).filter(|it| it.value != most.value) {
            let place = Place {
                output: vote.place,
                input: vote.target,
            };
            let problem = format!(
                "pointers disagree: this one holds {:#x}, and the one at {:#x} holds {:#x}",
                vote.value, most.place, most.value
            );
            findings.report(place, problem);
        }
    }
}
