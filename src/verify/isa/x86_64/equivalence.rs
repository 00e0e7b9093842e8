//! Decides whether x86-64 code in the output does what a differently encoded instruction of the
//! input does.

use iced_x86::{
    Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register,
};
use smallvec::SmallVec;

use super::decoder;
use crate::verify::isa::{Equivalence, GuardedTableLoad, PromotionGuard, SlotTransfer};

pub(super) fn slot_transfer(bytes: &[u8], address: u64) -> Option<SlotTransfer> {
    let instruction = decoder(bytes, address).decode();
    (is_indirect(&instruction)
        && instruction.memory_base() == Register::RIP
        && !instruction.has_segment_prefix())
    .then(|| SlotTransfer {
        slot: instruction.memory_displacement64(),
        is_call: instruction.code() == Code::Call_rm64,
    })
}

/// Recognises this replacement for `movslq (%base,%index,4), %target`:
///
/// ```text
/// cmp    $ENTRIES, %index
/// jae    FALLBACK
/// movslq DISTANCE(%base,%index,4), %target
/// ```
pub(super) fn guarded_table_load(
    old_bytes: &[u8],
    input: u64,
    new_bytes: &[u8],
    output: u64,
) -> Option<GuardedTableLoad> {
    let (old, mut new) = (
        decoder(old_bytes, input).decode(),
        decoder(new_bytes, output),
    );
    (old.code() == Code::Movsxd_r64_rm32).then_some(())?;
    let [check, leave, read] = std::array::from_fn(|_| new.decode());
    let shape = |it: &Instruction| {
        let registers = [it.op0_register(), it.memory_base(), it.memory_index()];
        (
            it.code(),
            registers,
            it.memory_index_scale(),
            it.segment_prefix(),
        )
    };
    let is_guarded = matches!(check.code(), Code::Cmp_rm64_imm8 | Code::Cmp_rm64_imm32)
        && check.op0_register() == old.memory_index()
        && matches!(leave.code(), Code::Jae_rel8_64 | Code::Jae_rel32_64)
        && shape(&read) == shape(&old)
        && (old.memory_index_scale(), old.memory_displacement64()) == (4, 0);
    is_guarded.then(|| GuardedTableLoad {
        entries: check.immediate(1),
        distance: read.memory_displacement64(),
        fallback: leave.near_branch_target(),
        ends: [old.next_ip(), read.next_ip()],
    })
}

fn is_indirect(instruction: &Instruction) -> bool {
    matches!(instruction.code(), Code::Call_rm64 | Code::Jmp_rm64)
}

pub(super) fn compare(
    old_bytes: &[u8],
    input: u64,
    new_bytes: &[u8],
    output: u64,
) -> Option<Equivalence> {
    let (old, new) = (
        decoder(old_bytes, input).decode(),
        decoder(new_bytes, output).decode(),
    );
    match (old.code(), new.code()) {
        (Code::Retnq, Code::Retnq) => Some(Equivalence::Leaves),
        (Code::Jmp_rm64, Code::Jmp_rm64) => {
            is_same_operand(&old, &new, 0).then_some(Equivalence::Leaves)
        }
        (Code::Jmp_rm64, Code::Call_rm64) => (is_same_operand(&old, &new, 0) && !names_stack(&old))
            .then_some(Equivalence::CallForJump),
        _ if is_indirect(&old) => guard(&old, new_bytes, output).map(Equivalence::Guard),
        _ if old.flow_control() == FlowControl::Next => {
            let has_fields = old.len() == new.len();
            (has_fields || is_same_operation(&old, &new)).then(|| Equivalence::Same {
                length: old.len() as u64,
                uses_stack: (InstructionInfoFactory::new()
                    .info(&old)
                    .used_registers()
                    .iter())
                .any(|it| it.register().full_register() == Register::RSP),
                has_fields,
            })
        }
        _ => None,
    }
}

fn names_stack(instruction: &Instruction) -> bool {
    [instruction.op0_register(), instruction.memory_base()].contains(&Register::RSP)
}

