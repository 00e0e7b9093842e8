//! SystemTap's static probes: notes that each start with the address of a no-operation.

use anyhow::Result;
use relace_linker::AddressMap;

use super::copies;
use crate::Fate;
use crate::analysis::Survey;
use crate::emit::{Change, Patch};
use crate::input::{Elf, Note, Section, notes};
use crate::metadata::note::encode_note;
use crate::plan::Plan;

pub(super) const SECTION: &str = ".note.stapsdt";
const PROBE_NOTE: u32 = 3;

/// A probe's address, and the rest of its note. `None` for any other note.
fn probe<'data>(note: &Note<'data>) -> Option<(u64, &'data [u8])> {
    let is_probe = note.owner == b"stapsdt" && note.kind == PROBE_NOTE;
    let (address, rest) = note.content.split_first_chunk().filter(|_| is_probe)?;
    Some((u64::from_le_bytes(*address), rest))
}

pub(crate) fn addresses<'data>(file: &Elf<'data>) -> impl Iterator<Item = u64> {
    let notes = file.section(SECTION).into_iter().flat_map(notes);
    notes.filter_map(|note| Some(probe(&note)?.0))
}

/// The section's content, with a note for each copy of a probe that can run.
pub(super) fn rewrite(
    section: &Section,
    survey: &Survey,
    plan: &Plan,
    map: &AddressMap,
    patches: &[Patch],
) -> Result<Vec<u8>> {
    let jumps = patches.iter().filter(|patch| patch.change == Change::Jump);
    let mut jumps: Vec<_> = jumps.map(|patch| (patch.place, patch.end())).collect();
    jumps.sort_unstable();
    // A tracer that planted its trap there would break the jump.
    let is_overwritten = |address| {
        let earlier = &jumps[..jumps.partition_point(|jump| jump.0 <= address)];
        earlier.last().is_some_and(|jump| address < jump.1)
    };
    let mut bytes = Vec::with_capacity(section.data.len());
    for note in notes(section) {
        let Some((address, rest)) = probe(&note) else {
            bytes.extend(encode_note(note.owner, note.kind, note.content)?);
            continue;
        };
        let holder = survey.input.functions.containing(address);
        let old_copy_runs = holder.is_none_or(|id| plan.fate(id) != Fate::Reclaimed);
        let mut places = copies(survey, plan, map, address);
        places.extend((old_copy_runs && !is_overwritten(address)).then_some(address));
        for place in places {
            let content = [&place.to_le_bytes(), rest].concat();
            bytes.extend(encode_note(note.owner, note.kind, &content)?);
        }
    }
    Ok(bytes)
}
