//! The encodings that unwind tables and Relace's own formats are made of: LEB128 numbers,
//! `DW_EH_PE` pointers and ELF notes. Everything is little-endian.

use anyhow::{Context, Result};
use gimli::leb128::write::Leb128;
use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader as _};
use relace_linker::{Batch, EdgeKind, Target};

/// A table is damaged, or uses a form that Relace does not support.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a damaged or unsupported record")]
pub(crate) struct Unreadable;

impl From<gimli::Error> for Unreadable {
    fn from(_: gimli::Error) -> Self {
        Self
    }
}

/// Reads a slice from front to back. It knows the address of each byte, which PC-relative pointers
/// need. Reading past the end is an error, never a panic.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<'data> {
    reader: EndianSlice<'data, LittleEndian>,
    /// The address just past the last byte.
    end: u64,
}

impl<'data> Cursor<'data> {
    pub(crate) fn new(bytes: &'data [u8], address: u64) -> Self {
        Self {
            reader: EndianSlice::new(bytes, LittleEndian),
            end: address + bytes.len() as u64,
        }
    }

    /// The address of the next byte to be read.
    pub(crate) fn address(&self) -> u64 {
        self.end - self.reader.len() as u64
    }

    /// The bytes that have not been read yet.
    pub(crate) fn rest(&self) -> &'data [u8] {
        self.reader.slice()
    }

    /// Takes the next `length` bytes as a cursor of their own.
    pub(crate) fn take(&mut self, length: u64) -> Result<Self, Unreadable> {
        let address = self.address();
        Ok(Self::new(
            self.reader.split(length as usize)?.slice(),
            address,
        ))
    }

    /// Reads a zero-terminated string, and returns it without the terminator.
    pub(crate) fn string(&mut self) -> Result<&'data [u8], Unreadable> {
        Ok(self.reader.read_null_terminated_slice()?.slice())
    }

    pub(crate) fn byte(&mut self) -> Result<u8, Unreadable> {
        Ok(self.reader.read_u8()?)
    }

    pub(crate) fn u16(&mut self) -> Result<u16, Unreadable> {
        Ok(self.reader.read_u16()?)
    }

    pub(crate) fn u32(&mut self) -> Result<u32, Unreadable> {
        Ok(self.reader.read_u32()?)
    }

    /// Reads an unsigned LEB128 number.
    pub(crate) fn unsigned(&mut self) -> Result<u64, Unreadable> {
        Ok(self.reader.read_uleb128()?)
    }

    /// Reads a signed LEB128 number.
    pub(crate) fn signed(&mut self) -> Result<i64, Unreadable> {
        Ok(self.reader.read_sleb128()?)
    }

    /// Reads a number in the format that `encoding` names, without adding any base to it.
    pub(crate) fn number(&mut self, encoding: DwEhPe) -> Result<u64, Unreadable> {
        Ok(match encoding.format() {
            gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => {
                self.reader.read_u64()?
            }
            gimli::DW_EH_PE_udata4 => self.u32()?.into(),
            gimli::DW_EH_PE_sdata4 => self.reader.read_i32()? as u64,
            gimli::DW_EH_PE_udata2 => self.u16()?.into(),
            gimli::DW_EH_PE_sdata2 => self.reader.read_i16()? as u64,
            gimli::DW_EH_PE_uleb128 => self.unsigned()?,
            gimli::DW_EH_PE_sleb128 => self.signed()? as u64,
            _ => return Err(Unreadable),
        })
    }

    /// Reads an absolute or PC-relative pointer. For an indirect encoding, the result is the
    /// address of the slot that holds the pointer. A stored zero is a null pointer in any encoding,
    /// as it is for unwinders.
    pub(crate) fn pointer(&mut self, encoding: DwEhPe) -> Result<u64, Unreadable> {
        let field = self.address();
        match (self.number(encoding)?, encoding.application()) {
            (0, _) => Ok(0),
            (value, gimli::DW_EH_PE_absptr) => Ok(value),
            (value, gimli::DW_EH_PE_pcrel) => Ok(field.wrapping_add(value)),
            _ => Err(Unreadable),
        }
    }
}

/// A `DW_EH_PE` pointer encoding that the linker can write.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PointerEncoding {
    pub(crate) raw: DwEhPe,
    /// The kind of linker edge that fills in such a pointer.
    pub(crate) edge: EdgeKind,
    /// The size of a pointer in bytes.
    pub(crate) width: usize,
}

impl PointerEncoding {
    pub(crate) fn new(raw: DwEhPe) -> Result<Self, Unreadable> {
        use gimli::{
            DW_EH_PE_absptr, DW_EH_PE_pcrel, DW_EH_PE_sdata4, DW_EH_PE_sdata8, DW_EH_PE_udata4,
            DW_EH_PE_udata8,
        };
        #[allow(non_upper_case_globals, reason = "the specification's names")]
        let (edge, width) = match (raw.application(), raw.format()) {
            (DW_EH_PE_pcrel, DW_EH_PE_sdata4) => (EdgeKind::Delta32, 4),
            (DW_EH_PE_absptr, DW_EH_PE_udata4) => (EdgeKind::Pointer32, 4),
            (DW_EH_PE_absptr, DW_EH_PE_sdata4) => (EdgeKind::Pointer32Signed, 4),
            (DW_EH_PE_pcrel, DW_EH_PE_absptr | DW_EH_PE_sdata8 | DW_EH_PE_udata8) => {
                (EdgeKind::Delta64, 8)
            }
            (DW_EH_PE_absptr, DW_EH_PE_absptr | DW_EH_PE_sdata8 | DW_EH_PE_udata8) => {
                (EdgeKind::Pointer64, 8)
            }
            _ => return Err(Unreadable),
        };
        Ok(Self { raw, edge, width })
    }

    /// Whether such a pointer would need a dynamic relocation in a position-independent file.
    pub(crate) fn is_absolute(self) -> bool {
        self.raw.application() == gimli::DW_EH_PE_absptr
    }

    /// Appends a pointer to `target`, or a null pointer, to the open block of `batch`.
    pub(crate) fn push(self, batch: &mut Batch, target: Option<Target>) {
        match target {
            Some(target) => batch.push_field(self.edge, target, 0),
            None => batch.extend(&[0; 8][..self.width]),
        }
    }
}

/// Turns an input address into a link target, and a null pointer into `None`.
pub(crate) fn unless_null(address: u64) -> Option<Target> {
    (address != 0).then_some(Target::Absolute(address))
}

/// Appends an unsigned LEB128 number.
pub(crate) fn push_unsigned(bytes: &mut Vec<u8>, value: u64) {
    bytes.extend_from_slice(Leb128::unsigned(value).bytes());
}

/// Appends a signed LEB128 number.
pub(crate) fn push_signed(bytes: &mut Vec<u8>, value: i64) {
    bytes.extend_from_slice(Leb128::signed(value).bytes());
}

/// Encodes one ELF note with four-byte alignment. The terminator of `owner` is added here.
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
