//! Reads the DIEs of a unit, and finds the attributes that hold an address, a list or an
//! expression.
//!
//! gimli decodes the values. This file adds the position of each value, so that `patch` can
//! overwrite it, and support for LLVM's ways of writing an address as a sum.

use anyhow::{Context, Result, ensure};
use gimli::{
    Abbreviations, Attribute, AttributeSpecification, AttributeValue, DebugAbbrev,
    DebugAbbrevOffset, DebugAddrIndex, DebugInfo, DebugTypes, DwAt, DwTag, Encoding, EntriesRaw,
    Reader as _, UnitHeader, UnitType,
};

use super::abbreviations::{self, ADDEND, is_address_expression};
use super::bytes::{ADDRESS_SIZE, DwarfReader, DwarfRecord, FieldSlot, reader};

const DWO_ID_SIZE: usize = 8;

/// An attribute of a DIE, and where its value lies in the unit.
#[derive(Clone, Copy)]
pub(super) struct AttributeField<'a> {
    pub(super) attribute: Attribute<DwarfReader<'a>>,
    pub(super) slot: FieldSlot,
    /// Set if the value is an address that is written as a sum.
    pub(super) sum: Option<AddressSum>,
}

/// An address that is written as an entry of `.debug_addr` plus a constant. Clang saves entries
/// this way under `-minimize-addr-in-v5`.
#[derive(Clone, Copy)]
pub(super) struct AddressSum {
    pub(super) index: usize,
    pub(super) addend: u64,
}

impl AddressSum {
    /// Consumes `DW_OP_addrx, DW_OP_const4u, DW_OP_plus` from the front of `expression`, if it
    /// starts with those.
    pub(super) fn take_from(expression: &mut DwarfReader) -> Option<Self> {
        let mut rest = *expression;
        let expect = |rest: &mut DwarfReader, opcode: gimli::DwOp| {
            rest.read_u8().ok().filter(|&it| it == opcode.0)
        };
        expect(&mut rest, gimli::DW_OP_addrx)?;
        let index = rest.read_uleb128().ok()? as usize;
        expect(&mut rest, gimli::DW_OP_const4u)?;
        let addend = rest.read_u32().ok()?.into();
        expect(&mut rest, gimli::DW_OP_plus)?;
        *expression = rest;
        Some(Self { index, addend })
    }
}

impl<'a> AttributeField<'a> {
    /// The attribute's value. For a sum, this is only the index, without the addend.
    pub(super) fn value(&self) -> AttributeValue<DwarfReader<'a>> {
        match self.sum {
            Some(sum) => AttributeValue::DebugAddrIndex(DebugAddrIndex(sum.index)),
            None => self.attribute.value(),
        }
    }

    /// The value as an offset into another section.
    pub(super) fn offset(&self) -> Result<usize> {
        let value = self.attribute.raw_value();
        let offset = value
            .offset_value()
            .or(value.udata_value().map(|it| it as usize));
        offset.with_context(|| format!("{} has an unknown form", self.attribute.name()))
    }
}

/// A debugging information entry, with those of its attributes that were asked for.
pub(super) struct Die<'a> {
    pub(super) tag: DwTag,
    pub(super) fields: Vec<AttributeField<'a>>,
}

impl<'a> Die<'a> {
    pub(super) fn get(&self, name: DwAt) -> Option<&AttributeField<'a>> {
        self.fields.iter().find(|it| it.attribute.name() == name)
    }

    /// The attribute under its standard `name`, or else under `other`, that of the GNU extension
    /// before it.
    pub(super) fn either(&self, name: DwAt, other: DwAt) -> Option<&AttributeField<'a>> {
        self.get(name).or_else(|| self.get(other))
    }

    /// Replaces `self` with the next DIE, keeping the attributes that are wanted. A null entry has
    /// none.
    fn read(
        &mut self,
        entries: &mut EntriesRaw<DwarfReader<'a>>,
        is_wanted: impl Fn(&AttributeSpecification) -> bool,
    ) -> Result<()> {
        self.fields.clear();
        let Some(abbreviation) = entries.read_abbreviation()? else {
            return Ok(());
        };
        self.tag = abbreviation.tag();
        let mut rest = abbreviation.attributes();
        while let Some(index) = rest.iter().position(&is_wanted) {
            entries.skip_attributes(&rest[..index])?;
            let start = entries.next_offset().0;
            let is_indirect = rest[index].form() == gimli::DW_FORM_indirect;
            ensure!(!is_indirect, "{} has an indirect form", rest[index].name());
            let attribute = entries.read_attribute(rest[index])?;
            rest = &rest[index + 1..];
            let sum = match attribute.raw_value() {
                AttributeValue::DebugAddrIndex(DebugAddrIndex(index))
                    if let Some(&next) = rest.first().filter(|it| it.name() == ADDEND) =>
                {
                    rest = &rest[1..];
                    let addend = entries.read_attribute(next)?.udata_value();
                    addend.map(|addend| AddressSum { index, addend })
                }
                AttributeValue::Exprloc(mut it)
                    if is_address_expression(attribute.name(), attribute.form()) =>
                {
                    let sum = AddressSum::take_from(&mut it.0).filter(|_| it.0.is_empty());
                    Some(sum.context("an address is an unknown expression")?)
                }
                _ => None,
            };
            let slot = FieldSlot::new(start, entries.next_offset().0 - start);
            self.fields.push(AttributeField {
                attribute,
                slot,
                sum,
            });
        }
        Ok(entries.skip_attributes(rest)?)
    }
}

