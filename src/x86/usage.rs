//! Follows a code address forward from the instruction that takes it, to see what it is for.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};
use smallvec::SmallVec;

use super::decoder;
use super::steps::{PRESERVED, general, is_conditional_move, is_write};
use crate::ir::{Decoded, Site, SiteKind};

/// Uses further away than this many instructions are not seen.
const HORIZON: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Usage {
    /// Stored, passed, compared, called or jumped to: any address of the same code would do.
    Plain,
    /// Read through, or an operand of arithmetic.
    Computed,
    /// Written through.
    Written,
}

pub(crate) struct UsageTracer(InstructionInfoFactory);

impl Default for UsageTracer {
    fn default() -> Self {
        Self(InstructionInfoFactory::new())
    }
}

impl UsageTracer {
    /// What becomes of the address that `site` takes or accesses.
    pub(crate) fn usage(&mut self, code: &Decoded, site: &Site) -> Usage {
        let mut decoder = decoder(
            &code.bytes[site.offset as usize..],
            code.address + u64::from(site.offset),
        );
        let first = decoder.decode();
        let offsets = decoder.get_constant_offsets(&first);
        let is_displacement =
            offsets.has_displacement() && offsets.displacement_offset() == usize::from(site.field);
        let is_alone = site.kind == SiteKind::Address
            || (general(first.memory_base()).is_none() && general(first.memory_index()).is_none());
        match first.mnemonic() {
            Mnemonic::Lea if is_alone => {}
            _ if is_displacement => return self.access(&first),
            Mnemonic::Mov => {}
            Mnemonic::Push | Mnemonic::Cmp => return Usage::Plain,
            _ => return Usage::Computed,
        }
        match general(first.op0_register()) {
            Some(register) => self.trace(code, first.next_ip(), 1 << register.0),
            None => Usage::Plain,
        }
    }

    fn access(&mut self, instruction: &Instruction) -> Usage {
        let writes = self
            .0
            .info(instruction)
            .used_memory()
            .iter()
            .any(|it| is_write(it.access()));
        let is_store = writes
            && instruction.op0_kind() == OpKind::Memory
            && instruction.flow_control() == FlowControl::Next;
        if is_store && !instruction.is_stack_instruction() {
            Usage::Written
        } else {
            Usage::Computed
        }
    }

    fn trace(&mut self, code: &Decoded, start: u64, holders: u16) -> Usage {
        let mut pending: SmallVec<[(u64, u16); 8]> = smallvec::smallvec![(start, holders)];
        let mut budget = HORIZON;
        let mut usage = Usage::Plain;
        while let Some((address, mut holders)) = pending.pop() {
            if !code.contains(address) {
                continue;
            }
            for instruction in decoder(&code.bytes[(address - code.address) as usize..], address) {
                if holders == 0 || budget == 0 || instruction.is_invalid() {
                    break;
                }
                budget -= 1;
                usage = usage.max(self.step(&instruction, &mut holders));
                match instruction.flow_control() {
                    FlowControl::Next => {}
                    FlowControl::Call | FlowControl::IndirectCall => holders &= PRESERVED,
                    FlowControl::ConditionalBranch => {
                        pending.push((instruction.near_branch_target(), holders))
                    }
                    FlowControl::UnconditionalBranch => {
                        pending.push((instruction.near_branch_target(), holders));
                        break;
                    }
                    _ => break,
                }
            }
        }
        usage
    }

    /// Updates which registers hold the address.
    fn step(&mut self, instruction: &Instruction, holders: &mut u16) -> Usage {
        let bit = |register| general(register).map_or(0u16, |it| 1 << it.0);
        let mnemonic = instruction.mnemonic();
        if mnemonic == Mnemonic::Nop {
            return Usage::Plain;
        }
        if *holders & (bit(instruction.memory_base()) | bit(instruction.memory_index())) != 0 {
            return self.access(instruction);
        }
        let (mut read, mut written) = (0, 0);
        for used in self.0.info(instruction).used_registers() {
            if used.access() != OpAccess::Write {
                read |= bit(used.register());
            }
            if matches!(used.access(), OpAccess::Write | OpAccess::ReadWrite) {
                written |= bit(used.register());
            }
        }
        let uses_it = *holders & read != 0;
        *holders &= !written;
        match mnemonic {
            _ if !uses_it => Usage::Plain,
            _ if mnemonic == Mnemonic::Mov || is_conditional_move(mnemonic) => {
                *holders |= bit(instruction.op0_register());
                Usage::Plain
            }
            Mnemonic::Push
            | Mnemonic::Cmp
            | Mnemonic::Test
            | Mnemonic::Call
            | Mnemonic::Jmp
            | Mnemonic::Xchg
            | Mnemonic::Cmpxchg
            | Mnemonic::Movq
            | Mnemonic::Vmovq
            | Mnemonic::Pinsrq
            | Mnemonic::Vpinsrq
            | Mnemonic::Vpbroadcastq => Usage::Plain,
            _ => Usage::Computed,
        }
    }
}
