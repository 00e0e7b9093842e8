//! Updates `.debug_frame`, by which debuggers unwind code that has no FDE in `.eh_frame`.
//!
//! The CIEs are copied, and come first. An FDE whose code did not move keeps its instructions. Any
//! other is run to a table of rows, and becomes a new FDE for each contiguous range that its code
//! now has, the old body included if that is still there.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::{Format, Reader as _};
use hashbrown::HashMap;

use super::bytes::{
    ADDRESS_SIZE, DwarfRecord, FieldSlot, push_address, records, set_length, start_record,
};
use super::code_map::{CodeMap, MappingKind, RangeMapping};
use crate::binary::{CieProgram, UnwindTable};
use crate::rewrite::emit::{AnchoredRows, FragmentSpan, record_rows};

pub(super) fn update(section: &[u8], code_map: &CodeMap) -> Result<Vec<u8>> {
    let is_cie = |record: &DwarfRecord| {
        let id = record.content().read_word(record.format).ok();
        id == Some(if record.format == Format::Dwarf32 {
            u32::MAX as usize
        } else {
            usize::MAX
        })
    };
    let mut records = records(section)?;
    records.retain(|it| !it.content().is_empty());
    let (cies, fdes): (Vec<_>, Vec<_>) = records.into_iter().partition(is_cie);
    let mut bytes = Vec::new();
    // Each CIE and its new offset, by its old offset.
    let mut known = HashMap::new();
    for cie in cies {
        known.insert(cie.offset, (cie, bytes.len() as u64));
        bytes.extend(cie.bytes);
    }
    let mut rules = UnwindTable::default();
    for fde in fdes {
        let mut content = fde.content();
        let cie = known.get(&content.read_word(fde.format)?);
        let &(cie, cie_offset) = cie.context("an entry has no common part")?;
        let start = content.read_u64()?;
        let range = start..start.saturating_add(content.read_u64()?);
        let mut add = |range: Range<u64>, program: &[u8]| {
            let mut new_fde = start_record(fde.format);
            let pointer = FieldSlot::new(new_fde.len(), fde.format.word_size());
            new_fde.resize(pointer.offset + pointer.size, 0);
            pointer.set(&mut new_fde, cie_offset)?;
            push_address(&mut new_fde, range.start);
            push_address(&mut new_fde, range.end - range.start);
            new_fde.extend(program);
            new_fde.resize(
                new_fde.len().next_multiple_of(ADDRESS_SIZE),
                gimli::DW_CFA_nop.0,
            );
            set_length(&mut new_fde, fde.format).map(|()| bytes.extend(new_fde))
        };
        if !code_map.has_moved(&range) {
            add(range, &content)?;
            continue;
        }
        let isa = code_map.input.isa;
        (rules
            .load_programs(isa, read_cie(&cie)?, content.slice(), start)
            .ok())
        .with_context(|| format!("the rules for {start:#x} cannot follow moved code"))?;
        let mut mappings = Vec::new();
        code_map.visit(&range, |mapping| mappings.push(mapping));
        mappings.sort_by_key(|it| it.output.start);
        for run in mappings.chunk_by(|a, b| a.output.end == b.output.start) {
            let range = run[0].output.start..run[run.len() - 1].output.end;
            let spans: Vec<FragmentSpan> =
                run.iter().flat_map(|it| spans(it, range.start)).collect();
            let (mut rows, mut program) = (Vec::new(), Vec::new());
            record_rows(isa, &rules, &spans, &mut rows);
            // These spans come from the address map, so their offsets are final already.
            let size = (range.end - range.start) as u32;
            AnchoredRows(&rows).encode(size, rules.code_alignment.into(), |it| it, &mut program);
            add(range, &program)?;
        }
    }
    Ok(bytes)
}

/// Reads what is needed to run the programs of a CIE's FDEs.
fn read_cie<'a>(cie: &DwarfRecord<'a>) -> Result<CieProgram<'a>> {
    let mut content = cie.content();
    content.read_word(cie.format)?;
    let version = content.read_u8()?;
    let augmentation = content.read_null_terminated_slice()?;
    // The sizes of an address and of a segment selector.
    content.skip(if version >= 4 { 2 } else { 0 })?;
    let is_plain = matches!(augmentation.slice(), b"" | b"S");
    ensure!(is_plain, "a common entry has an unknown layout");
    let code_alignment = content.read_uleb128()?;
    let data_alignment = content.read_sleb128()?;
    // The return address register.
    content.read_uleb128()?;
    Ok(CieProgram {
        code_alignment,
        data_alignment,
        instructions: content.slice(),
    })
}

/// Describes `mapping` to `record_rows`, with offsets that count from the output address `start`. A
/// jump that was added after copied bytes runs once they have, so it gets a second span with the
/// rules that hold at their end.
fn spans(mapping: &RangeMapping, start: u64) -> impl Iterator<Item = FragmentSpan> {
    let RangeMapping {
        input,
        output,
        kind,
    } = mapping;
    let copied = if *kind == MappingKind::Replaced {
        0
    } else {
        input.end - input.start
    };
    let span = |skipped: u64, copied: u64| FragmentSpan {
        input: input.start + skipped,
        offset: (output.start + skipped - start) as u32,
        copied: copied as u32,
        stack_depth: 0,
        stands_in: false,
    };
    let has_more = copied > 0 && output.start + copied < output.end;
    [Some(span(0, copied)), has_more.then(|| span(copied, 0))]
        .into_iter()
        .flatten()
}
