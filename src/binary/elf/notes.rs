//! Reads ELF notes, and finds the build id among them.

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::NoteIterator;

use super::{Elf, Section};

pub(crate) struct Note<'data> {
    /// The note's name, such as `GNU`, without its terminator.
    pub(crate) owner: &'data [u8],
    pub(crate) kind: u32,
    pub(crate) content: &'data [u8],
    /// Where the content starts in its section.
    pub(crate) offset: usize,
}

/// The notes of a section, up to the first damaged one. A section that is not `SHT_NOTE` has none.
pub(crate) fn notes<'data>(
    section: &Section<'data>,
) -> impl Iterator<Item = Note<'data>> + use<'data> {
    let data = if section.kind == elf::SHT_NOTE {
        section.data
    } else {
        &[]
    };
    let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, section.alignment, data).ok();
    std::iter::from_fn(move || {
        let note = notes.as_mut()?.next().ok()??;
        Some(Note {
            owner: note.name(),
            kind: note.n_type(LE).0,
            content: note.desc(),
            offset: note
                .desc()
                .as_ptr()
                .addr()
                .saturating_sub(data.as_ptr().addr()),
        })
    })
}

impl<'data> Elf<'data> {
    pub(crate) fn build_id(&self) -> Option<&'data [u8]> {
        Some(build_id_note(&self.sections)?.1.content)
    }
}

/// The note that holds the build id, with the index of its section.
pub(crate) fn build_id_note<'data>(sections: &[Section<'data>]) -> Option<(usize, Note<'data>)> {
    sections.iter().enumerate().find_map(|(index, section)| {
        notes(section)
            .find(|note| note.owner == b"GNU" && note.kind == elf::NT_GNU_BUILD_ID.0)
            .map(|note| (index, note))
    })
}
