//! Lowers instructions to [`MicroOp`]s, for the analyses that run code forwards to follow an
//! address or to bound a jump table's index.
//!
//! Only the instructions that compilers use to move, offset and compare pointers and indices are
//! lowered exactly. A memory operand that is computed on passes through a scratch register, and a
//! write to a 32-bit register is followed by the zero extension that the CPU implies:
//!
//! ```text
//! addq $4, 8(%rsp)      Load scratch <- 8(rsp);  Add scratch, 4;  Store 8(rsp) <- scratch
//! sub  %ecx, %eax       Subtract rax, rcx;  Copy rax <- rax, 4 bytes wide
//! pop  %rbx             Load rbx <- (rsp);  Add rsp, 8
//! ```
//!
//! Every other instruction is lowered roughly, from what iced-x86 knows of it: a
//! [`MicroOp::Access`] for each memory operand, and a [`MicroOp::Other`] with the registers that it
//! reads and writes. A value that passes through such an instruction is lost, but the analysis
//! learns that it was used or overwritten.
//!
//! The numbers of [`Register`]s are 0 to 15 for the general registers, 16 to 47 for the halves of
//! xmm0 to xmm15, and 48 for the scratch register.

use iced_x86::{
    Decoder, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
};

use super::abi::{FRAME_POINTER, RETURN_VALUE, STACK_POINTER};
use super::decoder;
use super::operands::{general_register, is_conditional_move, is_write, memory_operand};
use crate::ir::{Condition, Memory, MicroOp, Register, Scalar};
use crate::isa::{Lowered, Lowerer, Lowering};

/// From this number on, each of xmm0 to xmm15 is two registers, one for each 64-bit word. They are
/// tracked because compilers use them to store two neighbouring pointers at once.
const FIRST_VECTOR_WORD: u8 = 16;
/// Holds a memory operand while an instruction works on it.
const SCRATCH: Register = Register(48);

/// Lowers consecutive instructions.
struct X86Lowering<'a> {
    decoder: Decoder<'a>,
    instruction: Instruction,
    lowerer: &'a mut X86Lowerer,
}

/// The scratch space of [`X86Lowering`].
pub(super) struct X86Lowerer {
    info_factory: InstructionInfoFactory,
    ops: Vec<MicroOp>,
}

impl Default for X86Lowerer {
    fn default() -> Self {
        Self {
            info_factory: InstructionInfoFactory::new(),
            ops: Vec::new(),
        }
    }
}

impl Lowering for X86Lowering<'_> {
    fn advance(&mut self) -> Option<Lowered<'_>> {
        self.decoder.can_decode().then_some(())?;
        self.decoder.decode_out(&mut self.instruction);
        let instruction = &self.instruction;
        self.lowerer.ops.clear();
        if self.lowerer.lower_exactly(instruction).is_none() {
            self.lowerer.ops.clear();
            self.lowerer.lower_roughly(instruction);
        }
        Some(Lowered {
            address: instruction.ip(),
            end: instruction.next_ip(),
            sets_flags: instruction.rflags_modified() != 0,
            ops: &mut self.lowerer.ops,
        })
    }
}

impl Lowerer for X86Lowerer {
    fn start<'a>(&'a mut self, bytes: &'a [u8], address: u64) -> Box<dyn Lowering + 'a> {
        Box::new(X86Lowering {
            decoder: decoder(bytes, address),
            instruction: Instruction::default(),
            lowerer: self,
        })
    }
}

