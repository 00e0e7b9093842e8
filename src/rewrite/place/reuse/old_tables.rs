//! The input's unwind tables. Once new code lies where they describe old code, nobody may read them.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use rayon::prelude::*;

use crate::binary::unwind::sframe::SframeTable;
use crate::binary::{Input, Section, SymbolFacts};
use crate::isa::RelocationKind;

/// The start-up routines of libgcc and compiler-rt that hand `.eh_frame` to the unwinder.
const REGISTRARS: [&[u8]; 4] = [
    b"frame_dummy",
    b"__do_global_dtors_aux",
    b"__do_init",
    b"__do_fini",
];
const IN_USE: &str = "the program refers to its own unwind tables";

pub(crate) struct OldTables {
    /// Their indices among the input's sections.
    pub(crate) sections: Vec<usize>,
    /// A static program registers `.eh_frame` from some address on. It must find an empty list
    /// there, which sends the unwinder to the program headers. This is the end of that list.
    pub(crate) registered_end: u64,
}

impl OldTables {
    /// The error says why they must stay, and the old code with them.
    pub(super) fn find(input: &Input, excluded: &[Range<u64>]) -> Result<Self, &'static str> {
        if SframeTable::read(&input.file).is_some_and(|it| it.is_err()) {
            return Err(".sframe describes it, in a form that cannot be updated");
        }
        let all = &input.file.sections;
        let is_table = |section: &Section| {
            matches!(section.name, b".eh_frame" | b".eh_frame_hdr") && section.is_loaded()
        };
        let is_in_table =
            |index: Option<usize>| index.and_then(|it| all.get(it)).is_some_and(is_table);
        let sections: Vec<usize> = (0..all.len())
            .filter(|&index| is_table(&all[index]) && !all[index].data.is_empty())
            .collect();
        let is_excluded = |table: Range<u64>| {
            (excluded.iter()).any(|it| it.start < table.end && table.start < it.end)
        };
        if sections.iter().any(|&it| is_excluded(all[it].range())) {
            return Err("the unwind tables are in an excluded range");
        }
        if (input.dynamic_symbols.symbols.iter()).any(|it| is_in_table(it.section())) {
            return Err(IN_USE);
        }
        let symbols = input.symbols.symbols.par_iter();
        let names_table: Vec<bool> = symbols.map(|it| is_in_table(it.section())).collect();
        let kept = all.iter().filter(|it| {
            let subject = all.get(it.info as usize);
            it.kind == elf::SHT_RELA
                && !it.is_loaded()
                && subject.is_some_and(|it| it.is_loaded() && !is_table(it))
        });
        let mut registered_end = 0;
        for section in kept {
            let references: Vec<&Rela64<LE>> = (section.records().par_iter())
                .filter(|it: &&Rela64<LE>| {
                    names_table.get(it.r_sym(LE, false) as usize) == Some(&true)
                })
                .collect();
            for reference in references {
                let end = registered(input, reference).ok_or(IN_USE)?;
                let is_inside = |&it: &usize| {
                    all[it].address < end.saturating_sub(3) && end <= all[it].range().end
                };
                if !sections.iter().any(is_inside) {
                    return Err(IN_USE);
                }
                registered_end = registered_end.max(end);
            }
        }
        Ok(Self {
            sections,
            registered_end,
        })
    }
}

/// The end of the word that `reference` leads to, if it is one of a registrar. The address comes
/// from the code, as linkers edit `.eh_frame` and do not always keep the addend true.
fn registered(input: &Input, reference: &Rela64<LE>) -> Option<u64> {
    let place = reference.r_offset.get(LE);
    let name = input.name(input.functions.containing(place)?);
    let stored = input.file.read_i32(place)?;
    let address = match input.file.relocation_kind(reference) {
        RelocationKind::Absolute32 | RelocationKind::Absolute32Signed => u64::from(stored as u32),
        RelocationKind::Distance32 => (place + u64::from(input.isa.relocations.operand_bias))
            .wrapping_add_signed(stored.into()),
        _ => return None,
    };
    address
        .checked_add(4)
        .filter(|_| REGISTRARS.contains(&&*name))
}
