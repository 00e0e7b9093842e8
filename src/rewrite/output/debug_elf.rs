//! Writes ELF files that hold only debug information: a separate debug file, a `.dwo` file, a
//! `.dwp` package, or the small file inside `.gnu_debugdata`.

use anyhow::{Context, Result};
use object::elf::FileHeader64;
use object::{LittleEndian as LE, U16, U64, elf, pod};

use super::sections::{OutputSectionTable, symtab_header};
use super::{OutputSections, SectionBody, UnloadedSection, headers, unloaded};
use crate::binary::{Section, Segment, Symbol, headers_size};
use crate::support::files::OutputFile;

/// Writes an ELF file whose header is based on that of the file `model`.
///
/// Its sections are the null section, `described`, `stored` and `.shstrtab`, in that order.
/// `described` stand for the loaded sections of the file that is being debugged, so that symbols
/// can refer to them.
pub(crate) fn write_debug_elf<'data>(
    output: &OutputFile,
    model: &[u8],
    segments: &[Segment],
    described: Vec<Section<'data>>,
    stored: Vec<UnloadedSection<'data>>,
) -> Result<()> {
    let (model, _) = pod::from_bytes::<FileHeader64<LE>>(model)
        .ok()
        .context("not an ELF file")?;
    let mut table = OutputSectionTable::default();
    table.headers.push(Section::default());
    for section in described {
        table.add(section, vec![section.data.into()]);
    }
    for UnloadedSection { header, body } in stored {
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
    for (index, chunks) in &table.contents {
        output.write_at(table.headers[*index].offset, &chunks.concat())?;
    }
    table.write_bodies(output)?;
    Ok(output.write_at(
        table_offset,
        &headers::section_headers(&table.headers, &names),
    )?)
}

/// A loaded section of the output as a debug file lists it: with its address and size, but no
/// bytes.
pub(crate) fn as_nobits<'a>(section: &Section<'a>) -> Section<'a> {
    Section {
        kind: elf::SHT_NOBITS,
        flags: elf::SectionFlags(section.flags.0 & !elf::SHF_INFO_LINK.0),
        link: 0,
        info: 0,
        data: &[],
        ..*section
    }
}

/// The `.symtab` and `.strtab` of a debug file, in which they must directly follow the headers of
/// the output's loaded sections. The first `locals` of the `symbols` are local.
pub(crate) fn symbol_sections(
    symbols: &[Symbol],
    locals: usize,
    names: Vec<u8>,
    output_sections: OutputSections,
) -> [UnloadedSection<'static>; 2] {
    let loaded = output_sections
        .headers
        .iter()
        .filter(|it| it.is_loaded())
        .count();
    // `.strtab` comes after the null section, the loaded ones and `.symtab`.
    let header = symtab_header(loaded as u32 + 2, locals as u32);
    let tables = [
        (header, pod::bytes_of_slice(symbols).to_vec()),
        (unloaded(b".strtab", elf::SHT_STRTAB, 1), names),
    ];
    tables.map(|(header, bytes)| UnloadedSection {
        header,
        body: SectionBody::Bytes(bytes.into()),
    })
}
