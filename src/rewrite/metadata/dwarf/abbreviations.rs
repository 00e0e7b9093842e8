//! Rewrites abbreviation tables, so that the same bytes of a DIE can hold a range list.
//!
//! An abbreviation lists the names and forms of a DIE's attributes. No DIE may change its size, so
//! a `DW_AT_low_pc` and `DW_AT_high_pc` pair becomes a `DW_AT_ranges` that fits into the bytes of
//! the pair:
//!
//! ```text
//! bytes   input                        output
//! 8       DW_AT_low_pc   addr          DW_AT_entry_pc  addr
//! 4       DW_AT_high_pc  data8         DW_AT_ranges    sec_offset
//! 4                                    0x3fff          data4        padding
//! ```
//!
//! For the same reason, an attribute that can no longer be true is not removed, but is renamed to a
//! vendor attribute that readers skip. `patch` writes the values, and both files go by
//! [`RangesConversion::ranges_field`] to agree on where the list's offset lies.

use anyhow::Result;
use gimli::{DwAt, DwForm, DwTag, Encoding, Format, Reader as _};

use super::bytes::reader_at;
use crate::support::encoding::{push_signed, push_unsigned};

/// Vendor attributes without a meaning, which take up spare bytes. Readers skip them.
pub(super) const PADDING: [DwAt; 2] = [DwAt(0x3fff), DwAt(0x3ffe)];

/// `DW_AT_LLVM_stmt_sequence`: the offset of a function's one sequence in the line program. A
/// function may now have several sequences, so it becomes padding. Readers then search by address.
const LINE_SEQUENCE: DwAt = DwAt(0x3e0c);
/// `DW_FORM_LLVM_addrx_offset`: an index into `.debug_addr`, then four bytes to add to the entry.
const INDEX_AND_ADDEND: DwForm = DwForm(0x2001);
/// The attribute name that [`readable`] gives to those four bytes. No real attribute has it.
pub(super) const ADDEND: DwAt = DwAt(0xffff);
/// The bytes that become padding when an address that was an expression becomes an index.
pub(super) const EXPRESSION_PADDING: usize = 4;

/// Whether an attribute is a code address in the form of an expression, as only LLVM writes it.
pub(super) fn is_address_expression(name: DwAt, form: DwForm) -> bool {
    let is_address = matches!(
        name,
        gimli::DW_AT_low_pc
            | gimli::DW_AT_entry_pc
            | gimli::DW_AT_call_pc
            | gimli::DW_AT_call_return_pc
    );
    is_address && form == gimli::DW_FORM_exprloc
}

/// Which field of a `DW_AT_low_pc` and `DW_AT_high_pc` pair becomes `DW_AT_ranges`, and in what
/// form.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RangesField {
    /// The field of `DW_AT_high_pc` holds the list's section offset.
    OffsetInHigh,
    /// The field of `DW_AT_high_pc` holds a `DW_FORM_rnglistx` index, as a padded ULEB128.
    IndexInHigh,
    /// The field of `DW_AT_high_pc` is too small, so that of `DW_AT_low_pc` holds the offset.
    OffsetInLow,
}

/// The properties of a unit that decide how its pairs are converted. Units that share an
/// abbreviation table and agree in these also share the new table.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RangesConversion {
    pub(super) encoding: Encoding,
    /// Whether the unit has a table of range list offsets, which `DW_FORM_rnglistx` indexes.
    pub(super) has_offset_table: bool,
    /// Whether the unit is in a `.dwo` file or a package.
    pub(super) is_split: bool,
}

/// The size of a form, if it is one of those that are large enough to refer to a range list.
fn fixed_size(form: DwForm) -> Option<u8> {
    match form {
        gimli::DW_FORM_data4 => Some(4),
        gimli::DW_FORM_data8 | gimli::DW_FORM_addr => Some(8),
        _ => None,
    }
}

fn is_constant(form: DwForm) -> bool {
    matches!(
        form,
        gimli::DW_FORM_data1
            | gimli::DW_FORM_data2
            | gimli::DW_FORM_data4
            | gimli::DW_FORM_data8
            | gimli::DW_FORM_udata
            | gimli::DW_FORM_sdata
            | gimli::DW_FORM_implicit_const
    )
}

pub(super) fn is_unit(tag: DwTag) -> bool {
    matches!(
        tag,
        gimli::DW_TAG_compile_unit | gimli::DW_TAG_partial_unit | gimli::DW_TAG_skeleton_unit
    )
}

impl RangesConversion {
    /// Chooses the field for `DW_AT_ranges`, given the forms of the pair. Returns `None` if neither
    /// can hold it.
    pub(super) fn ranges_field(self, low: DwForm, high: DwForm) -> Option<RangesField> {
        let size = fixed_size(high).unwrap_or(0);
        let holds_offset = size >= self.encoding.format.word_size();
        match low {
            _ if self.has_offset_table && size > 0 && (self.is_split || !holds_offset) => {
                Some(RangesField::IndexInHigh)
            }
            _ if holds_offset => Some(RangesField::OffsetInHigh),
            gimli::DW_FORM_addr => Some(RangesField::OffsetInLow),
            _ => None,
        }
    }

