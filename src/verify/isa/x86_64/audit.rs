//! The verifier's view of instructions. It shares no judgement with the rewriter's scan.

use iced_x86::{Code, Decoder, FlowControl, Instruction, Mnemonic, OpKind, Register};

pub(crate) const TRAP: u8 = 0xcc;
/// `endbr64`, which an indirect branch must land on.
pub(crate) const LANDING_MARK: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
pub(crate) const WIDE_JUMP_SIZE: u64 = 5;

/// What a conditional branch tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Test {
    Flags(u8),
    /// `jrcxz`, `loop` or `xbegin`, by the decoder's number for the instruction.
    Other(u16),
}

impl Test {
    pub(crate) const EQUAL: Self = Self::Flags(4);

    pub(crate) fn is_opposite_of(self, other: Self) -> bool {
        matches!((self, other), (Self::Flags(a), Self::Flags(b)) if a ^ b == 1)
    }
}

/// What an instruction means to someone who follows control from block to block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    Jump(u64),
    Branch(Test, u64),
    NoOperation,
    Trap,
    Call(u64),
    /// One that pops only its address.
    Return,
    /// One of those that counters are made of.
    Bookkeeping {
        /// How far it moves the stack pointer down.
        descent: i64,
        /// The address that it stores to.
        store: Option<u64>,
    },
    Other,
}

/// The instruction that `bytes` start with, and its length.
#[inline]
pub(crate) fn link(bytes: &[u8], address: u64) -> (Link, u64) {
    let to = |length: u64, distance: i32| (address + length).wrapping_add_signed(distance.into());
    // Nearly all are these four, and building a decoder costs more than reading them.
    match *bytes {
        [0xeb, near, ..] => (Link::Jump(to(2, (near as i8).into())), 2),
        [0xe9, a, b, c, d, ..] => (Link::Jump(to(5, i32::from_le_bytes([a, b, c, d]))), 5),
        [opcode @ 0x70..=0x7f, near, ..] => {
            let target = to(2, (near as i8).into());
            (Link::Branch(Test::Flags(opcode & 15), target), 2)
        }
        [0x0f, opcode @ 0x80..=0x8f, a, b, c, d, ..] => {
            let target = to(6, i32::from_le_bytes([a, b, c, d]));
            (Link::Branch(Test::Flags(opcode & 15), target), 6)
        }
        _ => {
            let instruction = super::decoder(bytes, address).decode();
            (classify(&instruction), instruction.len() as u64)
        }
    }
}

/// Whether `bytes` start with a branch over just the `lock` of the next instruction.
#[inline]
pub(crate) fn skips_lock_prefix(bytes: &[u8]) -> bool {
    matches!(bytes, [0x70..=0x7f, 1, 0xf0, _, ..])
}

fn classify(instruction: &Instruction) -> Link {
    let target = instruction.near_branch_target();
    if instruction.is_jcc_short_or_near() {
        // The decoder numbers conditions as the CPU does, but from one.
        return Link::Branch(Test::Flags(instruction.condition_code() as u8 - 1), target);
    }
    match instruction.mnemonic() {
        Mnemonic::Nop => Link::NoOperation,
        _ if instruction.code() == Code::Retnq => Link::Return,
        Mnemonic::Int3 => Link::Trap,
        // An undefined weak function has the address zero.
        _ if instruction.is_call_near() => Link::Call(target),
        _ if target == 0 => bookkeeping(instruction).unwrap_or(Link::Other),
        Mnemonic::Jmp => Link::Jump(target),

        _ => Link::Branch(Test::Other(instruction.code() as u16), target),
    }
}

fn bookkeeping(instruction: &Instruction) -> Option<Link> {
    let moves_stack = |descent| Link::Bookkeeping {
        descent,
        store: None,
    };
    let writes_memory = instruction.op0_kind() == OpKind::Memory;
    let writes_stack_pointer = instruction.op0_register().full_register() == Register::RSP;
    match instruction.mnemonic() {
        Mnemonic::Push | Mnemonic::Pushfq => {}
        Mnemonic::Pop | Mnemonic::Popfq if !writes_memory && !writes_stack_pointer => {}
        Mnemonic::Lea if instruction.op0_register() == Register::RSP => {
            let is_step = instruction.memory_base() == Register::RSP
                && instruction.memory_index() == Register::None;
            return is_step.then(|| moves_stack(-(instruction.memory_displacement64() as i64)));
        }
        _ if writes_stack_pointer => return None,
        Mnemonic::Inc | Mnemonic::Add | Mnemonic::Mov if writes_memory => {
            return (instruction.memory_base() == Register::RIP).then(|| Link::Bookkeeping {
                descent: 0,
                store: Some(instruction.memory_displacement64()),
            });
        }
        Mnemonic::Mov | Mnemonic::Lea | Mnemonic::Lahf | Mnemonic::Sahf => {}
        // The overflow flag is saved by `seto`, and restored by an addition.
        Mnemonic::Seto | Mnemonic::Add if instruction.op0_register().is_gpr8() => {}
        _ => return None,
    }
    Some(moves_stack(-i64::from(
        instruction.stack_pointer_increment(),
    )))
}

