//! What the verifier needs to know about a CPU.
//!
//! [`CheckedCpu`] asks the questions in neutral terms, and one folder for each CPU answers them.
//! The answers share no code with the rewriter's `isa`, so that a mistake has to be made twice to
//! go unseen. The checks are generic over the CPU, which [`run_for_cpu`] chooses once for each
//! file, so the loops over instructions pay for no dynamic dispatch.

mod x86_64;

use anyhow::{Result, bail, ensure};
use object::{LittleEndian as LE, elf};
use smallvec::SmallVec;

/// Work that can be done for any CPU. It stands in for a generic closure.
pub(super) trait CpuGenericTask {
    type Output;

    fn run<C: CheckedCpu>(self) -> Self::Output;
}

/// Runs `task` for the CPU that `header` names, or fails if the verifier does not know that CPU.
pub(super) fn run_for_cpu<T: CpuGenericTask>(
    header: &elf::FileHeader64<LE>,
    task: T,
) -> Result<T::Output> {
    const SUPPORTED: &str = "only x86-64 is supported";
    ensure!(
        header.e_ident.class == elf::ELFCLASS64,
        "a 32-bit ELF file; {SUPPORTED}"
    );
    let name = match header.e_machine.get(LE) {
        elf::EM_X86_64 if header.e_ident.data == elf::ELFDATA2LSB => {
            return Ok(task.run::<x86_64::CheckedX86_64>());
        }
        elf::EM_AARCH64 => "AArch64".into(),
        elf::EM_RISCV => "RISC-V".into(),
        other => format!("ELF machine {}", other.0),
    };
    bail!("built for another CPU ({name}); {SUPPORTED}")
}

pub(super) fn require_known_cpu(header: &elf::FileHeader64<LE>) -> Result<()> {
    struct EmptyCpuTask;
    impl CpuGenericTask for EmptyCpuTask {
        type Output = ();

        fn run<C: CheckedCpu>(self) {}
    }
    run_for_cpu(header, EmptyCpuTask)
}

/// A CPU and its ELF ABI. Wherever a function takes bytes and an address, the bytes start with the
/// instruction at that address. They may be cut short or be no code at all, which must not panic.
pub(super) trait CheckedCpu: Sync {
    /// The unit in which segments are mapped.
    const PAGE_SIZE: u64;
    /// The byte that makes code trap when the code is filled with it.
    const TRAP: u8;
    /// The bytes that linkers put in the gaps between sections.
    const FILLER_BYTES: &[u8];
    /// The instruction that an indirect branch must land on where control-flow protection is on.
    const INDIRECT_TARGET_MARK: &[u8];
    /// The mnemonic of that instruction, for messages.
    const INDIRECT_TARGET_MARK_NAME: &str;
    /// The size of the direct jump that forwards an old entry, and of the one that makes a veneer.
    const FAR_JUMP_SIZE: u64;
    /// The test of a branch that is taken when a comparison found its operands equal.
    const EQUAL: BranchTest;
    /// The stack pointer's number in call frame information.
    const STACK_POINTER: gimli::Register;
    const ENTRY_ROW: EntryUnwindRow;
    /// The section type that the ABI allows for `.eh_frame` besides `SHT_PROGBITS`, if any.
    const UNWIND_SECTION_TYPE: Option<elf::SectionType>;

    type Sweep<'a>: InstructionSweep;

    fn relocation_meaning(entry: &elf::Rela64<LE>) -> RelocationMeaning;

    /// Starts to decode consecutive instructions.
    fn sweep(bytes: &[u8], address: u64) -> Self::Sweep<'_>;

    /// The address that a PC-relative `field` names. `instruction` holds just that instruction.
    fn relative_target(instruction: &[u8], address: u64, field: OperandField) -> u64;

    /// Whether this is a branch into the very next instruction, so that the two are copied together
    /// and the branch needs no check of its target.
    fn branches_into_next(bytes: &[u8]) -> bool;

    /// What one instruction does to control flow, and the instruction's length.
    fn flow_effect(bytes: &[u8], address: u64) -> (FlowEffect, u64);

    /// Recognises a call or jump through a pointer at a fixed address, such as a GOT slot.
    fn slot_transfer(bytes: &[u8], address: u64) -> Option<SlotTransfer>;

    /// How the `new` code at `output` can stand for the `old` instruction at `input`, if it can.
    fn equivalence(old: &[u8], input: u64, new: &[u8], output: u64) -> Option<Equivalence>;

    /// Recognises `new` code that stands for the `old` instruction's load from a jump table.
    fn guarded_table_load(
        old: &[u8],
        input: u64,
        new: &[u8],
        output: u64,
    ) -> Option<GuardedTableLoad>;
}

/// Decodes consecutive instructions, and answers questions about the one that it decoded last.
pub(super) trait InstructionSweep {
    /// Decodes the next instruction and returns its length, or `None` at the end of the bytes.
    fn advance(&mut self) -> Option<usize>;

    fn is_invalid(&self) -> bool;