fn is_same_operation(old: &Instruction, new: &Instruction) -> bool {
    let prefixes = |it: &Instruction| {
        (
            it.has_lock_prefix(),
            it.has_rep_prefix(),
            it.has_repne_prefix(),
        )
    };
    let fills_low_half = matches!(old.code(), Code::Mov_r64_imm64 | Code::Mov_rm64_imm32)
        && new.code() == Code::Mov_r32_imm32
        && new.op0_register().full_register() == old.op0_register()
        && old.immediate(1) == u64::from(new.immediate32());
    let shape = |it: &Instruction| {
        (
            it.mnemonic(),
            it.op_count(),
            it.memory_size(),
            it.stack_pointer_increment(),
            it.encoding(),
        )
    };
    fills_low_half
        || (shape(old) == shape(new)
            && prefixes(old) == prefixes(new)
            && !old.is_ip_rel_memory_operand()
            && (0..old.op_count()).all(|index| is_same_operand(old, new, index)))
}

fn is_same_operand(old: &Instruction, new: &Instruction, index: u32) -> bool {
    let number = |it: &Instruction| match it.op_kind(index) {
        OpKind::Immediate32 => Some(it.immediate32() as i32 as u64),
        _ => it.try_immediate(index).ok(),
    };
    // In 64-bit mode, only the `fs` and `gs` segments change an address.
    let segment = |it: &Instruction| {
        Some(it.memory_segment()).filter(|it| matches!(it, Register::FS | Register::GS))
    };
    let place = |it: &Instruction| {
        (
            segment(it),
            it.memory_base(),
            it.memory_index(),
            it.memory_index_scale(),
            it.memory_displacement64(),
        )
    };
    match (old.op_kind(index), new.op_kind(index)) {
        (OpKind::Register, OpKind::Register) => old.op_register(index) == new.op_register(index),
        (OpKind::Memory, OpKind::Memory) => place(old) == place(new),
        _ => number(old).is_some() && number(old) == number(new),
    }
}

/// Recognises a guard for the indirect call or jump `old`. It is either `cmp $VALUE, OPERAND`, or
/// `push; lea VALUE; cmp; pop` with a scratch register. The second form must first step over the
/// red zone, unless `old` is a call whose operand cannot point into the red zone.
fn guard(old: &Instruction, bytes: &[u8], address: u64) -> Option<PromotionGuard> {
    let is_of_call = old.code() == Code::Call_rm64;
    let mut code = decoder(bytes, address);
    let first = decoder(bytes, address).decode();
    let (mut steps, mut depth) = (SmallVec::new(), 0);
    let mut expect = |wanted: Code| {
        let instruction = code.decode();
        steps.push((instruction.ip(), depth));
        depth -= i64::from(instruction.stack_pointer_increment());
        if instruction.mnemonic() == Mnemonic::Lea && instruction.op0_register() == Register::RSP {
            (instruction.memory_base() == Register::RSP
                && instruction.memory_index() == Register::None)
                .then_some(())?;
            depth -= instruction.memory_displacement64() as i64;
        }
        (instruction.code() == wanted && depth >= 0).then_some((instruction, depth))
    };
    let compares = |it: &Instruction| is_same_operand(old, it, 0) && !names_stack(old);
    let (value, (last, depth)) = if first.code() == Code::Cmp_rm64_imm32 {
        (
            first.immediate(1),
            expect(Code::Cmp_rm64_imm32).filter(|it| compares(&it.0))?,
        )
    } else {
        let needs_red_zone =
            !is_of_call || old.memory_base().is_gpr64() || old.memory_index().is_gpr64();
        if needs_red_zone {
            expect(Code::Lea_r64_m).filter(|&(_, depth)| depth >= 128)?;
        }
        let scratch = expect(Code::Push_r64)?.0.op0_register();
        let used = [
            old.op0_register(),
            old.memory_base(),
            old.memory_index(),
            Register::RSP,
        ];
        let (load, _) = expect(Code::Lea_r64_m)
            .filter(|it| it.0.op0_register() == scratch && it.0.memory_base() == Register::RIP)?;
        expect(Code::Cmp_rm64_r64).filter(|it| {
            compares(&it.0) && it.0.op1_register() == scratch && !used.contains(&scratch)
        })?;
        let restored = expect(Code::Pop_r64).filter(|it| it.0.op0_register() == scratch)?;
        (
            load.memory_displacement64(),
            if needs_red_zone {
                expect(Code::Lea_r64_m)?
            } else {
                restored
            },
        )
    };
    steps.push((last.next_ip(), 0));
    (depth == 0).then_some(PromotionGuard {
        value,
        is_of_call,
        steps,
        end: last.next_ip(),
    })
}
