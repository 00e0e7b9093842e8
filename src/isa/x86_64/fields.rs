//! Locates the address fields of instructions, and describes them as linker edges. On this CPU, the
//! number in a site's [`FieldForm`] is the offset of the field in the instruction.

use relace_linker::EdgeKind;

use super::decoder;
use crate::ir::{FieldForm, PointerForm, Site, SiteKind};
use crate::isa::AddressField;

/// The form of a field that starts at `offset` in an instruction of `length` bytes.
#[inline]
pub(super) fn field_at(offset: u8, length: u8) -> FieldForm {
    FieldForm::new(offset, length - offset >= 4)
}

pub(super) fn site_field(site: &Site, instruction: &[u8], target: u64) -> AddressField {
    let offset = site.field.number();
    let (kind, addend) = match site.kind {
        // The site does not say whether the CPU sign-extends the field. An address below 2 GiB must
        // therefore stay below, where both readings agree.
        SiteKind::Field(PointerForm::Absolute32) if target >> 31 == 0 => {
            (EdgeKind::Pointer32Signed, 0)
        }
        SiteKind::Field(PointerForm::Absolute32) => (EdgeKind::Pointer32, 0),
        SiteKind::Field(PointerForm::Absolute64) => (EdgeKind::Pointer64, 0),
        // The GOT does not move, so the field changes by as much as its target does.
        SiteKind::Field(PointerForm::FromGot) => {
            let stored = instruction[offset.into()..].first_chunk().copied();
            (
                EdgeKind::Pointer64,
                stored.map_or(0, u64::from_le_bytes).wrapping_sub(target) as i64,
            )
        }
        // A RIP-relative field counts from the end of its instruction.
        _ => (
            EdgeKind::Delta32,
            i64::from(offset) - i64::from(site.length),
        ),
    };
    AddressField {
        offset,
        kind,
        addend,
    }
}

pub(super) fn clear_field(site: &Site, instruction: &mut [u8]) {
    let rest = &mut instruction[site.field.number().into()..site.length.into()];
    rest.iter_mut().take(4).for_each(|byte| *byte = 0);
}

pub(super) fn constant_field(bytes: &[u8], address: u64, value: u64) -> Option<AddressField> {
    let mut decoder = decoder(bytes, address);
    let instruction = decoder.decode();
    let offsets = decoder.get_constant_offsets(&instruction);
    let field = |offset: usize, kind, addend| AddressField {
        offset: offset as u8,
        kind,
        addend,
    };
    if offsets.displacement_size() == 4 && instruction.memory_displacement64() == value {
        let offset = offsets.displacement_offset();
        return Some(match instruction.is_ip_rel_memory_operand() {
            true => field(
                offset,
                EdgeKind::Delta32,
                offset as i64 - instruction.len() as i64,
            ),
            false => field(offset, EdgeKind::Pointer32Signed, 0),
        });
    }
    let kind = match offsets.immediate_size() {
        4 => EdgeKind::Pointer32Signed,
        8 => EdgeKind::Pointer64,
        _ => return None,
    };
    (instruction.try_immediate(1).ok()? == value)
        .then(|| field(offsets.immediate_offset(), kind, 0))
}
