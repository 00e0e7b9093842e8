//! Looks through veneers, which the linker adds for branches that cannot reach their targets.
//!
//! A veneer is a lone jump that lies in new code, between fragments. It stands for nothing in the
//! input, and any number of direct calls, jumps and conditional branches may share it:
//!
//! ```text
//! input              output
//! f:  call g         f:           call __g_veneer
//!                    __g_veneer:  jmp  g
//! ```
//!
//! A jump changes nothing but the program counter, so a branch to a veneer is right if a branch to
//! the veneer's target would be. But a signal can arrive while the veneer runs, so the veneer needs
//! an FDE that describes the stack as the branch leaves it. The verifier recognises a veneer by its
//! shape: one jump with an FDE of its own, which has one row and no LSDA. Its symbol is not read.
//! Pointers, table entries, landing pads and old code must not lead to a veneer in place of their
//! target.

use super::FileComparison;
use super::eh_frame::UnwindRowDigest;
use super::findings::{AddressPair, CheckLog};
use super::isa::{CheckedCpu, FlowEffect};

pub(super) const MISDESCRIBED_VENEER: &str = "the veneer's unwind rules do not hold at its target";

impl<C: CheckedCpu> FileComparison<'_, C> {
    /// Where the veneer at the output's `address` leads, or `None` if there is no veneer.
    #[inline]
    pub(super) fn veneer_target(&self, address: u64) -> Option<u64> {
        let has_shape = self
            .sections
            .is_new_code(address, C::FAR_JUMP_SIZE as usize)
            && self.new_unwinding.has_veneer_fde::<C>(address);
        has_shape.then_some(())?;
        match C::flow_effect(self.output.bytes_from(address), address) {
            (FlowEffect::Jump(target), length) if length == C::FAR_JUMP_SIZE => Some(target),
            _ => None,
        }
    }

    /// Takes a direct call or jump at `branch`, which leads to `old` in the input and to `new` in
    /// the output. If `new` is a veneer, checks its unwind row and returns its target, and
    /// otherwise returns `new`. The caller must still check that the result stands for `old`.
    #[inline]
    pub(super) fn past_veneer(
        &self,
        branch: AddressPair,
        is_call: bool,
        old: u64,
        new: u64,
        log: &mut CheckLog,
    ) -> u64 {
        // A function that is only a tail call looks like a veneer, but is a target in its own right.
        if self.map.is_point(old, new) || !self.sections.is_new_code(branch.output, 1) {
            return new;
        }
        let Some(target) = self.veneer_target(new) else {
            return new;
        };
        let is_described = match is_call {
            true => self.has_entry_rules(new),
            false => self.is_described_jump_veneer(new, &[branch.input, old]),
        };
        if !is_described {
            log.report(
                AddressPair {
                    output: new,
                    ..branch
                },
                MISDESCRIBED_VENEER,
            );
        }
        target
    }

    /// Whether the output's unwind rules at `address` are those that hold just after a call.
    pub(super) fn has_entry_rules(&self, address: u64) -> bool {
        self.new_unwinding.frame_rules_at(address) == UnwindRowDigest::at_entry::<C>()
    }

    /// Whether `veneer` is a veneer whose unwind row is right for a jump that passes through it.
    /// `path` holds the input's addresses that control passes meanwhile, all with the same stack.
    pub(super) fn is_described_jump_veneer(&self, veneer: u64, path: &[u64]) -> bool {
        let Some(target) = self.veneer_target(veneer) else {
            return false;
        };
        let [rules, at_target] = [veneer, target].map(|it| self.new_unwinding.frame_rules_at(it));
        let holds_at = |&old: &u64| rules.agrees_with(self.old_unwinding.frame_rules_at(old), 0);
        if path.iter().any(holds_at) {
            true
        } else if !self.sections.is_new_code(target, 1) && !self.functions.is_code(target) {
            // This is a tail call to a PLT entry, whose own rules may depend on the program counter.
            self.has_entry_rules(veneer)
        } else if at_target == UnwindRowDigest::default() {
            // The target has no FDE, so its rules are known only if a function starts there.
            self.has_entry_rules(veneer) && path.iter().any(|&it| self.functions.starts_span(it))
        } else {
            // The target's rules are checked where the target is. Veneers must not vouch for each
            // other, as a loop of them would then pass with any rules.
            rules == at_target && self.veneer_target(target).is_none()
        }
    }
}
