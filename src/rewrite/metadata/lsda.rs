//! Writes the LSDA (language-specific data area) of one fragment: its entry in `.gcc_except_table`.
//!
//! ```text
//! header            LPStart encoding, type table encoding and offset, call-site encoding and size
//! call-site table   (start, length, landing pad, action) for each range that may throw
//! action table      chains of type indices
//! type table        pointers to type information, indexed backwards from its end
//! specifications    lists of type indices, for `throw(...)`
//! ```
//!
//! Only the call-site table refers to code, so only that is new. Of the others, as much is copied
//! from the function's old LSDA as the fragment's call sites use.

use anyhow::{Context, Result};
use gimli::leb128::write::Leb128;
use relace_linker::{AddressMap, Batch};

use crate::binary::{CallSite, Elf, Fde, HandlerExtent, LsdaHandlers};
use crate::support::encoding::{push_unsigned, unless_null};

/// Appends the LSDA of the fragment at `address` to the open block of `batch`. `fde` is the
/// function's FDE in the input. The starts of `call_sites` count from the fragment, and their
/// landing pads are input addresses.
///
/// Landing pads always count from the fragment's start, and may lie before it. Some personality
/// routines ignore or misread an explicit `LPStart`, but all of them add a signed offset correctly.
pub(super) fn write_lsda(
    file: &Elf,
    fde: &Fde,
    address: u64,
    call_sites: &[CallSite],
    map: &AddressMap,
    batch: &mut Batch,
) -> Result<()> {
    let handlers = LsdaHandlers::read(file, fde)?;
    let extent = handlers.extent(call_sites)?;
    // An offset of zero means that there is no landing pad, so a real one must not have it.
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
            // From the end of this field to the end of the type table.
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

/// Writes the type table and the exception specifications. Landing pads compare type indices with
/// constants in their code, so every type keeps its index.
fn write_types(handlers: &LsdaHandlers, extent: HandlerExtent, batch: &mut Batch) -> Result<()> {
    if let Some((encoding, _)) = handlers.types {
        for index in (1..=extent.types).rev() {
            encoding.push(batch, unless_null(handlers.type_entry(index)?));
        }
        batch.extend(&handlers.specifications()?.rest()[..extent.specification_bytes]);
    }
    Ok(())
}
