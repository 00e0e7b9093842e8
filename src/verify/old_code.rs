//! The input's own code: what can still run is intact, and what was patched is patched rightly.

use super::Subject;
use super::findings::{Findings, Place};
use super::functions::Stretch;
use super::instructions::Twins;
use super::isa::x86_64::audit::{Sequel, Sweep, TRAP};
use super::sorted::ByteSet;

impl Subject<'_> {
    /// Checks all of a function that stayed, and the patched fields of any other stretch.
    pub(super) fn check_stretch(&self, stretch: &Stretch, findings: &mut Findings) {
        let start = Place::unmoved(stretch.range.start);
        let length = stretch.range.end - stretch.range.start;
        let Some(code) = self.twins(start, length as usize) else {
            return;
        };
        if stretch.has_stayed() {
            self.compare_unwinding(start, length, findings);
        } else if self.first_unexplained(code, true).is_none() {
            return;
        }
        // Zeros pad some sections, and an odd number of them would put decoding out of step.
        let zeros = code.old.iter().take_while(|&&byte| byte == 0).count();
        let mut offset = if stretch.is_function { 0 } else { zeros };
        let mut sweep = Sweep::new(&code.old[offset..], start.input + offset as u64);
        while let Some(size) = sweep.advance() {
            let instruction = code.part(offset, size);
            offset += size;
            if sweep.is_invalid() {
                offset -= size - 1;
                sweep = Sweep::new(&code.old[offset..], start.input + offset as u64);
            } else if stretch.has_stayed() {
                self.check_live(&sweep, instruction, findings);
            } else if instruction.old != instruction.new
                && instruction.differ_only_in(sweep.fields())
                && self.first_unexplained(instruction, false).is_some()
            {
                self.check_patches(&sweep, instruction, findings);
            }
        }
    }

    fn check_patches(&self, sweep: &Sweep, code: Twins, findings: &mut Findings) {
        for field in sweep.fields() {
            let stored = code.part(field.offset, field.width);
            if stored.old != stored.new && stored.new.iter().any(|&byte| byte != TRAP) {
                self.check_field(code, field, findings);
                self.explained.insert_all(stored.place.input, field.width);
            }
        }
    }

    fn check_live(&self, sweep: &Sweep, code: Twins, findings: &mut Findings) {
        findings.checked.instructions += 1;
        let (address, is_changed) = (code.place.input, code.old != code.new);
        let mut relocated = (self.relocated).within(address..address + code.old.len() as u64);
        if self.sections.is_reused(address, code.old.len()) {
            return findings.report(code.place, "old code runs on into new code");
        }
        if is_changed || sweep.is_relative() || relocated.next().is_some() {
            self.check_instruction(sweep, code, findings);
        }
        if is_changed {
            self.explained.insert_all(address, code.old.len());
        }
    }

    /// Follows control through the old bodies that something still leads into.
    pub(super) fn check_reached(&self, visited: &ByteSet, findings: &mut Findings) {
        while let Some(start) = findings.reached.pop() {
            let end = (self.functions.containing(start)).map_or(start, |it| it.range.end);
            let code = self.twins(Place::unmoved(start), (end - start) as usize);
            let Some(code) = code.filter(|_| !visited.contains(start)) else {
                continue;
            };
            let (mut sweep, mut offset) = (Sweep::new(code.old, start), 0);
            while let Some(size) = sweep.advance()
                && !sweep.is_invalid()
                && (offset == 0 || !self.is_forwarded(start + offset as u64))
                && visited.insert(start + offset as u64)
            {
                let instruction = code.part(offset, size);
                self.check_live(&sweep, instruction, findings);
                offset += size;
                match sweep.sequel() {
                    Sequel::Elsewhere => break,
                    // A call that never returns is often the last thing before padding.
                    Sequel::Return | Sequel::Resumption
                        if !self.continues_at(start + offset as u64) =>
                    {
                        break;
                    }
                    Sequel::Next if offset == code.old.len() => {
                        self.reach(instruction.place, "the last instruction", end, findings);
                    }
                    _ => {}
                }
            }
            self.compare_unwinding(code.place, offset as u64, findings);
        }
    }

    fn continues_at(&self, address: u64) -> bool {
        (self.functions.containing(address)).is_some_and(|stretch| {
            stretch.range.start != address && (stretch.is_function || !self.map.has_point(address))
        })
    }

    fn is_forwarded(&self, address: u64) -> bool {
        self.map.has_point(address) && self.forwarding_jump(address).is_some()
    }

    /// The offset of the first changed byte that nothing accounts for.
    pub(super) fn first_unexplained(&self, bytes: Twins, allows_traps: bool) -> Option<usize> {
        let mut offset = bytes.next_difference(0);
        while let Some(&byte) = bytes.new.get(offset) {
            if allows_traps && byte == TRAP {
                offset += (bytes.new[offset..].iter().take_while(|&&it| it == TRAP)).count();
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
