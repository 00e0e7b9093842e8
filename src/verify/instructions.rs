//! Compares instructions: every byte is the same, but for fields that name the same things.

use relace_linker::Run;

use super::findings::{Findings, Place};
use super::isa::x86_64::audit::{
    Field, LANDING_MARK, Role, Sequel, Sweep, WIDE_JUMP_SIZE, skips_lock_prefix,
};
use super::map::start_of;
use super::{Subject, signed, unsigned};

/// How far apart the two instructions that find the GOT may be.
const ANCHOR_REACH: u64 = 256;

/// One instruction, or the rest of a stretch, in both files.
#[derive(Clone, Copy)]
pub(super) struct Twins<'a> {
    pub(super) place: Place,
    pub(super) old: &'a [u8],
    pub(super) new: &'a [u8],
}

impl Twins<'_> {
    #[inline]
    pub(super) fn part(&self, offset: usize, length: usize) -> Self {
        Self {
            place: self.place.plus(offset as u64),
            old: &self.old[offset..offset + length],
            new: &self.new[offset..offset + length],
        }
    }

    /// The offset of the first difference from `offset` on, or else the length.
    #[inline]
    pub(super) fn next_difference(&self, offset: usize) -> usize {
        let (old, new) = (&self.old[offset..], &self.new[offset..]);
        let words = old.as_chunks::<8>().0.iter().zip(new.as_chunks::<8>().0);
        let same = 8 * words.take_while(|(old, new)| old == new).count();
        let bytes = old[same..].iter().zip(&new[same..]);
        offset + same + bytes.take_while(|(old, new)| old == new).count()
    }

    /// Whether all differences lie in fields.
    #[inline]
    pub(super) fn differ_only_in(&self, fields: impl Iterator<Item = Field>) -> bool {
        let free = fields.fold(0u32, |free, it| free | ((1 << it.width) - 1) << it.offset);
        let mut pairs = self.old.iter().zip(self.new).enumerate();
        pairs.all(|(offset, (old, new))| old == new || free >> offset & 1 == 1)
    }
}

