//! What one instruction does to registers and memory, as far as following a value needs it.
//! Steps are decoded on demand and never kept with a body.

/// A general register, whatever part of it an instruction names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Register(pub(crate) u8);

/// `base + index * scale + displacement`. An address relative to the instruction has no base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Memory {
    pub(crate) base: Option<Register>,
    pub(crate) index: Option<Register>,
    pub(crate) scale: u8,
    pub(crate) displacement: u64,
}

impl Memory {
    /// Whether the displacement is the whole address.
    pub(crate) fn is_absolute(&self) -> bool {
        self.base.is_none() && self.index.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operand {
    Register(Register),
    Memory(Memory),
    Constant(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Reads `width` bytes and extends them to fill `to`.
    Copy {
        to: Operand,
        from: Operand,
        width: u8,
        signed: bool,
    },
    /// Copies a whole register, or leaves `to` as it is.
    Select {
        to: Register,
        from: Operand,
    },
    /// Adds whole registers or words.
    Add {
        to: Register,
        left: Operand,
        right: Operand,
    },
    Jump(Operand),
    /// With its target, if that is direct.
    Call(Option<u64>),
    /// Compares with this number or masks with it, as a bounds check does.
    Limit(u64),
    /// Any other arithmetic or logic.
    Compute,

    Other,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) address: u64,
    /// A bit for each register that it may change.
    pub(crate) written: u64,
    pub(crate) read: u64,
    /// The memory that it may read.
    pub(crate) loaded: Option<Memory>,
    /// The memory that it may change.
    pub(crate) stored: Option<Memory>,
    pub(crate) operation: Operation,
}

impl Step {
    pub(crate) fn reads(&self, location: Operand) -> bool {
        match location {
            Operand::Register(register) => self.read >> register.0 & 1 != 0,
            Operand::Memory(memory) => self.loaded == Some(memory),
            Operand::Constant(_) => false,
        }
    }

    pub(crate) fn changes(&self, location: Operand) -> bool {
        match location {
            Operand::Register(register) => self.written >> register.0 & 1 != 0,
            Operand::Memory(memory) => self.stored == Some(memory),
            Operand::Constant(_) => false,
        }
    }
}