/// The abbreviation table that a thread parsed last, with its offset. Neighbouring units often
/// share one.
#[derive(Default)]
pub(super) struct AbbreviationCache(Option<(usize, Abbreviations)>);

/// A compilation unit or type unit of the input.
pub(super) struct DwarfUnit<'a, 'parsed> {
    pub(super) bytes: &'a [u8],
    pub(super) header: UnitHeader<DwarfReader<'a>>,
    /// The unit's own DIE, with all its attributes.
    pub(super) root: Die<'a>,
    /// The DIEs after the root.
    rest: EntriesRaw<'parsed, DwarfReader<'a>>,
}

impl<'a, 'parsed> DwarfUnit<'a, 'parsed> {
    /// `is_in_types` says that `record` is in `.debug_types`, whose units have another header.
    /// `abbreviations` is all of `.debug_abbrev`.
    pub(super) fn read(
        record: &DwarfRecord<'a>,
        is_in_types: bool,
        abbreviations: &[u8],
        cache: &'parsed mut AbbreviationCache,
    ) -> Result<Self> {
        let header = match is_in_types {
            true => DebugTypes::from(reader(record.bytes)).units().next()?,
            false => DebugInfo::from(reader(record.bytes)).units().next()?,
        };
        let header = header.context("it is empty")?;
        ensure!(
            usize::from(header.address_size()) == ADDRESS_SIZE,
            "its addresses are not of 64 bits"
        );
        let offset = header.debug_abbrev_offset();
        let parsed = match cache.0.take().filter(|it| it.0 == offset.0) {
            Some((_, parsed)) => parsed,
            None => {
                let parsed = abbreviations::readable(abbreviations, offset.0)?;
                DebugAbbrev::from(reader(&parsed)).abbreviations(DebugAbbrevOffset(0))?
            }
        };
        let mut rest = header.entries_raw(&cache.0.insert((offset.0, parsed)).1, None)?;
        let mut root = Die {
            tag: gimli::DW_TAG_null,
            fields: Vec::new(),
        };
        root.read(&mut rest, |_| true)?;
        Ok(Self {
            bytes: record.bytes,
            header,
            root,
            rest,
        })
    }

    pub(super) fn encoding(&self) -> Encoding {
        self.header.encoding()
    }

    /// The attribute that says where the unit's table in `.debug_addr` starts.
    pub(super) fn address_base(&self) -> Option<&AttributeField<'a>> {
        (self.root).either(gimli::DW_AT_addr_base, gimli::DW_AT_GNU_addr_base)
    }

    /// The header's `debug_abbrev_offset` field.
    pub(super) fn abbreviations_slot(&self) -> FieldSlot {
        let Encoding {
            format, version, ..
        } = self.encoding();
        let before = format.initial_length_size() + if version >= 5 { 4 } else { 2 };
        FieldSlot::new(before.into(), format.word_size())
    }

    /// The field of the DWO id, which pairs a skeleton unit with its split unit. It is in the
    /// header from version 5 on, and an attribute before that.
    pub(super) fn id_slot(&self) -> Option<FieldSlot> {
        match self.header.type_() {
            UnitType::Skeleton(_) | UnitType::SplitCompilation(_) => Some(FieldSlot::new(
                self.header.header_size() - DWO_ID_SIZE,
                DWO_ID_SIZE,
            )),
            _ => self.root.get(gimli::DW_AT_GNU_dwo_id).map(|it| it.slot),
        }
    }

    /// Calls `found` for each DIE after the root that has an attribute which may hold an address, a
    /// list or an expression. The DIE has only those attributes.
    pub(super) fn visit(&self, mut found: impl FnMut(&Die<'a>) -> Result<()>) -> Result<()> {
        // Before version 4, section offsets and expressions had no forms of their own.
        let is_before_v4 = self.encoding().version < 4;
        let is_wanted = |it: &AttributeSpecification| match it.form() {
            gimli::DW_FORM_addr
            | gimli::DW_FORM_addrx
            | gimli::DW_FORM_addrx1
            | gimli::DW_FORM_addrx2
            | gimli::DW_FORM_addrx3
            | gimli::DW_FORM_addrx4
            | gimli::DW_FORM_GNU_addr_index
            | gimli::DW_FORM_sec_offset
            | gimli::DW_FORM_loclistx
            | gimli::DW_FORM_rnglistx
            | gimli::DW_FORM_exprloc
            | gimli::DW_FORM_indirect => true,
            gimli::DW_FORM_data4 | gimli::DW_FORM_data8 | gimli::DW_FORM_block1 if is_before_v4 => {
                true
            }
            _ => it.name() == gimli::DW_AT_high_pc,
        };
        let mut entries = self.rest.clone();
        let mut die = Die {
            tag: gimli::DW_TAG_null,
            fields: Vec::new(),
        };
        while !entries.is_empty() {
            die.read(&mut entries, is_wanted)?;
            if !die.fields.is_empty() {
                found(&die)?;
            }
        }
        Ok(())
    }
}
