//! Checks the input's code at its old addresses. Whatever can still run must be intact, and every
//! patched operand must name a matching address.

use super::FileComparison;
use super::findings::{AddressPair, CheckLog};
use super::functions::InputCodeSpan;
use super::instructions::PairedBytes;
use super::isa::{CheckedCpu, Continuation, InstructionSweep};
use super::sorted::LoadedByteSet;

impl<C: CheckedCpu> FileComparison<'_, C> {
    /// Checks every instruction of a function that did not move, and only the patched fields of any
    /// other span.
    pub(super) fn check_span(&self, span: &InputCodeSpan, log: &mut CheckLog) {
        let start = AddressPair::unmoved(span.range.start);
        let length = span.range.end - span.range.start;
        let Some(code) = self.paired_bytes(start, length as usize) else {
            return;
        };
        if span.has_stayed() {
            self.compare_unwinding(start, length, log);
        } else if self.first_unexplained(code, true).is_none() {
            return;
        }
        // Zeros pad some sections, and an odd number of them would put decoding out of step.
        let zeros = code.old.iter().take_while(|&&byte| byte == 0).count();
        let mut offset = if span.is_function { 0 } else { zeros };
        let mut sweep = C::sweep(&code.old[offset..], start.input + offset as u64);
        while let Some(size) = sweep.advance() {
            let instruction = code.part(offset, size);
            offset += size;
            if sweep.is_invalid() {
                offset -= size - 1;
                sweep = C::sweep(&code.old[offset..], start.input + offset as u64);
            } else if span.has_stayed() {
                self.check_live(&sweep, instruction, log);
            } else if instruction.old != instruction.new
                && instruction.differ_only_in(sweep.fields())
                && self.first_unexplained(instruction, false).is_some()
            {
                self.check_patches(&sweep, instruction, log);
            }
        }
    }

    fn check_patches(&self, sweep: &C::Sweep<'_>, code: PairedBytes, log: &mut CheckLog) {
        for field in sweep.fields() {
            let stored = code.part(field.offset, field.width);
            if stored.old != stored.new && stored.new.iter().any(|&byte| byte != C::TRAP) {
                self.check_field(code, field, log);
                self.explained.insert_all(stored.place.input, field.width);
            }
        }
    }

    fn check_live(&self, sweep: &C::Sweep<'_>, code: PairedBytes, log: &mut CheckLog) {
        log.checked.instructions += 1;
        let (address, is_changed) = (code.place.input, code.old != code.new);
        let mut relocated = (self.relocated).within(address..address + code.old.len() as u64);
        if self.sections.is_reused(address, code.old.len()) {
            return log.report(code.place, "old code runs on into new code");
        }
        if is_changed || sweep.is_relative() || relocated.next().is_some() {
            self.check_instruction(sweep, code, log);
        }
        if is_changed {
            self.explained.insert_all(address, code.old.len());
        }
    }

    /// Follows control through the old bodies that something still leads into.
    pub(super) fn check_reached(&self, visited: &LoadedByteSet, log: &mut CheckLog) {
        while let Some(start) = log.reached.pop() {
            let end = (self.functions.containing(start)).map_or(start, |it| it.range.end);
            let code = self.paired_bytes(AddressPair::unmoved(start), (end - start) as usize);
            let Some(code) = code.filter(|_| !visited.contains(start)) else {
                continue;
            };
            let (mut sweep, mut offset) = (C::sweep(code.old, start), 0);
            while let Some(size) = sweep.advance()
                && !sweep.is_invalid()
                && (offset == 0 || !self.is_forwarded(start + offset as u64))
                && visited.insert(start + offset as u64)
            {
                let instruction = code.part(offset, size);
                self.check_live(&sweep, instruction, log);
                offset += size;
                match sweep.continuation() {
                    Continuation::Elsewhere => break,
                    // A call that never returns is often the last thing before padding.
                    Continuation::Return | Continuation::Resumption
                        if !self.continues_at(start + offset as u64) =>
                    {
                        break;
                    }
                    Continuation::Next if offset == code.old.len() => {
                        self.reach_old_code(instruction.place, "the last instruction", end, log);
                    }
                    _ => {}
                }
            }
            self.compare_unwinding(code.place, offset as u64, log);
        }
    }

    fn continues_at(&self, address: u64) -> bool {
        (self.functions.containing(address)).is_some_and(|span| {
            span.range.start != address && (span.is_function || !self.map.has_point(address))
        })
    }

    fn is_forwarded(&self, address: u64) -> bool {
        self.map.has_point(address) && self.forwarding_jump(address).is_some()
    }

    /// The offset of the first changed byte that nothing accounts for.
    pub(super) fn first_unexplained(
        &self,
        bytes: PairedBytes,
        allows_traps: bool,
    ) -> Option<usize> {
        let mut offset = bytes.next_difference(0);
        while let Some(&byte) = bytes.new.get(offset) {
            if allows_traps && byte == C::TRAP {
                offset += (bytes.new[offset..].iter().take_while(|&&it| it == C::TRAP)).count();
            } else if self.explained.contains(bytes.place.input + offset as u64) {
                offset += 1;
            } else {
                return Some(offset);
            }
            offset = bytes.next_difference(offset);
        }
        None
    }
}
