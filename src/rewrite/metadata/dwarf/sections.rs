//! Gives access to a file's debug sections as plain bytes, and makes their replacements.
//!
//! A compressed section is decompressed when it is first used, and its replacement is compressed
//! again, always with zlib. Both directions go through temporary files, to keep the use of memory
//! low.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::Compression;
use flate2::bufread::ZlibDecoder;
use flate2::write::ZlibEncoder;
use gimli::Reader as _;
use object::elf;
use relace_linker::InputFile;
use ruzstd::decoding::StreamingDecoder;
use tempfile::NamedTempFile;

use super::bytes::{FieldSlot, reader};
use crate::binary::Section;
use crate::rewrite::output::{SectionBody, UnloadedSection, unloaded};

/// Starts a section that is compressed in the old way, under a name that starts with `.zdebug`.
const LEGACY_MAGIC: &[u8] = b"ZLIB";
const BUFFER_SIZE: usize = 256 * 1024;
/// A higher level of compression would take several times as long as the rest of the update.
const EFFORT: Compression = Compression::new(2);

/// A section of the input that is not loaded.
pub(super) struct DebugSection<'data> {
    pub(super) header: Section<'data>,
    /// The decompressed bytes, or why there are none, once they have been asked for.
    unpacked: OnceLock<Result<InputFile, String>>,
}

/// The sections of one file that are not loaded.
pub(super) struct DebugSections<'data> {
    pub(super) list: Vec<DebugSection<'data>>,
    /// Where temporary files go.
    pub(super) folder: &'data Path,
}

impl<'data> DebugSection<'data> {
    fn is_legacy(&self) -> bool {
        self.header.name.starts_with(b".zdebug")
    }

    fn is_compressed(&self) -> bool {
        self.header.has(elf::SHF_COMPRESSED) || self.is_legacy()
    }

    /// Whether this is the section `name`, under that name or its `.zdebug` one.
    pub(super) fn is_named(&self, name: &str) -> bool {
        match self.is_legacy() {
            true => self.header.name[2..] == name.as_bytes()[1..],
            false => self.header.name == name.as_bytes(),
        }
    }

    /// This section for the output, with the same bytes, compressed or not.
    pub(super) fn unchanged(&self) -> UnloadedSection<'data> {
        UnloadedSection {
            header: self.plain_header(self.header.flags),
            body: SectionBody::Bytes(self.header.data.into()),
        }
    }

    /// The header without its group flag and its links, which mean nothing in the files that we
    /// write.
    fn plain_header(&self, flags: elf::SectionFlags) -> Section<'data> {
        Section {
            flags: elf::SectionFlags(flags.0 & !elf::SHF_GROUP.0),
            link: 0,
            info: 0,
            ..self.header
        }
    }

    /// Decompresses into a temporary file in `folder` and maps that, so that the system can take
    /// the memory back.
    fn unpack(&self, folder: &Path) -> Result<InputFile> {
        let mut packed = reader(self.header.data);
        let (method, size) = if self.is_legacy() {
            ensure!(*packed.split(4)? == *LEGACY_MAGIC, "its header is wrong");
            (elf::ELFCOMPRESS_ZLIB.0, packed.read_u64()?.swap_bytes())
        } else {
            let [method, size, _] = [packed.read_u64()?, packed.read_u64()?, packed.read_u64()?];
            (method as u32, size)
        };
        let mut rest = packed.slice();
        let mut file = BufWriter::with_capacity(BUFFER_SIZE, NamedTempFile::new_in(folder)?);
        let mut done = 0;
        // Linkers compress in parallel, which with zstd gives several frames.
        while done < size && !rest.is_empty() {
            let decoder: Box<dyn Read> = match method {
                _ if method == elf::ELFCOMPRESS_ZLIB.0 => Box::new(ZlibDecoder::new(&mut rest)),
                _ if method == elf::ELFCOMPRESS_ZSTD.0 => {
                    Box::new(StreamingDecoder::new(&mut rest)?)
                }
                _ => bail!("compression method {method} is unknown"),
            };
            done += io::copy(
                &mut decoder.take((size - done).saturating_add(1)),
                &mut file,
            )?;
        }
        ensure!(done == size, "its size is wrong");
        Ok(InputFile::open(file.into_inner()?.path())?)
    }
}

