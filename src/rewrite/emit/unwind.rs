//! Writes the unwind program of a fragment, whose code comes from anywhere in a function.

use relace_linker::BlockId;

use super::Span;
use crate::binary::{Cfa, RegisterRule, UnwindRow, UnwindTable};
use crate::isa::Isa;
use crate::support::encoding::{push_signed, push_unsigned};

/// The unwind rules of a routine of our own.
pub(crate) struct RoutineUnwind {
    pub(crate) block: BlockId,
    /// It goes on from the CPU's CIE for routines.
    pub(crate) program: Vec<u8>,
}

/// Appends instructions that give each span the rules of the input code it stands for.
pub(crate) fn write_program(isa: &Isa, rules: &UnwindTable, spans: &[Span], bytes: &mut Vec<u8>) {
    let Some(state) = rules.initial else { return };
    let mut writer = Writer {
        rules,
        bytes,
        state,
        offset: 0,
    };
    let mut row = 0;
    for span in spans {
        let holds = |row: usize| {
            rules.rows[row].0 <= span.input
                && rules
                    .rows
                    .get(row + 1)
                    .is_none_or(|next| span.input < next.0)
        };
        if !holds(row) {
            row = rules.row_at(span.input);
        }
        writer.change(
            span.offset,
            lowered(isa, rules.rows[row].1, span.stack_depth),
        );
        while let Some(&(address, state)) = rules.rows.get(row + 1) {
            if address - span.input >= u64::from(span.copied) {
                break;
            }
            writer.change(span.offset + (address - span.input) as u32, state);
            row += 1;
        }
    }
}

/// The state while inserted code has moved the stack pointer down.
fn lowered(isa: &Isa, mut state: UnwindRow, depth: u16) -> UnwindRow {
    // Should the code fault and throw, its landing pad needs the stack pointer back up.
    state.arguments_size = state.arguments_size.saturating_add(depth.into());
    if let Cfa::Register { register, offset } = &mut state.cfa
        && *register == isa.unwind.stack_pointer
    {
        *offset += i64::from(depth);
    }
    state
}

struct Writer<'a> {
    rules: &'a UnwindTable<'a>,
    bytes: &'a mut Vec<u8>,
    state: UnwindRow,
    offset: u32,
}

impl Writer<'_> {
    #[inline]
    fn change(&mut self, offset: u32, new: UnwindRow) {
        if new != self.state {
            self.write_difference(offset, new);
        }
    }

    fn write_difference(&mut self, offset: u32, new: UnwindRow) {
        let old = std::mem::replace(&mut self.state, new);
        self.advance(offset);
        if new.cfa != old.cfa {
            self.cfa(old.cfa, new.cfa);
        }
        if new.registers != old.registers {
            let pairs = (self.rules.registers_of(old).iter()).zip(self.rules.registers_of(new));
            for (register, (_, &rule)) in (0..).zip(pairs).filter(|(_, (old, new))| old != new) {
                self.register(register, rule);
            }
        }
        if new.arguments_size != old.arguments_size {
            self.bytes.push(gimli::DW_CFA_GNU_args_size.0);
            push_unsigned(self.bytes, new.arguments_size.into());
        }
    }

    fn advance(&mut self, offset: u32) {
        let distance =
            (offset - std::mem::replace(&mut self.offset, offset)) / self.rules.code_alignment;
        let (opcode, width) = match distance {
            0 => return,
            1..0x40 => (gimli::DW_CFA_advance_loc.0 | distance as u8, 0),
            0x40..0x100 => (gimli::DW_CFA_advance_loc1.0, 1),
            0x100..0x1_0000 => (gimli::DW_CFA_advance_loc2.0, 2),
            _ => (gimli::DW_CFA_advance_loc4.0, 4),
        };
        self.bytes.push(opcode);
        self.bytes
            .extend(distance.to_le_bytes().into_iter().take(width));
    }

    fn cfa(&mut self, old: Cfa, new: Cfa) {
        match (old, new) {
            (_, Cfa::Expression(index)) => self.spelling(index),
            (_, Cfa::Register { register, offset }) if offset < 0 => {
                self.bytes.extend([gimli::DW_CFA_def_cfa_sf.0, register]);
                push_signed(self.bytes, offset / self.rules.data_alignment);
            }
            (Cfa::Register { register: old, .. }, Cfa::Register { register, offset })
                if old == register =>
            {
                self.bytes.push(gimli::DW_CFA_def_cfa_offset.0);
                push_unsigned(self.bytes, offset as u64);
            }
            (_, Cfa::Register { register, offset }) => {
                self.bytes.extend([gimli::DW_CFA_def_cfa.0, register]);
                push_unsigned(self.bytes, offset as u64);
            }
        }
    }

    fn register(&mut self, register: u8, rule: RegisterRule) {
        match rule {
            RegisterRule::Saved(slot) => {
                self.bytes.push(gimli::DW_CFA_offset.0 | register);
                push_unsigned(self.bytes, slot.into());
            }
            RegisterRule::Verbatim(index) => self.spelling(index),
            RegisterRule::Unchanged if register >= 0x40 => {
                self.bytes.push(gimli::DW_CFA_restore_extended.0);
                push_unsigned(self.bytes, register.into());
            }
            RegisterRule::Unchanged => self.bytes.push(gimli::DW_CFA_restore.0 | register),
        }
    }

    fn spelling(&mut self, index: u16) {
        self.bytes
            .extend_from_slice(self.rules.verbatim_instructions[usize::from(index)]);
    }
}
