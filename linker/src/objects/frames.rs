//! Splits `.eh_frame` into its entries, so that each lives and dies with its function.

use std::borrow::Cow;
use std::ops::Range;

use object::LittleEndian as LE;

use super::file::{Object, Place, Relocation};
use crate::LinkError;

/// Where an entry names its CIE.
pub(super) const CIE_POINTER: u32 = 4;
/// Where an FDE names its code.
pub(super) const CODE_POINTER: u32 = 8;

/// One `.eh_frame` section, without the entries of code that is not loaded.
pub(super) struct FrameTable<'data> {
    pub(super) section: usize,
    pub(super) bytes: &'data [u8],
    /// In order of offset.
    pub(super) relocations: Cow<'data, [Relocation]>,
    pub(super) entries: Vec<Entry>,
}

/// A CIE or an FDE.
pub(super) struct Entry {
    pub(super) bytes: Range<u32>,
    pub(super) relocations: Range<u32>,
    /// For an FDE: the index of its CIE among the entries, and the section of its code.
    pub(super) describes: Option<(u32, u32)>,
}

impl<'data> FrameTable<'data> {
    pub(super) fn split(
        object: &Object<'data>,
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

        let mut entries = Vec::with_capacity(relocations.len() + 1);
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
            let mut entry = Entry {
                bytes: start..end,
                relocations: first as u32..last as u32,
                describes: None,
            };
            if let Some(distance @ 1..) = word(start + CIE_POINTER) {
                let cie = (start + CIE_POINTER).wrapping_sub(distance);
                let cie = cies.binary_search_by_key(&cie, |&(start, _)| start);
                let cie = cies[cie.map_err(|_| damaged("an entry names no CIE"))?].1;
                let code = relocations[first..last].first();
                if let Some(code) =
                    code.filter(|it| offset_of(it) == u64::from(start) + u64::from(CODE_POINTER))
                    && let Place::Section(code) = object.place(code.r_sym(LE, false) as usize)?
                    && is_loaded(code)
                {
                    entry.describes = Some((cie, code as u32));
                    entries.push(entry);
                }
            } else {
                cies.push((start, entries.len() as u32));
                entries.push(entry);
            }
            (start, first) = (end, last);
        }
        Ok(Self {
            section,
            bytes,
            relocations,
            entries,
        })
    }
}
