//! Turns each pair of `DW_AT_low_pc` and `DW_AT_high_pc` into `DW_AT_ranges` of the same size.
//!
//! No entry changes its offset, so references, expressions and the indexes of names stay right.

use anyhow::Result;
use gimli::{DwAt, DwForm, DwTag, Encoding, Format, Reader as _};

use super::bytes::reader_at;
use crate::encoding::{push_signed, push_unsigned};

/// Vendor attributes without a meaning, which take up spare bytes. Readers skip them.
pub(super) const PADDING: [DwAt; 2] = [DwAt(0x3fff), DwAt(0x3ffe)];

/// Which of the pair's fields names the list of ranges, and how.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    OffsetInHigh,
    IndexInHigh,
    OffsetInLow,
}

/// What a unit's shapes depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Conversion {
    pub(super) encoding: Encoding,
    /// The unit has a table through which lists are named by index.
    pub(super) has_table: bool,
    pub(super) is_split: bool,
}

fn fixed_size(form: DwForm) -> Option<u8> {
    match form {
        gimli::DW_FORM_data4 => Some(4),
        gimli::DW_FORM_data8 | gimli::DW_FORM_addr => Some(8),
        _ => None,
    }
}

pub(super) fn is_unit(tag: DwTag) -> bool {
    matches!(
        tag,
        gimli::DW_TAG_compile_unit | gimli::DW_TAG_partial_unit | gimli::DW_TAG_skeleton_unit
    )
}

impl Conversion {
    /// `None` if the pair has no room.
    pub(super) fn shape(self, low: DwForm, high: DwForm) -> Option<Shape> {
        let room = fixed_size(high).unwrap_or(0);
        let holds_offset = room >= self.encoding.format.word_size();
        match low {
            _ if self.has_table && room > 0 && (self.is_split || !holds_offset) => {
                Some(Shape::IndexInHigh)
            }
            _ if holds_offset => Some(Shape::OffsetInHigh),
            gimli::DW_FORM_addr => Some(Shape::OffsetInLow),
            _ => None,
        }
    }

    fn offset_form(self) -> DwForm {
        match (self.encoding.version, self.encoding.format) {
            (4.., _) => gimli::DW_FORM_sec_offset,
            (_, Format::Dwarf32) => gimli::DW_FORM_data4,
            (_, Format::Dwarf64) => gimli::DW_FORM_data8,
        }
    }

    fn convert(self, tag: DwTag, attributes: &mut Vec<Attribute>) {
        let position = |name| attributes.iter().position(|it| it.name == name);
        let (Some(low), Some(high)) = (
            position(gimli::DW_AT_low_pc),
            position(gimli::DW_AT_high_pc),
        ) else {
            return;
        };
        let Some(shape) = self.shape(attributes[low].form, attributes[high].form) else {
            return;
        };
        if !is_unit(tag) && position(gimli::DW_AT_entry_pc).is_none() {
            attributes[low].name = gimli::DW_AT_entry_pc;
        }
        attributes[high].name = PADDING[1];
        let (index, form) = match shape {
            Shape::OffsetInHigh => (high, self.offset_form()),
            Shape::IndexInHigh => (high, gimli::DW_FORM_rnglistx),
            Shape::OffsetInLow => (low, self.offset_form()),
        };
        let room = fixed_size(attributes[index].form);
        (attributes[index].name, attributes[index].form) = (gimli::DW_AT_ranges, form);
        if shape != Shape::IndexInHigh && room > Some(self.encoding.format.word_size()) {
            let padding = Attribute {
                name: PADDING[0],
                form: gimli::DW_FORM_data4,
                constant: None,
            };
            attributes.insert(index + 1, padding);
        }
    }
}

struct Attribute {
    name: DwAt,
    form: DwForm,
    constant: Option<i64>,
}

/// The table at `offset`, converted if there is a `conversion`, and its size in `section`.
pub(super) fn rewrite(
    section: &[u8],
    offset: usize,
    conversion: Option<Conversion>,
) -> Result<(Vec<u8>, usize)> {
    let mut old = reader_at(section, offset)?;
    let mut new = Vec::new();
    let mut attributes = Vec::new();
    while !old.is_empty()
        && let code @ 1.. = old.read_uleb128()?
    {
        let tag = DwTag(old.read_uleb128_u16()?);
        push_unsigned(&mut new, code);
        push_unsigned(&mut new, tag.0.into());
        new.push(old.read_u8()?);
        while let (name @ 1.., form) = (old.read_uleb128_u16()?, old.read_uleb128_u16()?) {
            let (name, form) = (DwAt(name), DwForm(form));
            let constant = (form == gimli::DW_FORM_implicit_const).then(|| old.read_sleb128());
            attributes.push(Attribute {
                name,
                form,
                constant: constant.transpose()?,
            });
        }
        if let Some(conversion) = conversion {
            conversion.convert(tag, &mut attributes);
        }
        for attribute in attributes.drain(..) {
            push_unsigned(&mut new, attribute.name.0.into());
            push_unsigned(&mut new, attribute.form.0.into());
            if let Some(constant) = attribute.constant {
                push_signed(&mut new, constant);
            }
        }
        new.extend([0, 0]);
    }
    new.push(0);
    Ok((new, section.len() - offset - old.len()))
}