    /// Whether the instruction has a PC-relative operand.
    fn is_relative(&self) -> bool;

    fn continuation(&self) -> Continuation;

    fn fields(&self) -> impl Iterator<Item = OperandField>;
}

/// The unwind rules that hold at a function's first instruction, just after a call.
pub(super) struct EntryUnwindRow {
    /// How far the CFA lies above the stack pointer.
    pub(super) cfa_offset: i32,
    pub(super) return_address_register: gimli::Register,
    /// The offset from the CFA where the call stored the return address, unless it is in a register.
    pub(super) return_address_offset: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RelocationMeaning {
    /// The symbol's address, in a field of this many bytes.
    Absolute(u8),
    /// The distance from the field to the symbol.
    PcRelative,
    /// The distance from the GOT to the symbol, in a field of this many bytes.
    GotRelative(u8),
    /// A load from the GOT, which the linker may have relaxed into the symbol's own address in a
    /// field of this many bytes.
    GotLoad(u8),
    /// The loader stores the load address plus the addend.
    LoadRelative,
    /// The loader calls the IFUNC resolver at the load address plus the addend.
    IfuncResolver,
    Other,
}

/// What a conditional branch tests. The numbers mean nothing outside the CPU's own folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BranchTest {
    /// A test without side effects, which the CPU can also make the other way round.
    Invertible { condition: u8, is_negated: bool },
    /// Any other conditional branch, such as `jrcxz`, `loop` or `xbegin` on x86-64.
    Other(u16),
}

impl BranchTest {
    pub(super) fn is_opposite_of(self, other: Self) -> bool {
        match self {
            Self::Invertible {
                condition,
                is_negated,
            } => {
                other
                    == Self::Invertible {
                        condition,
                        is_negated: !is_negated,
                    }
            }
            Self::Other(_) => false,
        }
    }
}

/// What an instruction means to a walk that follows control from one basic block to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FlowEffect {
    Jump(u64),
    Branch(BranchTest, u64),
    NoOperation,
    Trap,
    Call(u64),
    /// A return that pops nothing but the return address.
    Return,
    /// An instruction of a kind that instrumentation uses to update a counter.
    CounterStep {
        /// How far the instruction moves the stack pointer down.
        descent: i64,
        /// The fixed address that the instruction stores to, if any.
        store: Option<u64>,
    },
    Other,
}

/// Where execution goes after an instruction, besides any target that the instruction names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Continuation {
    Next,
    /// To the next instruction, if the call returns.
    Return,
    /// To the next instruction, if a signal handler resumes there after the trap.
    Resumption,
    /// Never to the next instruction.
    Elsewhere,
    Invalid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OperandMeaning {
    /// The distance to the target of a direct call.
    Call,
    /// The distance to the target of a direct jump or conditional branch.
    Jump,
    /// The distance to an address that the instruction computes but does not access.
    Address,
    /// The distance to this many bytes that the instruction reads or writes.
    Access(u16),
    /// A constant that is wide enough to be an absolute address.
    Number,
}

/// The bytes of an instruction that hold an operand which may name an address.
#[derive(Clone, Copy, Debug)]
pub(super) struct OperandField {
    pub(super) offset: usize,
    pub(super) width: usize,
    pub(super) meaning: OperandMeaning,
}

/// How code in the output stands for one instruction of the input.
pub(super) enum Equivalence {
    /// The new instruction does the same, and execution goes on after it.
    Same {
        /// The length of the input's instruction.
        length: u64,
        uses_stack: bool,
        /// The two have the same length and have not been compared. The caller must compare them
        /// as it does a copied instruction, in which only address fields may differ.
        has_fields: bool,
    },
    /// Both are the same return or indirect jump.
    Leaves,
    /// The new instruction calls through the operand that the input's jumps through.
    CallForJump,
    Guard(PromotionGuard),
}

/// The test that indirect call promotion inserts. It compares the operand of the input's indirect
/// call or jump with a likely target, and changes only the flags.
pub(super) struct PromotionGuard {
    /// The likely target.
    pub(super) value: u64,
    pub(super) is_of_call: bool,
    /// The address of each instruction, the conditional branch after the guard included, and how
    /// many bytes the guard has on the stack there.
    pub(super) steps: SmallVec<[(u64, i64); 8]>,
    /// The address where that conditional branch must lie.
    pub(super) end: u64,
}

/// A call or jump through the pointer at `slot`.
#[derive(Clone, Copy)]
pub(super) struct SlotTransfer {
    pub(super) slot: u64,
    pub(super) is_call: bool,
}

/// Code that stands for a load from a jump table. If the index is below `entries`, it makes the
/// same load `distance` bytes further on, from a copy of the table. Otherwise it goes to `fallback`.
pub(super) struct GuardedTableLoad {
    pub(super) entries: u64,
    pub(super) distance: u64,
    pub(super) fallback: u64,
    /// Where execution goes on in the input and in the output.
    pub(super) ends: [u64; 2],
}
