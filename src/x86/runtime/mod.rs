//! The two routines that an instrumented file gains. They use no library, no thread-local storage
//! and no vector register.

mod recorder;
mod start_up;

use iced_x86::code_asm::{AsmRegister64, CodeAssembler, CodeLabel};
use iced_x86::{BlockEncoderOptions, IcedError};
use relace_linker::{Batch, Edge, EdgeKind, Target};

pub(crate) use self::recorder::{RECORDER_UNWIND, Recorder, recorder};
pub(crate) use self::start_up::{Environment, NAME_LIMIT, StartUp, start_up};

/// An assembler whose code can name link targets.
struct Routine {
    code: CodeAssembler,
    /// The ends of instructions whose last four bytes are the distance to a target.
    fields: Vec<(CodeLabel, Target)>,
}

impl Routine {
    fn new() -> Result<Self, IcedError> {
        Ok(Self {
            code: CodeAssembler::new(64)?,
            fields: Vec::new(),
        })
    }

    fn place(&mut self, label: &mut CodeLabel) -> Result<(), IcedError> {
        self.code.set_label(label)?;
        self.code.zero_bytes()
    }

    /// A label for the next instruction.
    fn here(&mut self) -> Result<CodeLabel, IcedError> {
        let mut label = self.code.create_label();
        self.place(&mut label)?;
        Ok(label)
    }

    fn with_field(&mut self, opcode: &[u8], target: Target) -> Result<(), IcedError> {
        self.code.db(opcode)?;
        self.code.dd(&[0])?;
        let end = self.here()?;
        self.fields.push((end, target));
        Ok(())
    }

    /// `lea TARGET(%rip), REGISTER`
    fn load_address(&mut self, register: AsmRegister64, target: Target) -> Result<(), IcedError> {
        let number = iced_x86::Register::from(register).number() as u8;
        self.with_field(
            &[0x48 | (number >> 3) << 2, 0x8d, (number & 7) << 3 | 5],
            target,
        )
    }

    /// Fills the open block, and returns the offset of `label`.
    fn finish(mut self, batch: &mut Batch, label: CodeLabel) -> Result<u32, IcedError> {
        let result = self
            .code
            .assemble_options(0, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
        batch.extend(&result.inner.code_buffer);
        for (end, target) in &self.fields {
            batch.add_edge(Edge::new(
                result.label_ip(end)? as u32 - 4,
                EdgeKind::Delta32,
                *target,
                -4,
            ));
        }
        Ok(result.label_ip(&label)? as u32)
    }
}
