//! The verifier's knowledge of x86-64, built on iced-x86. This file holds the facts of the ABI,
//! `decode` classifies single instructions, and `equivalence` judges code that replaces them.

mod decode;
mod equivalence;

use iced_x86::{Decoder, DecoderOptions};
use object::{LittleEndian as LE, elf};

use super::{
    BranchTest, CheckedCpu, EntryUnwindRow, Equivalence, FlowEffect, GuardedTableLoad,
    OperandField, RelocationMeaning, SlotTransfer,
};
use crate::verify::signed;

#[inline]
fn decoder(bytes: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(64, bytes, address, DecoderOptions::NONE)
}

pub(super) struct CheckedX86_64;

impl CheckedCpu for CheckedX86_64 {
    const PAGE_SIZE: u64 = 4096;
    /// `int3`.
    const TRAP: u8 = 0xcc;
    /// Zero, `nop` and `int3`.
    const FILLER_BYTES: &[u8] = &[0, 0x90, Self::TRAP];
    const INDIRECT_TARGET_MARK: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const INDIRECT_TARGET_MARK_NAME: &str = "endbr64";
    /// `jmp rel32`.
    const FAR_JUMP_SIZE: u64 = 5;
    const EQUAL: BranchTest = decode::flags_test(4);
    const STACK_POINTER: gimli::Register = gimli::X86_64::RSP;
    const ENTRY_ROW: EntryUnwindRow = EntryUnwindRow {
        cfa_offset: 8,
        return_address_register: gimli::X86_64::RA,
        return_address_offset: Some(-8),
    };
    const UNWIND_SECTION_TYPE: Option<elf::SectionType> = Some(elf::SHT_X86_64_UNWIND);

    type Sweep<'a> = decode::IcedSweep<'a>;

    #[inline]
    fn relocation_meaning(entry: &elf::Rela64<LE>) -> RelocationMeaning {
        match entry.r_type(LE, false) {
            elf::R_X86_64_64 => RelocationMeaning::Absolute(8),
            elf::R_X86_64_32 | elf::R_X86_64_32S => RelocationMeaning::Absolute(4),
            elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 | elf::R_X86_64_PC64 => {
                RelocationMeaning::PcRelative
            }
            elf::R_X86_64_GOTOFF64 | elf::R_X86_64_PLTOFF64 => RelocationMeaning::GotRelative(8),
            elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX => {
                RelocationMeaning::GotLoad(4)
            }
            elf::R_X86_64_RELATIVE => RelocationMeaning::LoadRelative,
            elf::R_X86_64_IRELATIVE => RelocationMeaning::IfuncResolver,
            _ => RelocationMeaning::Other,
        }
    }

    #[inline]
    fn sweep(bytes: &[u8], address: u64) -> Self::Sweep<'_> {
        decode::IcedSweep::new(bytes, address)
    }

    /// Distances count from the end of the instruction.
    #[inline]
    fn relative_target(instruction: &[u8], address: u64, field: OperandField) -> u64 {
        let distance = signed(&instruction[field.offset..][..field.width]);
        (address + instruction.len() as u64).wrapping_add(distance)
    }

    /// glibc branches over just the `lock` prefix of the next instruction while it has one thread.
    #[inline]
    fn branches_into_next(bytes: &[u8]) -> bool {
        matches!(bytes, [0x70..=0x7f, 1, 0xf0, _, ..])
    }

    #[inline]
    fn flow_effect(bytes: &[u8], address: u64) -> (FlowEffect, u64) {
        decode::flow_effect(bytes, address)
    }

    fn slot_transfer(bytes: &[u8], address: u64) -> Option<SlotTransfer> {
        equivalence::slot_transfer(bytes, address)
    }

    fn equivalence(old: &[u8], input: u64, new: &[u8], output: u64) -> Option<Equivalence> {
        equivalence::compare(old, input, new, output)
    }

    fn guarded_table_load(
        old: &[u8],
        input: u64,
        new: &[u8],
        output: u64,
    ) -> Option<GuardedTableLoad> {
        equivalence::guarded_table_load(old, input, new, output)
    }
}
