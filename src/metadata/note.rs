//! Writes ELF notes.

use anyhow::{Context, Result};

/// One note with four-byte alignment. `owner` has no terminator.
pub(crate) fn encode_note(owner: &[u8], kind: u32, content: &[u8]) -> Result<Vec<u8>> {
    let size = u32::try_from(content.len()).context("a note outgrows 4 GiB")?;
    let header = [owner.len() as u32 + 1, size, kind];
    let mut note: Vec<u8> = header.into_iter().flat_map(u32::to_le_bytes).collect();
    note.extend_from_slice(owner);
    note.resize((note.len() + 1).next_multiple_of(4), 0);
    note.extend_from_slice(content);
    note.resize(note.len().next_multiple_of(4), 0);
    Ok(note)
}