impl<'data> DebugSections<'data> {
    pub(super) fn new(sections: &[Section<'data>], folder: &'data Path) -> Self {
        let stored = (sections.iter()).filter(|it| !it.is_loaded() && it.kind != elf::SHT_NOBITS);
        let list = stored.map(|&header| DebugSection {
            header,
            unpacked: OnceLock::new(),
        });
        Self {
            list: list.collect(),
            folder,
        }
    }

    pub(super) fn find(&self, name: &str) -> Option<&DebugSection<'data>> {
        self.list.iter().find(|it| it.is_named(name))
    }

    /// The decompressed bytes of the section `name`, which are empty if there is no such section.
    pub(super) fn get(&self, name: &str) -> Result<&[u8]> {
        self.find(name).map_or(Ok(&[]), |it| self.bytes_of(it))
    }

    pub(super) fn bytes_of<'a>(&self, section: &'a DebugSection) -> Result<&'a [u8]> {
        if !section.is_compressed() {
            return Ok(section.header.data);
        }
        let unpack = || section.unpack(self.folder).map_err(|it| format!("{it:#}"));
        let name = section.header.name.escape_ascii();
        (section.unpacked.get_or_init(unpack).as_deref())
            .map_err(|cause| anyhow!("cannot decompress {name}: {cause}"))
    }

    /// The section `name` with new contents. The input need not have had such a section.
    pub(super) fn replace(
        &self,
        name: &'static str,
        body: SectionBody<'data>,
    ) -> Result<UnloadedSection<'data>> {
        match self.find(name) {
            Some(section) => self.replace_section(section, body),
            None => Ok(UnloadedSection {
                header: unloaded(name.as_bytes(), elf::SHT_PROGBITS, 1),
                body,
            }),
        }
    }

    /// `section` with new contents, which are compressed if the old ones were.
    pub(super) fn replace_section(
        &self,
        section: &DebugSection<'data>,
        body: SectionBody<'data>,
    ) -> Result<UnloadedSection<'data>> {
        let header = section.plain_header(section.header.flags);
        if !section.is_compressed() {
            return Ok(UnloadedSection { header, body });
        }
        let mut packed = SectionSpool::new(self.folder)?;
        if section.is_legacy() {
            packed.append(&[LEGACY_MAGIC, &body.size().to_be_bytes()].concat())?;
        } else {
            // An `Elf64_Chdr`: the method, the uncompressed size and the alignment.
            let fields = [elf::ELFCOMPRESS_ZLIB.0.into(), body.size(), 1];
            packed.append(fields.map(u64::to_le_bytes).as_flattened())?;
        }
        let mut encoder = ZlibEncoder::new(&mut packed.file, EFFORT);
        match body {
            SectionBody::Bytes(bytes) => encoder.write_all(&bytes)?,
            SectionBody::File(mut file, _) => {
                file.rewind()?;
                io::copy(
                    &mut BufReader::with_capacity(BUFFER_SIZE, file),
                    &mut encoder,
                )?;
            }
        }
        encoder.finish()?;
        let body = packed.finish()?;
        Ok(UnloadedSection { header, body })
    }
}

/// A new section that grows in a temporary file.
pub(super) struct SectionSpool {
    file: BufWriter<File>,
    size: u64,
}

impl SectionSpool {
    pub(super) fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).context("cannot make a temporary file")?;
        Ok(Self {
            file: BufWriter::with_capacity(BUFFER_SIZE, file),
            size: 0,
        })
    }

    /// Returns the offset of `bytes`.
    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<u64> {
        self.file.write_all(bytes)?;
        self.size += bytes.len() as u64;
        Ok(self.size - bytes.len() as u64)
    }

    /// Changes a field among the bytes that were appended.
    pub(super) fn set(&mut self, field: FieldSlot, value: u64) -> Result<()> {
        let mut bytes = vec![0; field.size];
        FieldSlot::new(0, field.size).set(&mut bytes, value)?;
        self.file.flush()?;
        Ok((self.file.get_ref()).write_all_at(&bytes, field.offset as u64)?)
    }

    pub(super) fn finish(self) -> Result<SectionBody<'static>> {
        let file = self.file.into_inner().map_err(|it| it.into_error())?;
        let size = file.metadata()?.len();
        Ok(SectionBody::File(file, size))
    }
}