impl X86Lowerer {
    /// Returns `None` if the instruction has no exact description. The caller must then discard any
    /// micro-operations that were appended.
    fn lower_exactly(&mut self, instruction: &Instruction) -> Option<()> {
        use Mnemonic::*;
        match instruction.mnemonic() {
            Test if instruction.op0_kind() == OpKind::Memory => {
                self.read(instruction, 0);
            }
            Nop | Endbr64 | Test => {}
            Mov | Movzx => self.lower_move(instruction, false)?,
            Movsx | Movsxd => self.lower_move(instruction, true)?,
            Cdqe => self.ops.push(MicroOp::SignExtend {
                register: RETURN_VALUE,
                width: 4,
            }),
            Lea => {
                let (to, memory) = (
                    whole_register(instruction.op0_register())?,
                    memory_operand(instruction)?,
                );
                self.ops.push(MicroOp::Address { to, memory });
                self.zero_extend(to, width_of(instruction, 0));
            }
            Add | Sub | Inc | Dec | And | Or => self.lower_arithmetic(instruction)?,
            Cmp => {
                let (left, right) = (self.read(instruction, 0)?, self.read(instruction, 1)?);
                let Scalar::Register(left) = left else {
                    return None;
                };
                let width = width_of(instruction, 0);
                self.ops.push(MicroOp::Compare { left, right, width });
            }
            Push if instruction.stack_pointer_increment() == -8 => {
                let from = self.read(instruction, 0)?;
                self.move_stack(-8);
                let (memory, width) = (TOP_OF_STACK, 8);
                self.ops.push(MicroOp::Store {
                    memory,
                    from,
                    width,
                });
            }
            Pop => self.pop(whole_register(instruction.op0_register())?),
            Ret => self.ops.push(MicroOp::Return),
            Leave => {
                self.copy(STACK_POINTER, Scalar::Register(FRAME_POINTER), 8);
                self.pop(FRAME_POINTER);
            }
            Xchg => {
                let first = whole_register(instruction.op0_register())?;
                let second = whole_register(instruction.op1_register())?;
                let width = width_of(instruction, 0);
                for (to, from) in [(SCRATCH, first), (first, second), (second, SCRATCH)] {
                    self.copy(to, Scalar::Register(from), width);
                }
            }
            Call | Jmp => {
                let target = match instruction.op0_kind() {
                    OpKind::NearBranch64 => Scalar::Constant(instruction.near_branch64()),
                    _ => self.read(instruction, 0)?,
                };
                self.ops.push(match instruction.mnemonic() {
                    Call => MicroOp::Call(target),
                    _ => MicroOp::Jump(target),
                });
            }
            Movq | Vmovq | Movaps | Movups | Movdqa | Movdqu | Vmovaps | Vmovups | Vmovdqa
            | Vmovdqu | Movhps | Punpcklqdq | Movlhps | Pinsrq | Vpinsrq => {
                self.lower_vector_move(instruction)?
            }
            mnemonic if is_conditional_move(mnemonic) => {
                let to = whole_register(instruction.op0_register())?;
                let Scalar::Register(from) = self.read(instruction, 1)? else {
                    return None;
                };
                self.ops.push(MicroOp::Select { to, from });
                self.zero_extend(to, width_of(instruction, 0));
            }
            _ if instruction.is_jcc_short_or_near() => self.ops.push(MicroOp::Branch {
                target: instruction.near_branch64(),
                // The decoder numbers conditions as the CPU does, but from one.
                condition: Some(Condition(instruction.condition_code() as u8 - 1)),
            }),
            _ => return None,
        }
        Some(())
    }

    /// Says only which memory and registers an instruction reads and writes, and where control
    /// goes.
    fn lower_roughly(&mut self, instruction: &Instruction) {
        let info = self.info_factory.info(instruction);
        let is_repeated = instruction.is_string_instruction();
        // The registers that form an address do not count as inputs of the computation.
        let mut addressing = 0;
        for used in info.used_memory() {
            let (base, index) = (
                general_register(used.base()),
                general_register(used.index()),
            );
            addressing |= base
                .into_iter()
                .chain(index)
                .map(Register::bit)
                .sum::<u64>();
            let width = used.memory_size().size().try_into().unwrap_or(0);
            self.ops.push(MicroOp::Access {
                memory: Memory {
                    base,
                    index,
                    scale: used.scale() as u8,
                    displacement: used.displacement(),
                },
                width: if is_repeated { 0 } else { width },
                writes: is_write(used.access()),
            });
        }
        let (mut read, mut written) = (0, 0);
        for used in info.used_registers() {
            let set = match (
                general_register(used.register()),
                vector_words(used.register()),
            ) {
                (Some(register), _) => register.bit(),
                (_, Some([low, high])) => low.bit() | high.bit(),
                _ => 0,
            };
            read |= if used.access() == OpAccess::Write {
                0
            } else {
                set
            };
            written |= if is_write(used.access()) { set } else { 0 };
        }
        // These move or compare a value without computing anything from it.
        let only_moves = matches!(
            instruction.mnemonic(),
            Mnemonic::Mov | Mnemonic::Xchg | Mnemonic::Cmpxchg | Mnemonic::Vpbroadcastq
        );
        let general_registers = (1 << FIRST_VECTOR_WORD) - 1;
        let read = if only_moves {
            0
        } else {
            read & general_registers & !addressing
        };
        // Ordinary calls are lowered exactly, so this is a system call. The kernel leaves its
        // result in rax, and may have written any memory.
        if instruction.flow_control() == FlowControl::Call {
            written |= RETURN_VALUE.bit();
            let memory = Memory {
                base: None,
                ..TOP_OF_STACK
            };
            self.ops.push(MicroOp::Access {
                memory,
                width: 0,
                writes: true,
            });
        }
        let fills_with_zeros = instruction.op0_register().is_gpr32()
            && matches!(info.op0_access(), OpAccess::Write | OpAccess::ReadWrite);
        self.ops.push(MicroOp::Other { read, written });
        if let Some(register) =
            general_register(instruction.op0_register()).filter(|_| fills_with_zeros)
        {
            self.zero_extend(register, 4);
        }
        self.ops.extend(match instruction.flow_control() {
            FlowControl::Return => Some(MicroOp::Return),
            FlowControl::ConditionalBranch => Some(MicroOp::Branch {
                target: instruction.near_branch64(),
                condition: None,
            }),
            FlowControl::IndirectCall => Some(MicroOp::Call(Scalar::Register(SCRATCH))),
            FlowControl::Next | FlowControl::Call | FlowControl::XbeginXabortXend => None,
            _ => Some(MicroOp::Stop),
        });
    }

