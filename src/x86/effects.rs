//! What a function's own instructions change, as a compiler that sees its body would know.

use iced_x86::{FlowControl, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::steps::is_write;

/// A bit for each register, by its number in the encoding.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Registers {
    pub(super) general: u16,
    pub(super) vector: u16,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Effects {
    written: Registers,
    stores: bool,
    returns: bool,
    /// It calls something unknown, so its callers count on no more than the ABI promises.
    pub(crate) is_opaque: bool,
}

const RAX: u16 = 1;
const RDX: u16 = 1 << 2;
/// rcx, rsi, rdi and r8 to r11: neither preserved nor results.
const SCRATCH: u16 = 0b1111_1100_0010;

impl Registers {
    fn of(register: Register) -> Self {
        let register = register.full_register();
        let bit = 1u16.checked_shl(register.number() as u32).unwrap_or(0);
        Self {
            general: if register.is_gpr64() { bit } else { 0 },
            vector: if register.is_zmm() { bit } else { 0 },
        }
    }

    fn add(&mut self, other: Self) {
        self.general |= other.general;
        self.vector |= other.vector;
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self {
            general: self.general & !other.general,
            vector: self.vector & !other.vector,
        }
    }

    /// The names of those among them in which a function can return a value.
    pub(crate) fn results(self) -> Vec<&'static str> {
        let all = [
            (self.general & RAX, "rax"),
            (self.general & RDX, "rdx"),
            (self.vector & 1, "xmm0"),
            (self.vector & 2, "xmm1"),
        ];
        all.iter().filter(|it| it.0 != 0).map(|it| it.1).collect()
    }
}

impl Effects {
    /// Adds those of `code`. Its direct calls and jumps are not followed.
    pub(crate) fn add(&mut self, code: &[u8]) {
        let mut factory = InstructionInfoFactory::new();
        for instruction in super::decoder(code, 0) {
            match instruction.flow_control() {
                _ if instruction.is_invalid() => self.is_opaque = true,
                FlowControl::IndirectCall => self.is_opaque = true,
                FlowControl::Return => self.returns = true,
                // A switch, or a tail call that may return anything.
                FlowControl::IndirectBranch => {
                    self.written.general |= RAX | RDX;
                    self.written.vector |= 0b11;
                }
                _ if instruction.mnemonic() == Mnemonic::Syscall => self.written.general |= RAX,
                _ => {}
            }
            let info = factory.info(&instruction);
            for used in info
                .used_registers()
                .iter()
                .filter(|it| is_write(it.access()))
            {
                self.written.add(Registers::of(used.register()));
            }
            self.stores |= (info.used_memory().iter()).any(|it| {
                is_write(it.access()) && !matches!(it.base(), Register::RSP | Register::RBP)
            });
        }
    }

    /// The registers in which a caller may keep values across a call, beyond the ABI's.
    pub(crate) fn spared(&self) -> Option<Registers> {
        let mut written = self.written;
        // With no other result, it may be one that returns its first argument as it is.
        if written.general & RAX == 0 && !self.stores {
            written.vector |= 1;
        }
        (self.returns && !self.is_opaque).then_some(Registers {
            general: !written.general,
            vector: !written.vector,
        })
    }
}

/// The registers in which `code` surely returns a value: it sets them after its last branch, and
/// does not read them again. Compilers compute nothing else that goes unused.
pub(crate) fn sure_results(code: &[u8]) -> Registers {
    let mut factory = InstructionInfoFactory::new();
    let (mut results, mut unread) = (Registers::default(), Registers::default());
    // The register whose new value the flags describe.
    let mut tested = Registers::default();
    for instruction in super::decoder(code, 0) {
        // Inline assembly may leave anything behind.
        let is_tidy = unread.general & SCRATCH == 0 && unread.vector >> 2 == 0;
        if instruction.flow_control() == FlowControl::Return && is_tidy {
            results.add(unread);
        }
        if instruction.flow_control() != FlowControl::Next {
            unread = Registers::default();
            continue;
        } else if instruction.rflags_read() != 0 {
            unread = unread.without(tested);
        }
        if instruction.rflags_modified() != 0 {
            tested = Registers::of(instruction.op0_register());
        }
        let info = factory.info(&instruction);
        for used in info.used_registers() {
            unread = unread.without(Registers::of(used.register()));
        }
        if is_write(info.op0_access())
            && !matches!(
                instruction.mnemonic(),
                Mnemonic::Pop | Mnemonic::Xchg | Mnemonic::Xadd
            )
        {
            unread.add(Registers::of(instruction.op0_register()));
        }
    }
    Registers {
        general: results.general & RDX,
        vector: results.vector & 0b11,
    }
}

/// How far above the stack or frame pointer `code` reaches, with room for the widest operand.
pub(crate) fn stack_reach(code: &[u8]) -> u64 {
    let all = super::decoder(code, 0).into_iter();
    let on_stack = all.filter(|it| matches!(it.memory_base(), Register::RSP | Register::RBP));
    let ends = on_stack.map(|it| (it.memory_displacement64() as i64).max(0) as u64 + 64);
    ends.max().unwrap_or(0)
}

/// No call in `code` has more bytes of arguments on the stack than this.
pub(crate) fn frame_bound(code: &[u8]) -> u64 {
    let growth = super::decoder(code, 0).into_iter().map(|instruction| {
        let amount = match instruction.op1_kind() {
            OpKind::Immediate8to64 | OpKind::Immediate32to64 => instruction.immediate(1) as i64,
            _ => 0,
        };
        match (instruction.mnemonic(), instruction.op0_register()) {
            (Mnemonic::Push, _) => 8,
            (Mnemonic::Sub, Register::RSP) => amount.max(0),
            (Mnemonic::Add, Register::RSP) => (-amount).max(0),
            _ => 0,
        }
    });
    growth.sum::<i64>() as u64
}
