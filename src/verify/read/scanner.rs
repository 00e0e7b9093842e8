//! Reads the numbers and pointers that unwind entries and exception tables are made of.

use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader};

use super::{signed, unsigned};

/// Bytes that are read from front to back. Every method gives `None` if they run out.
#[derive(Clone, Copy)]
pub(crate) struct ByteScanner<'a> {
    pub(crate) rest: &'a [u8],
    end: u64,
}

impl<'a> ByteScanner<'a> {
    pub(crate) fn new(bytes: &'a [u8], address: u64) -> Self {
        Self {
            rest: bytes,
            end: address.wrapping_add(bytes.len() as u64),
        }
    }

    pub(crate) fn address(&self) -> u64 {
        self.end.wrapping_sub(self.rest.len() as u64)
    }

    #[inline]
    pub(crate) fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        self.rest.split_off(..usize::try_from(length).ok()?)
    }

    /// Takes the next `length` bytes, to be scanned by themselves.
    #[inline]
    pub(crate) fn split(&mut self, length: u64) -> Option<Self> {
        let address = self.address();
        Some(Self::new(self.take(length)?, address))
    }

    #[inline]
    pub(crate) fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    #[inline]
    fn leb128<T>(
        &mut self,
        read: impl Fn(&mut EndianSlice<LittleEndian>) -> Option<T>,
    ) -> Option<T> {
        let mut reader = EndianSlice::new(self.rest, LittleEndian);
        let value = read(&mut reader);
        self.rest = reader.slice();
        value
    }

    #[inline]
    pub(crate) fn uleb(&mut self) -> Option<u64> {
        self.leb128(|it| it.read_uleb128().ok())
    }

    #[inline]
    pub(crate) fn sleb(&mut self) -> Option<i64> {
        self.leb128(|it| it.read_sleb128().ok())
    }

    /// Reads a number in the format that the low bits of `encoding` name.
    #[inline]
    pub(crate) fn number(&mut self, encoding: DwEhPe) -> Option<u64> {
        match encoding.format() {
            gimli::DW_EH_PE_sdata4 => self.take(4).map(signed),
            gimli::DW_EH_PE_uleb128 => self.uleb(),
            gimli::DW_EH_PE_sleb128 => self.sleb().map(|it| it as u64),
            gimli::DW_EH_PE_udata2 => self.take(2).map(unsigned),
            gimli::DW_EH_PE_sdata2 => self.take(2).map(signed),
            gimli::DW_EH_PE_udata4 => self.take(4).map(unsigned),
            gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => {
                self.take(8).map(unsigned)
            }
            _ => None,
        }
    }

    /// Reads an encoded pointer. Zero stays zero, and an indirect one yields the address of its slot.
    #[inline]
    pub(crate) fn pointer(&mut self, encoding: DwEhPe) -> Option<u64> {
        let field = self.address();
        match (self.number(encoding)?, encoding.application()) {
            (0, gimli::DW_EH_PE_pcrel) => Some(0),
            (value, gimli::DW_EH_PE_absptr) => Some(value),
            (value, gimli::DW_EH_PE_pcrel) => Some(field.wrapping_add(value)),
            _ => None,
        }
    }
}
