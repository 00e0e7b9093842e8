//! Runs a frame's unwind program, giving the rules in force at each address.

use gimli::DwCfa;

use super::{Frame, Frames};
use crate::encoding::{Cursor, Unreadable};

/// The general registers, the return address, and the vector registers that `ms_abi` saves.
const COLUMNS: usize = 33;

/// How to find the canonical frame address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameAddress {
    Register {
        register: u8,
        offset: i64,
    },
    /// An index into [`Rules::spellings`].
    Expression(u16),
}

/// How to recover one register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// Not saved: it still holds the caller's value.
    Unchanged,
    /// Saved at this multiple of the data alignment from the frame address.
    Saved(u16),
    /// Anything else: an index into [`Rules::spellings`].
    Spelt(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct State {
    pub(crate) frame_address: FrameAddress,
    /// An index into [`Rules::registers`].
    pub(crate) registers: u32,
    /// Bytes of pushed arguments, which the unwinder drops on the way to a landing pad.
    pub(crate) arguments_size: u32,
}

/// The unwind rules of one function. A worker keeps one and refills it.
#[derive(Default)]
pub(crate) struct Rules<'data> {
    /// Each state with the address from which it holds, ascending.
    pub(crate) rows: Vec<(u64, State)>,
    pub(crate) registers: Vec<[Rule; COLUMNS]>,
    /// Whole instructions for the rare rules, which are copied rather than understood.
    pub(crate) spellings: Vec<&'data [u8]>,
    pub(crate) data_alignment: i64,
    /// What the common entry sets up.
    pub(crate) initial: Option<State>,
    remembered: Vec<State>,
    /// The last register set belongs to no row yet, so it can change in place.
    registers_are_fresh: bool,
}

impl<'data> Rules<'data> {
    /// Replaces the rules with those of `frame`. Fails if they cannot describe moved code.
    pub(crate) fn load(&mut self, frames: &Frames<'data>, frame: &Frame) -> Result<(), Unreadable> {
        let common = frames.common(frame);
        if common.code_alignment != 1 {
            return Err(Unreadable);
        }
        let program = frames.instructions(frame);
        self.load_programs(
            common.data_alignment,
            common.instructions,
            program,
            frame.address,
        )
    }

    /// The same for the programs of a common entry and of the code at `start`.
    pub(crate) fn load_programs(
        &mut self,
        data_alignment: i64,
        common: &'data [u8],
        program: &'data [u8],
        start: u64,
    ) -> Result<(), Unreadable> {
        if data_alignment == 0 {
            return Err(Unreadable);
        }
        self.rows.clear();
        self.spellings.clear();
        self.remembered.clear();
        self.data_alignment = data_alignment;
        self.initial = None;
        self.registers.clear();
        self.registers.push([Rule::Unchanged; COLUMNS]);
        self.registers_are_fresh = true;
        let frame_address = FrameAddress::Register {
            register: u8::MAX,
            offset: 0,
        };
        let mut state = State {
            frame_address,
            registers: 0,
            arguments_size: 0,
        };
        self.run(common, start, &mut state)?;
        if !self.rows.is_empty() || !self.remembered.is_empty() {
            return Err(Unreadable);
        }
        self.registers_are_fresh = false;
        self.initial = Some(state);
        let address = self.run(program, start, &mut state)?;
        self.rows.push((address, state));
        Ok(())
    }

    /// Whether the code starts with a frame already built, as a split-off part does.
    pub(crate) fn starts_inside_a_frame(&self) -> bool {
        self.rows.first().map(|row| row.1.frame_address) != self.initial.map(|it| it.frame_address)
    }

    /// The index of the row that holds at `address`.
    pub(crate) fn row_at(&self, address: u64) -> usize {
        self.rows
            .partition_point(|row| row.0 <= address)
            .saturating_sub(1)
    }

    fn run(
        &mut self,
        program: &'data [u8],
        mut address: u64,
        state: &mut State,
    ) -> Result<u64, Unreadable> {
        let mut cursor = Cursor::new(program, 0);
        while !cursor.rest().is_empty() {
            let advance = self.step(&mut cursor, state)?;
            if advance > 0 {
                self.rows.push((address, *state));
                self.registers_are_fresh = false;
                address += u64::from(advance);
            }
        }
        Ok(address)
    }

    /// Runs one instruction, and returns how far it advances the address.
    fn step(&mut self, cursor: &mut Cursor<'data>, state: &mut State) -> Result<u32, Unreadable> {
        let start = cursor.rest();
        let byte = cursor.byte()?;
        let (opcode, operand) = if byte >= 0x40 {
            (byte & 0xc0, byte & 0x3f)
        } else {
            (byte, 0)
        };
        match DwCfa(opcode) {
            gimli::DW_CFA_advance_loc => return Ok(operand.into()),
            gimli::DW_CFA_advance_loc1 => return Ok(cursor.byte()?.into()),
            gimli::DW_CFA_advance_loc2 => return Ok(cursor.u16()?.into()),
            gimli::DW_CFA_advance_loc4 => return cursor.u32(),
            gimli::DW_CFA_nop => {}
            gimli::DW_CFA_offset => {
                let rule = match u16::try_from(cursor.unsigned()?) {
                    Ok(slot) => Rule::Saved(slot),
                    Err(_) => Rule::Spelt(self.spell(start, cursor)?),
                };
                self.set(state, operand.into(), rule)?;
            }
            gimli::DW_CFA_restore => self.restore(state, operand.into())?,
            gimli::DW_CFA_restore_extended => self.restore(state, cursor.unsigned()?)?,
            gimli::DW_CFA_remember_state => {
                self.remembered.push(*state);
                self.registers_are_fresh = false;
            }
            gimli::DW_CFA_restore_state => {
                // GCC, which alone tracks the size of arguments, leaves it out of the saved state.
                let arguments_size = state.arguments_size;
                *state = State {
                    arguments_size,
                    ..self.remembered.pop().ok_or(Unreadable)?
                };
                self.registers_are_fresh = false;
            }
            gimli::DW_CFA_GNU_args_size => {
                state.arguments_size = cursor.unsigned()?.try_into().or(Err(Unreadable))?;
            }
            gimli::DW_CFA_def_cfa_expression => {
                skip_expression(cursor)?;
                state.frame_address = FrameAddress::Expression(self.spell(start, cursor)?);
            }
            opcode => {
                if !self.define_frame_address(opcode, cursor, state)? {
                    let register = skip_register_rule(opcode, cursor)?;
                    let rule = Rule::Spelt(self.spell(start, cursor)?);
                    self.set(state, register, rule)?;
                }
            }
        }
        Ok(0)
    }

