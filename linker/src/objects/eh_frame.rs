//! Splits `.eh_frame` into its CIEs and FDEs, so that dead stripping can drop an FDE with its
//! function.
//!
//! Left as one block, the section would refer to every function of its object and keep them all
//! live. So each record becomes a block, and a function's block gets a `KeepAlive` edge to its FDE:
//!
//! ```text
//!         0        4             8
//! CIE     length   0             version, augmentation, ...
//! FDE     length   CIE pointer   address of the code, ...
//! ```
//!
//! The CIE pointer is the distance back to the FDE's CIE. It has no relocation, yet it changes when
//! records in between are dropped, so `blocks` adds an edge for it.

use std::borrow::Cow;
use std::ops::Range;

use object::LittleEndian as LE;

use super::file::{ObjectFile, Relocation, SymbolPlace};
use crate::LinkError;

/// The offset of the CIE pointer in an FDE. A CIE has zero there.
pub(super) const CIE_POINTER: u32 = 4;
/// The offset in an FDE of its code's address.
pub(super) const CODE_POINTER: u32 = 8;

/// One `.eh_frame` section, without the FDEs of code that is not loaded.
pub(super) struct EhFrameSection<'data> {
    pub(super) section: usize,
    pub(super) bytes: &'data [u8],
    /// In order of offset.
    pub(super) relocations: Cow<'data, [Relocation]>,
    pub(super) records: Vec<EhFrameRecord>,
}

/// A CIE or an FDE.
pub(super) struct EhFrameRecord {
    pub(super) bytes: Range<u32>,
    pub(super) relocations: Range<u32>,
    /// For an FDE: the index of its CIE among the records, and the input section of its code.
    pub(super) cie_and_code: Option<(u32, u32)>,
}

impl<'data> EhFrameSection<'data> {
    pub(super) fn split(
        object: &ObjectFile<'data>,
        section: usize,
        is_loaded: impl Fn(usize) -> bool,
    ) -> Result<Self, LinkError> {
        let damaged = |problem| object.damaged(format_args!("in .eh_frame, {problem}"));
        let bytes = object.data(section)?;
        let offset_of = |relocation: &Relocation| relocation.r_offset.get(LE);
        let mut relocations = object.relocations(section)?;
        if !relocations.is_sorted_by_key(offset_of) {
            relocations.to_mut().sort_by_key(offset_of);
        }
        let word = |at: u32| {
            Some(u32::from_le_bytes(
                *bytes.get(at as usize..)?.first_chunk()?,
            ))
        };

        let mut records = Vec::with_capacity(relocations.len() + 1);
        let mut cies: Vec<(u32, u32)> = Vec::new();
        let (mut start, mut first) = (0, 0);
        while let Some(length @ 1..) = word(start) {
            let end = length
                .checked_add(4)
                .and_then(|size| size.checked_add(start));
            let end = end.filter(|&end| length >= 4 && end as usize <= bytes.len());
            let end = end.ok_or_else(|| damaged("an entry has an impossible length"))?;
            let inside = relocations[first..]
                .iter()
                .take_while(|it| offset_of(it) < end.into());
            let last = first + inside.count();
            let mut record = EhFrameRecord {
                bytes: start..end,
                relocations: first as u32..last as u32,
                cie_and_code: None,
            };
            if let Some(distance @ 1..) = word(start + CIE_POINTER) {
                let cie = (start + CIE_POINTER).wrapping_sub(distance);
                let cie = cies.binary_search_by_key(&cie, |&(start, _)| start);
                let cie = cies[cie.map_err(|_| damaged("an entry names no CIE"))?].1;
                let code = relocations[first..last].first();
                if let Some(code) =
                    code.filter(|it| offset_of(it) == u64::from(start) + u64::from(CODE_POINTER))
                    && let SymbolPlace::Section(code) =
                        object.place(code.r_sym(LE, false) as usize)?
                    && is_loaded(code)
                {
                    record.cie_and_code = Some((cie, code as u32));
                    records.push(record);
                }
            } else {
                cies.push((start, records.len() as u32));
                records.push(record);
            }
            (start, first) = (end, last);
        }
        Ok(Self {
            section,
            bytes,
            relocations,
            records,
        })
    }
}
