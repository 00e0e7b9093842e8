//! Writes ELF files that hold only debug information: a separate debug file, a `.dwo` file, a
//! `.dwp` package, or the small file inside `.gnu_debugdata`.

use anyhow::{Context, Result};
use object::elf::FileHeader64;
use object::{LittleEndian as LE, U16, U64, elf, pod};

use super::sections::SectionTable;
use super::{Unloaded, headers};
use crate::binary::{Section, Segment, headers_size};
use crate::support::files::OutputFile;

/// Writes an ELF file whose header is based on that of the file `model`.
///
/// Its sections are the null section, `described`, `stored` and `.shstrtab`, in that order.
/// `described` stand for the loaded sections of the file that is being debugged, so that symbols
/// can refer to them.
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
