//! Compares copied instructions with their originals. Every byte must be the same, except in
//! operand fields, which must name matching addresses.

use relace_linker::Run;

use super::findings::{AddressPair, CheckLog};
use super::isa::{CheckedCpu, Continuation, InstructionSweep, OperandField, OperandMeaning};
use super::map::start_of;
use super::{FileComparison, unsigned};

/// How far apart the two instructions may be with which large-model code computes the address of
/// the GOT.
const GOT_SEQUENCE_REACH: u64 = 256;

/// Equally long ranges of bytes in the input and in the output, such as one instruction and its
/// copy.
#[derive(Clone, Copy)]
pub(super) struct PairedBytes<'a> {
    pub(super) place: AddressPair,
    pub(super) old: &'a [u8],
    pub(super) new: &'a [u8],
}

impl PairedBytes<'_> {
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
    pub(super) fn differ_only_in(&self, fields: impl Iterator<Item = OperandField>) -> bool {
        let free = fields.fold(0u32, |free, it| free | ((1 << it.width) - 1) << it.offset);
        let mut pairs = self.old.iter().zip(self.new).enumerate();
        pairs.all(|(offset, (old, new))| old == new || free >> offset & 1 == 1)
    }
}

impl<'a, C: CheckedCpu> FileComparison<'a, C> {
    /// `None` unless both files store all the bytes.
    #[inline]
    pub(super) fn paired_bytes(
        &self,
        place: AddressPair,
        length: usize,
    ) -> Option<PairedBytes<'a>> {
        Some(PairedBytes {
            place,
            old: self.input.bytes_from(place.input).get(..length)?,
            new: self.output.bytes_from(place.output).get(..length)?,
        })
    }

    pub(super) fn check_run(&self, run: Run, log: &mut CheckLog) {
        let (start, length) = (start_of(&run), run.length as usize);
        let code = self.paired_bytes(start, length);
        let Some(code) = code.filter(|_| self.sections.is_new_code(run.output, length)) else {
            return log.report(start, "the address map names code that is not there");
        };
        let end = start.plus(length as u64);
        let mut relocated = self.relocated.within(start.input..end.input);
        let mut next_relocated = || {
            let field = relocated.next();
            field.map_or(length, |it| (it.place - start.input) as usize)
        };
        let (mut difference, mut relocation) = (code.next_difference(0), next_relocated());
        let mut sweep = C::sweep(code.old, start.input);
        let mut offset = 0;
        while let Some(size) = sweep.advance() {
            let next = offset + size;
            if sweep.is_invalid() {
                let place = start.plus(offset as u64);
                return log.report(place, "the copied bytes are no whole instruction");
            }
            // An unchanged branch into the next instruction moves with that instruction, and its
            // target has no point in the map.
            let is_tied = || difference >= next && C::branches_into_next(&code.old[offset..]);
            if (sweep.is_relative() && !is_tied()) || difference.min(relocation) < next {
                self.check_instruction(&sweep, code.part(offset, size), log);
                if difference < next {
                    difference = code.next_difference(next);
                }
                while relocation < next {
                    relocation = next_relocated();
                }
            }
            log.checked.instructions += 1;
            offset = next;
        }
        self.compare_unwinding(start, length as u64, log);
        // Control goes on past the run unless the last instruction never falls through. A signal
        // handler may resume after a trap, but not if the trap ends its function.
        let is_closed = |continuation| {
            continuation == Continuation::Elsewhere
                || (continuation == Continuation::Resumption && self.ends_in_trap(end))
        };
        if !is_closed(sweep.continuation()) {
            self.follow(end, start.input, log);
        }
    }

    pub(super) fn check_point(&self, point: AddressPair, log: &mut CheckLog) {
        if !self.sections.is_new_code(point.output, 1) || !self.functions.is_code(point.input) {
            return log.report(point, "the address map names code that is not there");
        }
        if let Some(jump) = self.forwarding_jump(point.input) {
            self.explained.insert_all(jump, C::FAR_JUMP_SIZE as usize);
            self.enter_point(point.input, log);
        }
    }

    /// Notes that control can arrive at the point for `old`, which queues the point to be followed.
    /// Points that nothing leads to are not followed, as they merely say which instruction some new
    /// code stands for.
    #[inline]
    pub(super) fn enter_point(&self, old: u64, log: &mut CheckLog) {
        if !self.entered.contains(old) && self.entered.insert(old) {
            log.entered
                .extend(self.map.points.at(old).next().map(start_of));
        }
    }

    pub(super) fn check_entry(&self, point: AddressPair, log: &mut CheckLog) {
        if self
            .input
            .bytes_from(point.input)
            .starts_with(C::INDIRECT_TARGET_MARK)
            && !(self.output.bytes_from(point.output)).starts_with(C::INDIRECT_TARGET_MARK)
        {
            let mark = C::INDIRECT_TARGET_MARK_NAME;
            log.report(point, format!("the block no longer opens with {mark}"));
        }
        self.follow(point, point.input, log);
    }

    /// Compares the instruction that `sweep` decoded last, whose bytes in both files are `code`.
    pub(super) fn check_instruction(
        &self,
        sweep: &C::Sweep<'_>,
        code: PairedBytes,
        log: &mut CheckLog,
    ) {
        if code.differ_only_in(sweep.fields()) {
            sweep
                .fields()
                .for_each(|field| self.check_field(code, field, log));
        } else {
            let (old, new) = (hex::encode(code.old), hex::encode(code.new));
            let origin = code.place.input;
            let problem = format!("the instruction at {origin:#x} is {old}, but this is {new}");
            log.report(code.place, problem);
        }
    }

    #[inline]
    pub(super) fn check_field(&self, code: PairedBytes, field: OperandField, log: &mut CheckLog) {
        let (place, stored) = (code.place, code.part(field.offset, field.width));
        let end = place.plus(code.old.len() as u64);
        let old = C::relative_target(code.old, place.input, field);
        let new = C::relative_target(code.new, place.output, field);
        match field.meaning {
            OperandMeaning::Call | OperandMeaning::Jump => {
                log.checked.branches += 1;
                let is_call = field.meaning == OperandMeaning::Call;
                let new = self.past_veneer(place, is_call, old, new, log);
                self.check_target(place, "the call or jump", old, new, log);
            }
            OperandMeaning::Address if new == old && self.finds_the_got(end.input, old) => {}
            OperandMeaning::Address => self.check_address(place, old, new, log),
            OperandMeaning::Access(size) => self.check_access(place, old, new, size, log),
            OperandMeaning::Number => {
                let (old, new) = (unsigned(stored.old), unsigned(stored.new));
                if let Some(field) = self.relocated.at(stored.place.input).next() {
                    let new = field.target.wrapping_add(new.wrapping_sub(old));
                    self.check_address(place, field.target, new, log);
                } else if old != new && !self.map.is_copy(old, new) {
                    let problem = format!("the operand is {new:#x} in place of {old:#x}");
                    log.report(place, problem);
                }
            }
        }
    }

    /// Large-model code finds the GOT by taking an address in its own function and adding a 64-bit
    /// constant that it loads nearby. The constant does not change, so a copy must still take the
    /// old address, which is not a pointer to code.
    fn finds_the_got(&self, near: u64, address: u64) -> bool {
        let Some(function) = self.functions.containing(near - 1).map(|it| &it.range) else {
            return false;
        };
        let start = near.saturating_sub(GOT_SEQUENCE_REACH).max(function.start);
        let code = (self.input).bytes_in(start..function.end.min(near + GOT_SEQUENCE_REACH));
        let leads_to_got = |number| {
            self.sections
                .got
                .contains(&address.wrapping_add(unsigned(number)))
        };
        function.contains(&address) && code.windows(8).any(leads_to_got)
    }

    fn check_address(&self, place: AddressPair, old: u64, new: u64, log: &mut CheckLog) {
        if new != old && self.map.is_copy(old, new) {
            log.checked.references += 1;
            // If static relocations identify the entries, the rewriter also edits the original of a
            // copied table.
            if self.distances.is_some() && self.may_be_table(old) {
                log.tables.push((old, place.input));
            }
        } else if self.functions.is_code(old) {
            self.check_pointer(place, "the operand", old, new, log);
        } else {
            self.check_access(place, old, new, 0, log);
            if new == old && self.may_be_table(old) {
                log.tables.push((old, place.input));
            }
        }
    }

    fn check_access(&self, place: AddressPair, old: u64, new: u64, size: u16, log: &mut CheckLog) {
        log.checked.references += 1;
        if new != old {
            if !self.map.is_copy(old, new) {
                let problem = format!("the operand leads to {new:#x} in place of {old:#x}");
                log.report(place, problem);
            }
        } else if self.sections.was_unwind_table(old) {
            self.check_empty_frame_list(place, old, log);
        } else if self.sections.was_displaced(old)
            || (self.functions.is_code(old) && !self.is_unchanged(old, size.into()))
        {
            let problem = format!("the operand leads to {old:#x}, whose bytes were overwritten");
            log.report(place, problem);
        }
    }
}
