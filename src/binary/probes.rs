//! Finds the input's probes: places in the code that tools know by their address. SystemTap's
//! static probes (USDT) are listed in notes for tracers, and LLVM's pseudo probes serve profile
//! generators.

use super::{Elf, Note, notes};

pub(crate) const SYSTEMTAP_SECTION: &str = ".note.stapsdt";
pub(crate) const PSEUDO_SECTION: &str = ".pseudo_probe";
const SYSTEMTAP_NOTE: u32 = 3;

/// Whether the file has probes of either kind.
pub(crate) fn are_in(file: &Elf) -> bool {
    let sections = [SYSTEMTAP_SECTION, PSEUDO_SECTION];
    sections.iter().any(|name| file.section(name).is_some())
}

/// Splits a SystemTap note into the probe's address and the rest of its content. Returns `None` for
/// any other note.
pub(crate) fn systemtap_probe<'data>(note: &Note<'data>) -> Option<(u64, &'data [u8])> {
    let is_probe = note.owner == b"stapsdt" && note.kind == SYSTEMTAP_NOTE;
    let (address, rest) = note.content.split_first_chunk().filter(|_| is_probe)?;
    Some((u64::from_le_bytes(*address), rest))
}

pub(crate) fn systemtap_addresses(file: &Elf) -> impl Iterator<Item = u64> {
    let notes = file.section(SYSTEMTAP_SECTION).into_iter().flat_map(notes);
    notes.filter_map(|note| Some(systemtap_probe(&note)?.0))
}
