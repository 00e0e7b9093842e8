//! Decides whether a code address in the output matches its counterpart in the input. It does if it
//! is the point that the map gives for the input's address, or if it is unchanged and the old code
//! there is either intact or jumps to that point.

use rayon::prelude::*;

use super::FileComparison;
use super::findings::{AddressPair, CheckLog, CodePointerUse};
use super::isa::{CheckedCpu, FlowEffect};

impl<C: CheckedCpu> FileComparison<'_, C> {
    /// Checks something at `place` that sends control to `old` in the input and to `new` in the
    /// output. `what` names it in messages.
    #[inline]
    pub(super) fn check_target(
        &self,
        place: AddressPair,
        what: &str,
        old: u64,
        new: u64,
        log: &mut CheckLog,
    ) {
        // Where old code is overwritten with new, a new body may start at its own old address.
        if new == old && !(self.sections.is_reused(old, 1) && self.map.is_point(old, new)) {
            self.reach_old_code(place, what, old, log);
        } else if self.map.is_point(old, new) {
            self.enter_point(old, log);
        } else {
            log.report(place, self.describe_wrong_target(what, old, new));
        }
    }

    #[cold]
    pub(super) fn describe_wrong_target(&self, what: &str, old: u64, new: u64) -> String {
        match self.map.points.at(old).next() {
            Some(point) => format!(
                "{what} leads to {new:#x}, but {old:#x} moved to {:#x}",
                point.output
            ),
            None => format!("{what} leads to {new:#x} in place of {old:#x}"),
        }
    }

    /// Checks an address that the program holds as a value. The program may compare such values, so
    /// each is also recorded for [`check_agreement`].
    pub(super) fn check_pointer(
        &self,
        place: AddressPair,
        what: &str,
        old: u64,
        new: u64,
        log: &mut CheckLog,
    ) {
        log.checked.references += 1;
        let has_moved = self.map.has_point(old);
        if has_moved && (new == old || self.map.is_point(old, new)) {
            log.pointer_uses.push(CodePointerUse {
                target: old,
                value: new,
                place: place.output,
            });
        }
        if has_moved || new != old || self.functions.starts_span(old) {
            self.check_target(place, what, old, new, log);
        } else if self.functions.is_code(old) {
            // The address may be that of data among the code, so the bytes there are not decoded.
            self.check_intact(place, what, old, log);
        }
    }

    /// Notes that control can arrive at the old address `target`.
    pub(super) fn reach_old_code(
        &self,
        place: AddressPair,
        what: &str,
        target: u64,
        log: &mut CheckLog,
    ) {
        if (self.functions.containing(target)).is_some_and(|span| !span.has_stayed())
            && self.forwarding_jump(target).is_none()
            && self.check_intact(place, what, target, log)
        {
            log.reached.push(target);
        }
    }

    pub(super) fn check_intact(
        &self,
        place: AddressPair,
        what: &str,
        target: u64,
        log: &mut CheckLog,
    ) -> bool {
        let is_intact = self.is_unchanged(target, 1);
        if !is_intact {
            let problem = format!("{what} leads to {target:#x}, where the code was overwritten");
            log.report(place, problem);
        }
        is_intact
    }

    pub(super) fn is_unchanged(&self, address: u64, length: usize) -> bool {
        let (old, new) = (&self.input, &self.output);
        let old = old.bytes_from(address).iter().take(length);
        old.eq(new.bytes_from(address).iter().take(length))
            && !self.sections.is_reused(address, length)
    }

    /// The address of the jump that forwards the old entry at `entry` to its new body, if there is
    /// such a jump.
    pub(super) fn forwarding_jump(&self, entry: u64) -> Option<u64> {
        let bytes = self.output.bytes_from(entry);
        let is_marked = self
            .input
            .bytes_from(entry)
            .starts_with(C::INDIRECT_TARGET_MARK);
        let jump = bytes.strip_prefix(if is_marked {
            C::INDIRECT_TARGET_MARK
        } else {
            &[]
        })?;
        let address = entry + (bytes.len() - jump.len()) as u64;
        match C::flow_effect(jump, address) {
            _ if self
                .sections
                .is_reused(entry, (address + C::FAR_JUMP_SIZE - entry) as usize) =>
            {
                None
            }
            (FlowEffect::Jump(new), length)
                if length == C::FAR_JUMP_SIZE && self.map.is_point(entry, new) =>
            {
                Some(address)
            }
            _ => None,
        }
    }
}

/// Requires all pointers to one function to hold the same address, or they would compare unequal.
/// The minority is reported.
pub(super) fn check_agreement(log: &mut CheckLog) {
    let mut pointer_uses = std::mem::take(&mut log.pointer_uses);
    pointer_uses.par_sort_unstable();
    for pointer_uses in pointer_uses.chunk_by(|a, b| a.target == b.target) {
        let sides = || pointer_uses.chunk_by(|a, b| a.value == b.value);
        let Some(most) = sides().max_by_key(|side| side.len()).map(|side| side[0]) else {
            continue;
        };
        for pointer in sides().map(|it| it[0]).filter(|it| it.value != most.value) {
            let place = AddressPair {
                output: pointer.place,
                input: pointer.target,
            };
            let problem = format!(
                "pointers disagree: this one holds {:#x}, and the one at {:#x} holds {:#x}",
                pointer.value, most.place, most.value
            );
            log.report(place, problem);
        }
    }
}
