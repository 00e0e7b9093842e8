//! Encodes the ELF header, the program headers, the section headers, and the notes that we add.

use anyhow::Result;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::{LittleEndian as LE, U16, U32, U64, pod};

use crate::binary::{INFO_PREFIX, Section, Segment, headers_size};
use crate::support::encoding::encode_note;

/// The `old` header with a new entry point, new counts of `segments` and `sections`, and the
/// section headers at the file offset `section_table`. It assumes that the program headers directly
/// follow it, and that `.shstrtab` is the last section.
pub(super) fn file_header(
    old: &FileHeader64<LE>,
    entry: u64,
    segments: usize,
    sections: usize,
    section_table: u64,
) -> FileHeader64<LE> {
    FileHeader64 {
        e_entry: U64::new(LE, entry),
        e_phoff: U64::new(LE, headers_size(0)),
        e_phnum: U16::new(LE, segments as u16),
        e_shoff: U64::new(LE, section_table),
        e_shnum: U16::new(LE, sections as u16),
        e_shstrndx: U16::new(LE, elf::SymbolSection(sections as u16 - 1)),
        ..*old
    }
}

pub(super) fn program_headers(segments: &[Segment]) -> Vec<u8> {
    let encode = |segment: &Segment| ProgramHeader64 {
        p_type: U32::new(LE, segment.kind),
        p_flags: U32::new(LE, segment.flags),
        p_offset: U64::new(LE, segment.offset),
        p_vaddr: U64::new(LE, segment.address),
        p_paddr: U64::new(LE, segment.physical_address),
        p_filesz: U64::new(LE, segment.file_size),
        p_memsz: U64::new(LE, segment.memory_size),
        p_align: U64::new(LE, segment.alignment),
    };
    pod::bytes_of_slice(&segments.iter().map(encode).collect::<Vec<_>>()).to_vec()
}

/// `names` holds the offset of each section's name in `.shstrtab`.
pub(super) fn section_headers(sections: &[Section], names: &[u32]) -> Vec<u8> {
    let encode = |(section, &name): (&Section, &u32)| SectionHeader64 {
        sh_name: U32::new(LE, name),
        sh_type: U32::new(LE, section.kind),
        sh_flags: U64::new(LE, section.flags),
        sh_addr: U64::new(LE, section.address),
        sh_offset: U64::new(LE, section.offset),
        sh_size: U64::new(LE, section.size),
        sh_link: U32::new(LE, section.link),
        sh_info: U32::new(LE, section.info),
        sh_addralign: U64::new(
            LE,
            if section.kind == elf::SHT_NULL {
                0
            } else {
                section.alignment
            },
        ),
        sh_entsize: U64::new(LE, section.entry_size),
    };
    pod::bytes_of_slice(&sections.iter().zip(names).map(encode).collect::<Vec<_>>()).to_vec()
}

/// The offset of the descriptor in a note whose owner is `GNU`.
pub(super) const GNU_NOTE_HEADER_SIZE: u64 = 16;

pub(super) fn gnu_note(kind: elf::NoteType, content: &[u8]) -> Result<Vec<u8>> {
    encode_note(b"GNU", kind.0, content)
}

/// The note that records our version and `flags`, in the form of BOLT's `.note.bolt_info`.
pub(super) fn info_note(flags: &str) -> Result<Vec<u8>> {
    let text = format!(
        "{INFO_PREFIX}{}, command line:{flags}",
        env!("CARGO_PKG_VERSION"),
    );
    gnu_note(elf::NT_GNU_GOLD_VERSION, text.as_bytes())
}