/// Where execution goes after an instruction, besides any target that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sequel {
    Next,
    /// The next instruction, if the call returns.
    Return,
    /// The next instruction, if a signal handler sends it there.
    Resumption,
    Elsewhere,
    Invalid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The distance to a direct call's or jump's target.
    Branch,
    /// The distance to an address that is taken.
    Address,
    /// The distance to this many bytes that are read or written.
    Access(u16),
    /// A number that is wide enough to be an address.
    Number,
}

/// An operand that may name an address. Distances count from the end of the instruction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Field {
    pub(crate) offset: usize,
    pub(crate) width: usize,
    pub(crate) role: Role,
}

/// Decodes consecutive instructions, and answers questions about the latest.
pub(crate) struct Sweep<'a> {
    decoder: Decoder<'a>,
    instruction: Instruction,
}

impl<'a> Sweep<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8], address: u64) -> Self {
        Self {
            decoder: super::decoder(bytes, address),
            instruction: Instruction::default(),
        }
    }

    /// Decodes the next instruction, and returns its length. `None` at the end of the bytes.
    #[inline]
    pub(crate) fn advance(&mut self) -> Option<usize> {
        self.decoder.can_decode().then(|| {
            self.decoder.decode_out(&mut self.instruction);
            self.instruction.len()
        })
    }

    #[inline]
    pub(crate) fn is_invalid(&self) -> bool {
        self.instruction.is_invalid()
    }

    pub(crate) fn sequel(&self) -> Sequel {
        match self.instruction.flow_control() {
            _ if self.is_invalid() => Sequel::Invalid,
            FlowControl::Return
            | FlowControl::IndirectBranch
            | FlowControl::UnconditionalBranch => Sequel::Elsewhere,
            FlowControl::Interrupt | FlowControl::Exception => Sequel::Resumption,
            FlowControl::Next if self.instruction.code() == Code::Hlt => Sequel::Resumption,
            FlowControl::Next | FlowControl::ConditionalBranch => Sequel::Next,
            _ => Sequel::Return,
        }
    }

    /// Whether its meaning depends on where it lies.
    #[inline]
    pub(crate) fn is_relative(&self) -> bool {
        self.instruction.op0_kind() == OpKind::NearBranch64
            || self.instruction.is_ip_rel_memory_operand()
    }

    pub(crate) fn fields(&self) -> impl Iterator<Item = Field> + use<> {
        let instruction = &self.instruction;
        let offsets = self.decoder.get_constant_offsets(instruction);
        let displacement = Field {
            offset: offsets.displacement_offset(),
            width: offsets.displacement_size(),
            role: match instruction.mnemonic() {
                _ if !instruction.is_ip_rel_memory_operand() => Role::Number,
                Mnemonic::Lea => Role::Address,
                _ => Role::Access(instruction.memory_size().size() as u16),
            },
        };
        let immediate = Field {
            offset: offsets.immediate_offset(),
            width: offsets.immediate_size(),
            role: match instruction.op0_kind() {
                OpKind::NearBranch64 => Role::Branch,
                _ => Role::Number,
            },
        };
        [displacement, immediate]
            .into_iter()
            .filter(|field| field.role != Role::Number || field.width >= 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_does_not_change_what_a_branch_tests() {
        for opcode in 0x70..=0x7f {
            assert_eq!(link(&[0x3e, opcode, 9], 99).0, link(&[opcode, 9], 100).0);
        }
    }

    #[test]
    fn bookkeeping_accounts_for_the_stack_and_for_stores() {
        let step = |descent, store| Link::Bookkeeping { descent, store };
        let cases: [(&[u8], Link); 9] = [
            (&[0x48, 0x8d, 0x64, 0x24, 0x80], step(128, None)),
            (&[0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0], step(-128, None)),
            (&[0x50], step(8, None)),
            (&[0x9d], step(-8, None)),
            (&[0x04, 0x7f], step(0, None)),
            (&[0xf0, 0x48, 0xff, 0x05, 1, 0, 0, 0], step(0, Some(109))),
            // `inc (%rax)`, `mov %rax, %rsp` and `pop %rsp`.
            (&[0x48, 0xff, 0x00], Link::Other),
            (&[0x48, 0x89, 0xc4], Link::Other),
            (&[0x5c], Link::Other),
        ];
        for (bytes, expected) in cases {
            assert_eq!(link(bytes, 100), (expected, bytes.len() as u64));
        }
    }
}
