//! The kinds of well-formed file that Relace does not handle at all, and the note by which it
//! recognises its own output.

use anyhow::{Result, ensure};

use crate::binary::{Elf, notes};

/// The section that marks our own output.
pub(crate) const INFO_SECTION: &str = ".note.bolt_info";
/// The name of that section with `-bolt-info=0`.
pub(crate) const OWN_INFO_SECTION: &str = ".note.relace";
/// How the text of that note starts if Relace wrote it, and not BOLT.
pub(crate) const INFO_PREFIX: &str = "BOLT revision: relace ";

pub(crate) fn is_our_output(file: &Elf) -> bool {
    file.section(INFO_SECTION)
        .or(file.section(OWN_INFO_SECTION))
        .is_some_and(|section| {
            notes(section).any(|note| note.content.starts_with(INFO_PREFIX.as_bytes()))
        })
}

/// Refuses, with the cause, a Go program, an output of Relace, and a file without code.
pub(in crate::binary) fn check_supported(file: &Elf) -> Result<()> {
    let is_go = file.sections.iter().any(|section| {
        section.name.ends_with(b".gopclntab")
            || section.name == b".go.buildinfo"
            || notes(section).any(|note| note.owner == b"Go")
    });
    ensure!(
        !is_go,
        "a Go program: its runtime keeps its own tables of code addresses"
    );
    ensure!(
        !is_our_output(file),
        "already rewritten by Relace; start from the original file"
    );
    ensure!(
        file.sections
            .iter()
            .any(|section| section.is_executable() && !section.data.is_empty()),
        "it holds no code"
    );
    Ok(())
}
