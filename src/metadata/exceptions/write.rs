//! Writes the exception table of one fragment.

use anyhow::{Context, Result};
use gimli::leb128::write::Leb128;
use relace_linker::{AddressMap, Batch};

use super::read::{CallSite, Extent, Handlers, read_header};
use crate::emit::Span;
use crate::encoding::{push_unsigned, unless_null};
use crate::input::{Elf, Frame};

/// Appends the call sites of a fragment of `size` bytes. Their starts count from the fragment's.
pub(crate) fn translate_call_sites(
    old: &[CallSite],
    spans: &[Span],
    size: u32,
    new: &mut Vec<CallSite>,
) {
    let first = new.len();
    for (index, span) in spans.iter().enumerate() {
        let span_end = spans.get(index + 1).map_or(size, |next| next.offset);
        // Code that was not copied throws as the instruction that it stands for would.
        let input_end = span.input + u64::from(span.copied.max(1));
        let overlapping =
            &old[old.partition_point(|site| site.start + u64::from(site.length) <= span.input)..];
        for site in overlapping.iter().take_while(|site| site.start < input_end) {
            let start = span.offset + site.start.saturating_sub(span.input) as u32;
            let site_end = site.start + u64::from(site.length);
            let end = if site_end >= input_end {
                span_end
            } else {
                span.offset + (site_end - span.input) as u32
            };
            match new[first..].last_mut() {
                Some(last)
                    if (
                        last.start + u64::from(last.length),
                        last.landing_pad,
                        last.action,
                    ) == (start.into(), site.landing_pad, site.action) =>
                {
                    last.length += end - start;
                }
                _ if end > start => new.push(CallSite {
                    start: start.into(),
                    length: end - start,
                    ..*site
                }),
                _ => {}
            }
        }
    }
}

/// Fills the open block with the table of the fragment at `address`.
///
/// Landing pads always count from the fragment's start, and may lie before it: some personality
/// routines ignore or misread an explicit base, but all of them add a signed offset correctly.
pub(crate) fn write_table(
    file: &Elf,
    frame: &Frame,
    address: u64,
    call_sites: &[CallSite],
    map: &AddressMap,
    batch: &mut Batch,
) -> Result<()> {
    let (.., handlers) = read_header(file, frame)?;
    let extent = handlers.extent(call_sites)?;
    let pad_offset = |site: &CallSite| match site.landing_pad {
        0 => Some(0),
        pad => i32::try_from(map.output(pad)?.wrapping_sub(address) as i64)
            .ok()
            .filter(|&offset| offset != 0),
    };
    let pads: Option<Vec<i32>> = call_sites.iter().map(pad_offset).collect();
    let pads = pads.context("a landing pad has no usable address")?;
    let is_signed = pads.iter().any(|&offset| offset < 0);
    let mut records = Vec::with_capacity(8 * call_sites.len());
    for (site, pad) in call_sites.iter().zip(pads) {
        for number in [site.start as u32, site.length, pad as u32] {
            if is_signed {
                records.extend(number.to_le_bytes());
            } else {
                push_unsigned(&mut records, number.into());
            }
        }
        push_unsigned(&mut records, site.action.into());
    }
    let records_length = Leb128::unsigned(records.len() as u64);

    batch.extend(&[gimli::DW_EH_PE_omit.0]);
    let types = handlers
        .types
        .filter(|_| extent.types > 0 || extent.specification_bytes > 0);
    match types {
        Some((encoding, _)) => {
            let distance = 1
                + records_length.len()
                + records.len()
                + extent.action_bytes
                + extent.types * encoding.width;
            batch.extend(&[encoding.raw.0]);
            batch.extend(Leb128::unsigned(distance as u64).bytes());
        }
        None => batch.extend(&[gimli::DW_EH_PE_omit.0]),
    }
    batch.extend(&[if is_signed {
        gimli::DW_EH_PE_sdata4.0
    } else {
        gimli::DW_EH_PE_uleb128.0
    }]);
    batch.extend(records_length.bytes());
    batch.extend(&records);
    batch.extend(&handlers.actions.rest()[..extent.action_bytes]);
    if types.is_some() {
        write_types(&handlers, extent, batch)?;
    }
    Ok(())
}

/// The code compares type numbers, so every type keeps its index.
fn write_types(handlers: &Handlers, extent: Extent, batch: &mut Batch) -> Result<()> {
    if let Some((encoding, _)) = handlers.types {
        for index in (1..=extent.types).rev() {
            encoding.push(batch, unless_null(handlers.type_entry(index)?));
        }
        batch.extend(&handlers.specifications()?.rest()[..extent.specification_bytes]);
    }
    Ok(())
}