    /// The form of a section offset. `DW_FORM_sec_offset` is new in version 4.
    fn offset_form(self) -> DwForm {
        match (self.encoding.version, self.encoding.format) {
            (4.., _) => gimli::DW_FORM_sec_offset,
            (_, Format::Dwarf32) => gimli::DW_FORM_data4,
            (_, Format::Dwarf64) => gimli::DW_FORM_data8,
        }
    }

    /// Converts one abbreviation.
    fn convert(self, tag: DwTag, attributes: &mut Vec<AttributeSpec>) {
        // As constants, these two count bytes from the start of a scope, which may no longer be
        // contiguous.
        for index in 0..attributes.len() {
            let AttributeSpec { name, form, .. } = attributes[index];
            let is_distance = matches!(name, gimli::DW_AT_entry_pc | gimli::DW_AT_start_scope)
                && self.encoding.version >= 4
                && is_constant(form);
            if is_distance {
                attributes[index].name = unused_name(attributes);
            }
        }
        let position = |name| attributes.iter().position(|it| it.name == name);
        let (Some(low), Some(high)) = (
            position(gimli::DW_AT_low_pc),
            position(gimli::DW_AT_high_pc),
        ) else {
            return;
        };
        let Some(ranges_field) = self.ranges_field(attributes[low].form, attributes[high].form)
        else {
            return;
        };
        // A unit keeps its `DW_AT_low_pc`, as that is the base address of its lists.
        if !is_unit(tag) && position(gimli::DW_AT_entry_pc).is_none() {
            attributes[low].name = gimli::DW_AT_entry_pc;
        }
        attributes[high].name = PADDING[1];
        let (index, form) = match ranges_field {
            RangesField::OffsetInHigh => (high, self.offset_form()),
            RangesField::IndexInHigh => (high, gimli::DW_FORM_rnglistx),
            RangesField::OffsetInLow => (low, self.offset_form()),
        };
        let size = fixed_size(attributes[index].form);
        (attributes[index].name, attributes[index].form) = (gimli::DW_AT_ranges, form);
        if ranges_field != RangesField::IndexInHigh && size > Some(self.encoding.format.word_size())
        {
            attributes.insert(index + 1, AttributeSpec::four_bytes(PADDING[0]));
        }
    }
}

/// An attribute specification: one name and form of an abbreviation.
struct AttributeSpec {
    name: DwAt,
    form: DwForm,
    /// The value of a `DW_FORM_implicit_const`.
    constant: Option<i64>,
}

impl AttributeSpec {
    fn four_bytes(name: DwAt) -> Self {
        Self {
            name,
            form: gimli::DW_FORM_data4,
            constant: None,
        }
    }
}

/// A vendor attribute name for padding that `attributes` do not use yet, as no DIE may have an
/// attribute twice.
fn unused_name(attributes: &[AttributeSpec]) -> DwAt {
    let mut names = (gimli::DW_AT_lo_user.0..PADDING[1].0).rev().map(DwAt);
    let unused = names.find(|&name| attributes.iter().all(|it| it.name != name));
    unused.unwrap_or(PADDING[1])
}

/// Replaces LLVM's extensions with standard forms of the same size. They depend on offsets and
/// addresses that may change even if this unit's code does not move, so every unit needs this.
fn standardise(attributes: &mut Vec<AttributeSpec>) {
    for index in (0..attributes.len()).rev() {
        let AttributeSpec { name, form, .. } = attributes[index];
        if name == LINE_SEQUENCE {
            attributes[index].name = unused_name(attributes);
        } else if form == INDEX_AND_ADDEND {
            attributes[index].form = gimli::DW_FORM_addrx;
        } else if is_address_expression(name, form) {
            attributes[index].form = gimli::DW_FORM_addrx;
            attributes.insert(
                index + 1,
                AttributeSpec::four_bytes(unused_name(attributes)),
            );
        }
    }
}

/// Returns the new version of the table at `offset`, and the size of the old one. `conversion` is
/// set if the unit describes moved code.
pub(super) fn rewrite(
    section: &[u8],
    offset: usize,
    conversion: Option<RangesConversion>,
) -> Result<(Vec<u8>, usize)> {
    edit(section, offset, |tag, attributes| {
        standardise(attributes);
        if let Some(conversion) = conversion {
            conversion.convert(tag, attributes);
        }
    })
}

/// The table at `offset` in a form that gimli can parse: each `DW_FORM_LLVM_addrx_offset` becomes
/// an index followed by an [`ADDEND`] attribute. It is used only to read the input.
pub(super) fn readable(section: &[u8], offset: usize) -> Result<Vec<u8>> {
    let split_addends = |_, attributes: &mut Vec<AttributeSpec>| {
        for index in (0..attributes.len()).rev() {
            if attributes[index].form == INDEX_AND_ADDEND {
                attributes[index].form = gimli::DW_FORM_addrx;
                attributes.insert(index + 1, AttributeSpec::four_bytes(ADDEND));
            }
        }
    };
    Ok(edit(section, offset, split_addends)?.0)
}

/// Copies the table at `offset`, applying `change` to each abbreviation. Also returns its old size.
fn edit(
    section: &[u8],
    offset: usize,
    change: impl Fn(DwTag, &mut Vec<AttributeSpec>),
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
            attributes.push(AttributeSpec {
                name,
                form,
                constant: constant.transpose()?,
            });
        }
        change(tag, &mut attributes);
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
