//! Sections too large to hold in memory, and the ELF files of debug information beside the output.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use object::elf::FileHeader64;
use object::{LittleEndian as LE, U16, U64, elf, pod};

use super::sections::SectionTable;
use super::{OutputFile, headers};
use crate::input::{Section, Segment, headers_size};

const COPY_SIZE: usize = 1 << 20;

pub(crate) enum Body<'data> {
    Bytes(Cow<'data, [u8]>),
    /// A temporary file, and its size.
    File(File, u64),
}

/// A section that is not loaded. Its place and size are worked out when it is written.
pub(crate) struct Unloaded<'data> {
    pub(crate) header: Section<'data>,
    pub(crate) body: Body<'data>,
}

impl Body<'_> {
    pub(crate) fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, size) => *size,
        }
    }

    pub(super) fn write(&self, output: &OutputFile, offset: u64) -> io::Result<()> {
        match self {
            Self::Bytes(bytes) => output.write_at(offset, bytes),
            Self::File(file, size) => {
                let mut buffer = vec![0; COPY_SIZE.min(*size as usize)];
                (0..*size).step_by(COPY_SIZE).try_for_each(|done| {
                    let part = &mut buffer[..COPY_SIZE.min((size - done) as usize)];
                    file.read_exact_at(part, done)?;
                    output.write_at(offset + done, part)
                })
            }
        }
    }
}

/// Writes a file with the ELF header of `model`, whose sections are `described` and then `stored`.
pub(crate) fn write_companion<'data>(
    output: &OutputFile,
    model: &[u8],
    segments: &[Segment],
    described: Vec<Section<'data>>,
    stored: Vec<Unloaded<'data>>,
) -> Result<()> {
    let (model, _) = pod::from_bytes::<FileHeader64<LE>>(model)
        .ok()
        .context("not an ELF file")?;
    let mut table = SectionTable::default();
    table.headers.push(Section::default());
    for section in described {
        table.add(section, vec![section.data.into()]);
    }
    for Unloaded { header, body } in stored {
        let index = table.add(header, Vec::new());
        table.bodies.push((index as usize, body));
    }
    let names = table.add_names();
    anyhow::ensure!(
        names.len() < elf::SHN_LORESERVE.into(),
        "it has too many sections"
    );
    let table_offset = table
        .place_contents(headers_size(segments.len()))
        .next_multiple_of(8);
    let mut header = headers::file_header(
        model,
        model.e_entry.get(LE),
        segments.len(),
        names.len(),
        table_offset,
    );
    if segments.is_empty() {
        (header.e_phoff, header.e_phentsize) = (U64::new(LE, 0), U16::new(LE, 0));
    }
    output.write_at(0, pod::bytes_of(&header))?;
    output.write_at(headers_size(0), &headers::program_headers(segments))?;
    for (index, pieces) in &table.contents {
        output.write_at(table.headers[*index].offset, &pieces.concat())?;
    }
    table.write_bodies(output)?;
    Ok(output.write_at(
        table_offset,
        &headers::section_headers(&table.headers, &names),
    )?)
}