    /// Returns whether `opcode` is one that sets the frame address's register or offset.
    fn define_frame_address(
        &self,
        opcode: DwCfa,
        cursor: &mut Cursor,
        state: &mut State,
    ) -> Result<bool, Unreadable> {
        let factored = |cursor: &mut Cursor| {
            cursor
                .signed()?
                .checked_mul(self.data_alignment)
                .ok_or(Unreadable)
        };
        let plain = |cursor: &mut Cursor| i64::try_from(cursor.unsigned()?).or(Err(Unreadable));
        let (register, offset) = match opcode {
            gimli::DW_CFA_def_cfa => (Some(cursor.unsigned()?), Some(plain(cursor)?)),
            gimli::DW_CFA_def_cfa_sf => (Some(cursor.unsigned()?), Some(factored(cursor)?)),
            gimli::DW_CFA_def_cfa_register => (Some(cursor.unsigned()?), None),
            gimli::DW_CFA_def_cfa_offset => (None, Some(plain(cursor)?)),
            gimli::DW_CFA_def_cfa_offset_sf => (None, Some(factored(cursor)?)),
            _ => return Ok(false),
        };
        let (old_register, old_offset) = match state.frame_address {
            FrameAddress::Register { register, offset } => (Some(register.into()), Some(offset)),
            FrameAddress::Expression(_) => (None, None),
        };
        let register = register
            .or(old_register)
            .filter(|&it| it < RETURN_ADDRESS)
            .ok_or(Unreadable)?;
        let offset = offset
            .or(old_offset)
            .filter(|it| it.unsigned_abs() < 1 << 48)
            .ok_or(Unreadable)?;
        state.frame_address = FrameAddress::Register {
            register: register as u8,
            offset,
        };
        Ok(true)
    }

    fn restore(&mut self, state: &mut State, register: u64) -> Result<(), Unreadable> {
        let initial = &self.registers[self.initial.ok_or(Unreadable)?.registers as usize];
        self.set(
            state,
            register,
            *initial.get(register as usize).ok_or(Unreadable)?,
        )
    }

    fn set(&mut self, state: &mut State, register: u64, rule: Rule) -> Result<(), Unreadable> {
        if !self.registers_are_fresh {
            self.registers
                .push(self.registers[state.registers as usize]);
            state.registers = self.registers.len() as u32 - 1;
            self.registers_are_fresh = true;
        }
        *self.registers[state.registers as usize]
            .get_mut(register as usize)
            .ok_or(Unreadable)? = rule;
        Ok(())
    }

    /// Keeps the instruction that runs from `start` to the cursor.
    fn spell(&mut self, start: &'data [u8], cursor: &Cursor) -> Result<u16, Unreadable> {
        self.spellings
            .push(&start[..start.len() - cursor.rest().len()]);
        u16::try_from(self.spellings.len() - 1).or(Err(Unreadable))
    }
}

/// The DWARF number of the instruction pointer.
const RETURN_ADDRESS: u64 = 16;

/// Steps over the operands of a rule for one register, and returns the register.
fn skip_register_rule(opcode: DwCfa, cursor: &mut Cursor) -> Result<u64, Unreadable> {
    let register = cursor.unsigned()?;
    match opcode {
        gimli::DW_CFA_undefined | gimli::DW_CFA_same_value => {}
        gimli::DW_CFA_offset_extended
        | gimli::DW_CFA_val_offset
        | gimli::DW_CFA_register
        | gimli::DW_CFA_GNU_negative_offset_extended => drop(cursor.unsigned()?),
        gimli::DW_CFA_offset_extended_sf | gimli::DW_CFA_val_offset_sf => drop(cursor.signed()?),
        gimli::DW_CFA_expression | gimli::DW_CFA_val_expression => skip_expression(cursor)?,
        _ => return Err(Unreadable),
    }
    Ok(register)
}

/// Steps over an expression, unless its value depends on where the code or the table lies.
fn skip_expression(cursor: &mut Cursor) -> Result<(), Unreadable> {
    let length = cursor.unsigned()?;
    let bytes = gimli::EndianSlice::new(cursor.take(length)?.rest(), gimli::LittleEndian);
    let encoding = gimli::Encoding {
        format: gimli::Format::Dwarf32,
        version: 4,
        address_size: 8,
    };
    let mut operations = gimli::Expression(bytes).operations(encoding);
    while let Some(operation) = operations.next()? {
        match operation {
            gimli::Operation::RegisterOffset { register, .. }
            | gimli::Operation::Register { register }
                if u64::from(register.0) == RETURN_ADDRESS =>
            {
                return Err(Unreadable);
            }
            gimli::Operation::Address { .. } => return Err(Unreadable),
            _ => {}
        }
    }
    Ok(())
}
