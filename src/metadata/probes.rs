//! SystemTap's static probes: notes that each start with the address of a no-operation.

use relace_linker::AddressMap;

use crate::input::{Elf, Section, notes};

pub(crate) const SECTION: &str = ".note.stapsdt";
const PROBE_NOTE: u32 = 3;

/// Each probe's address, after the offset in the section at which it is stored.
fn probes<'data>(section: &Section<'data>) -> impl Iterator<Item = (usize, u64)> + use<'data> {
    let probes = notes(section).filter(|note| note.owner == b"stapsdt" && note.kind == PROBE_NOTE);
    probes.filter_map(|note| {
        Some((
            note.offset,
            u64::from_le_bytes(*note.content.first_chunk()?),
        ))
    })
}

pub(crate) fn addresses<'data>(file: &Elf<'data>) -> impl Iterator<Item = u64> {
    file.section(SECTION)
        .into_iter()
        .flat_map(probes)
        .map(|(_, address)| address)
}

/// The section's content with every probe at the new copy of its instruction.
pub(crate) fn rewrite(section: &Section, map: &AddressMap) -> Vec<u8> {
    let mut bytes = section.data.to_vec();
    for (offset, address) in probes(section) {
        if let Some(moved) = map.output(address) {
            bytes[offset..offset + 8].copy_from_slice(&moved.to_le_bytes());
        }
    }
    bytes
}