    fn lower_move(&mut self, instruction: &Instruction, is_signed: bool) -> Option<()> {
        let width = width_of(instruction, 0).min(width_of(instruction, 1));
        if instruction.op0_kind() == OpKind::Memory {
            let (memory, from) = (memory_operand(instruction)?, self.read(instruction, 1)?);
            self.ops.push(MicroOp::Store {
                memory,
                from,
                width,
            });
            return Some(());
        }
        let to = whole_register(instruction.op0_register())?;
        if instruction.op1_kind() == OpKind::Memory {
            let memory = memory_operand(instruction)?;
            self.ops.push(MicroOp::Load { to, memory, width });
        } else {
            let from = self.read(instruction, 1)?;
            self.copy(to, from, width);
        }
        if is_signed {
            self.ops.push(MicroOp::SignExtend {
                register: to,
                width,
            });
            self.zero_extend(to, width_of(instruction, 0));
        }
        Some(())
    }

    /// Lowers `add`, `sub`, `inc` and `dec`, `and` with a constant, and `or` with a small constant.
    fn lower_arithmetic(&mut self, instruction: &Instruction) -> Option<()> {
        let width = width_of(instruction, 0);
        let Scalar::Register(to) = self.read(instruction, 0).filter(|_| width >= 4)? else {
            return None;
        };
        let op = match instruction.mnemonic() {
            Mnemonic::Inc | Mnemonic::Dec => {
                let step: i64 = if instruction.mnemonic() == Mnemonic::Inc {
                    1
                } else {
                    -1
                };
                let from = Scalar::Constant(step as u64);
                MicroOp::Add { to, from }
            }
            mnemonic => match (mnemonic, self.read(instruction, 1)?) {
                (Mnemonic::Add, from) => MicroOp::Add { to, from },
                (Mnemonic::Sub, from) => MicroOp::Subtract { to, from, width },
                (Mnemonic::And, Scalar::Constant(mask)) => MicroOp::Mask { to, mask },
                // `lock or $0, (%rsp)` is a fence.
                (_, Scalar::Constant(0)) => return Some(()),
                (_, Scalar::Constant(1..256)) => MicroOp::Tag(to),
                _ => return None,
            },
        };
        self.ops.push(op);
        if to == SCRATCH {
            self.ops.push(MicroOp::Store {
                memory: memory_operand(instruction)?,
                from: Scalar::Register(to),
                width,
            });
        } else {
            self.zero_extend(to, width);
        }
        Some(())
    }