impl<'a> Subject<'a> {
    /// `None` unless both files store all the bytes.
    #[inline]
    pub(super) fn twins(&self, place: Place, length: usize) -> Option<Twins<'a>> {
        Some(Twins {
            place,
            old: self.input.bytes_from(place.input).get(..length)?,
            new: self.output.bytes_from(place.output).get(..length)?,
        })
    }

    pub(super) fn check_run(&self, run: Run, findings: &mut Findings) {
        let (start, length) = (start_of(&run), run.length as usize);
        let code = self.twins(start, length);
        let Some(code) = code.filter(|_| self.sections.is_new_code(run.output, length)) else {
            return findings.report(start, "the address map names code that is not there");
        };
        let end = start.plus(length as u64);
        let mut relocated = self.relocated.within(start.input..end.input);
        let mut next_relocated = || {
            let field = relocated.next();
            field.map_or(length, |it| (it.place - start.input) as usize)
        };
        let (mut difference, mut relocation) = (code.next_difference(0), next_relocated());
        let mut sweep = Sweep::new(code.old, start.input);
        let mut offset = 0;
        while let Some(size) = sweep.advance() {
            let next = offset + size;
            if sweep.is_invalid() {
                let place = start.plus(offset as u64);
                return findings.report(place, "the copied bytes are no whole instruction");
            }
            // Such a branch moves as one with the instruction after it.
            let is_tied = || difference >= next && skips_lock_prefix(&code.old[offset..]);
            if (sweep.is_relative() && !is_tied()) || difference.min(relocation) < next {
                self.check_instruction(&sweep, code.part(offset, size), findings);
                if difference < next {
                    difference = code.next_difference(next);
                }
                while relocation < next {
                    relocation = next_relocated();
                }
            }
            findings.checked.instructions += 1;
            offset = next;
        }
        self.compare_unwinding(start, length as u64, findings);
        // A handler may resume after a trap, but not in the next function.
        let is_closed = |sequel| {
            sequel == Sequel::Elsewhere || (sequel == Sequel::Resumption && self.ends_in_trap(end))
        };
        if !is_closed(sweep.sequel()) {
            self.follow(end, start.input, findings);
        }
    }

    pub(super) fn check_point(&self, point: Place, findings: &mut Findings) {
        if !self.sections.is_new_code(point.output, 1) || !self.functions.is_code(point.input) {
            return findings.report(point, "the address map names code that is not there");
        }
        if let Some(jump) = self.forwarding_jump(point.input) {
            self.explained.insert_all(jump, WIDE_JUMP_SIZE as usize);
            self.enter(point.input, findings);
        }
    }

    /// Notes that control can arrive at the point for `old`. Only such a point must do all that the
    /// input does from there: others merely say which instruction some code stands for.
    #[inline]
    pub(super) fn enter(&self, old: u64, findings: &mut Findings) {
        if !self.entered.contains(old) && self.entered.insert(old) {
            findings
                .entered
                .extend(self.map.points.at(old).next().map(start_of));
        }
    }

    pub(super) fn check_entry(&self, point: Place, findings: &mut Findings) {
        if self.input.bytes_from(point.input).starts_with(LANDING_MARK)
            && !(self.output.bytes_from(point.output)).starts_with(LANDING_MARK)
        {
            findings.report(point, "the block no longer opens with endbr64");
        }
        self.follow(point, point.input, findings);
    }

    /// `code` is the latest instruction of `sweep`.
    pub(super) fn check_instruction(&self, sweep: &Sweep, code: Twins, findings: &mut Findings) {
        if code.differ_only_in(sweep.fields()) {
            sweep
                .fields()
                .for_each(|field| self.check_field(code, field, findings));
        } else {
            let (old, new) = (hex::encode(code.old), hex::encode(code.new));
            let origin = code.place.input;
            let problem = format!("the instruction at {origin:#x} is {old}, but this is {new}");
            findings.report(code.place, problem);
        }
    }

    #[inline]
    pub(super) fn check_field(&self, code: Twins, field: Field, findings: &mut Findings) {
        let (place, stored) = (code.place, code.part(field.offset, field.width));
        let end = place.plus(code.old.len() as u64);
        let old = end.input.wrapping_add(signed(stored.old));
        let new = end.output.wrapping_add(signed(stored.new));
        match field.role {
            Role::Branch => {
                findings.checked.branches += 1;
                self.check_target(place, "the call or jump", old, new, findings);
            }
            Role::Address if new == old && self.finds_the_got(end.input, old) => {}
            Role::Address => self.check_address(place, old, new, findings),
            Role::Access(size) => self.check_access(place, old, new, size, findings),
            Role::Number => {
                let (old, new) = (unsigned(stored.old), unsigned(stored.new));
                if let Some(field) = self.relocated.at(stored.place.input).next() {
                    let new = field.target.wrapping_add(new.wrapping_sub(old));
                    self.check_address(place, field.target, new, findings);
                } else if old != new && !self.map.is_copy(old, new) {
                    let problem = format!("the operand is {new:#x} in place of {old:#x}");
                    findings.report(place, problem);
                }
            }
        }
    }

    /// Large-model code takes an address of its own, and adds a number that it loads nearby to
    /// find the GOT. That address is no pointer, and stays as it was.
    fn finds_the_got(&self, near: u64, address: u64) -> bool {
        let Some(function) = self.functions.containing(near - 1).map(|it| &it.range) else {
            return false;
        };
        let start = near.saturating_sub(ANCHOR_REACH).max(function.start);
        let code = (self.input).bytes_in(start..function.end.min(near + ANCHOR_REACH));
        let leads_to_got = |number| {
            self.sections
                .got
                .contains(&address.wrapping_add(unsigned(number)))
        };
        function.contains(&address) && code.windows(8).any(leads_to_got)
    }

    fn check_address(&self, place: Place, old: u64, new: u64, findings: &mut Findings) {
        if new != old && self.map.is_copy(old, new) {
            findings.checked.references += 1;
            // Where relocations prove its entries, the original is edited as well.
            if self.distances.is_some() && self.may_be_table(old) {
                findings.tables.push((old, place.input));
            }
        } else if self.functions.is_code(old) {
            self.check_pointer(place, "the operand", old, new, findings);
        } else {
            self.check_access(place, old, new, 0, findings);
            if new == old && self.may_be_table(old) {
                findings.tables.push((old, place.input));
            }
        }
    }

    fn check_access(&self, place: Place, old: u64, new: u64, size: u16, findings: &mut Findings) {
        findings.checked.references += 1;
        if new != old {
            if !self.map.is_copy(old, new) {
                let problem = format!("the operand leads to {new:#x} in place of {old:#x}");
                findings.report(place, problem);
            }
        } else if self.sections.was_unwind_table(old) {
            self.check_registered(place, old, findings);
        } else if self.sections.was_displaced(old)
            || (self.functions.is_code(old) && !self.is_unchanged(old, size.into()))
        {
            let problem = format!("the operand leads to {old:#x}, whose bytes were overwritten");
            findings.report(place, problem);
        }
    }
}