    /// Moves whole words into, out of and between the registers xmm0 to xmm15.
    fn lower_vector_move(&mut self, instruction: &Instruction) -> Option<()> {
        use Mnemonic::*;
        // Where the low (0) or high (1) word of an operand lies.
        let word = |operand: u32, number: u64| match instruction.op_kind(operand) {
            OpKind::Memory => memory_operand(instruction).map(|memory| {
                let displacement = memory.displacement.wrapping_add(8 * number);
                WordLocation::Memory(Memory {
                    displacement,
                    ..memory
                })
            }),
            _ => {
                let register = instruction.op_register(operand);
                let of_vector = vector_words(register).filter(|_| register.is_xmm());
                let of_vector = of_vector.map(|words| words[number as usize]);
                of_vector
                    .or(whole_register(register))
                    .map(WordLocation::Register)
            }
        };
        let is_store = instruction.op0_kind() == OpKind::Memory;
        // Each move is the word of the destination to fill, then the source operand and the word of
        // it to take.
        let moves: &[(u64, u32, u64)] = match instruction.mnemonic() {
            Movq | Vmovq => &[(0, 1, 0)],
            Movhps if is_store => &[(0, 1, 1)],
            Movhps | Punpcklqdq | Movlhps => &[(1, 1, 0)],
            Pinsrq if instruction.immediate8() == 1 => &[(1, 1, 0)],
            Vpinsrq if instruction.immediate8() == 1 => &[(0, 1, 0), (1, 2, 0)],
            Pinsrq | Vpinsrq => return None,
            _ => &[(0, 1, 0), (1, 1, 1)],
        };
        for &(to, operand, from) in moves {
            let width = 8;
            self.ops.push(match (word(0, to)?, word(operand, from)?) {
                (WordLocation::Register(to), WordLocation::Memory(memory)) => {
                    MicroOp::Load { to, memory, width }
                }
                (WordLocation::Register(to), WordLocation::Register(from)) => {
                    let from = Scalar::Register(from);
                    MicroOp::Copy { to, from, width }
                }
                (WordLocation::Memory(memory), WordLocation::Register(from)) => MicroOp::Store {
                    memory,
                    from: Scalar::Register(from),
                    width,
                },
                _ => return None,
            });
        }
        Some(())
    }

    /// Returns the value of an operand. A memory operand is first loaded into the scratch register.
    fn read(&mut self, instruction: &Instruction, operand: u32) -> Option<Scalar> {
        Some(match instruction.op_kind(operand) {
            OpKind::Register => {
                use iced_x86::Register::{AH, BH, CH, DH};
                let register = instruction.op_register(operand);
                Scalar::Register(
                    general_register(register)
                        .filter(|_| !matches!(register, AH | BH | CH | DH))?,
                )
            }
            OpKind::Memory => {
                self.ops.push(MicroOp::Load {
                    to: SCRATCH,
                    memory: memory_operand(instruction)?,
                    width: width_of(instruction, operand),
                });
                Scalar::Register(SCRATCH)
            }
            _ => Scalar::Constant(instruction.try_immediate(operand).ok()?),
        })
    }

    fn copy(&mut self, to: Register, from: Scalar, width: u8) {
        self.ops.push(MicroOp::Copy { to, from, width });
    }

    /// Clears all but the lowest `width` bytes of a register, as writing its low half does.
    fn zero_extend(&mut self, register: Register, width: u8) {
        if width < 8 {
            self.copy(register, Scalar::Register(register), width);
        }
    }

    fn move_stack(&mut self, bytes: i64) {
        self.ops.push(MicroOp::Add {
            to: STACK_POINTER,
            from: Scalar::Constant(bytes as u64),
        });
    }

    fn pop(&mut self, to: Register) {
        let (memory, width) = (TOP_OF_STACK, 8);
        self.ops.push(MicroOp::Load { to, memory, width });
        self.move_stack(8);
    }
}

const TOP_OF_STACK: Memory = Memory {
    base: Some(STACK_POINTER),
    index: None,
    scale: 1,
    displacement: 0,
};

/// Where one 64-bit word of a vector move's operand lies.
enum WordLocation {
    Register(Register),
    Memory(Memory),
}

/// Accepts a general register of four or eight bytes. Writing a narrower one keeps the rest of the
/// register, which no micro-operation can express.
fn whole_register(register: iced_x86::Register) -> Option<Register> {
    general_register(register).filter(|_| register.size() >= 4)
}

/// The low and high words of one of the first sixteen vector registers.
fn vector_words(register: iced_x86::Register) -> Option<[Register; 2]> {
    let number = register.number() as u8;
    (register.is_vector_register() && number < 16)
        .then(|| [0, 1].map(|word| Register(FIRST_VECTOR_WORD + 2 * number + word)))
}

/// The width of an operand in bytes. An immediate counts as eight.
fn width_of(instruction: &Instruction, operand: u32) -> u8 {
    match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).size() as u8,
        OpKind::Memory => instruction.memory_size().size() as u8,
        _ => 8,
    }
}
