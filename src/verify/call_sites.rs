//! Reads an exception table (LSDA) as a personality routine would.

use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader};

use super::frames::{Changes, mix};
use crate::binary::Elf;

/// A longer list of actions or of permitted types is taken for a loop.
const LIST_LIMIT: usize = 4096;

/// What happens when an instruction throws.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Handling {
    /// Its function has no table.
    #[default]
    NoTable,
    /// The table leaves it out, so the program terminates.
    Unlisted,
    /// The exception goes on to the caller.
    Passes,
    Lands {
        pad: u64,
        /// A digest of the filters, and of the types that they stand for.
        actions: u32,
    },
    Unreadable,
}

struct Cursor<'a> {
    rest: EndianSlice<'a, LittleEndian>,
    end: u64,
}

impl<'a> Cursor<'a> {
    fn new(file: &Elf<'a>, address: u64) -> Self {
        let bytes = file.bytes_from(address);
        Self {
            rest: EndianSlice::new(bytes, LittleEndian),
            end: address + bytes.len() as u64,
        }
    }

    fn address(&self) -> u64 {
        self.end - self.rest.len() as u64
    }

    fn encoding(&mut self) -> Option<DwEhPe> {
        self.rest.read_u8().ok().map(DwEhPe)
    }

    /// Reads a length, and returns the address that lies so far after it.
    fn reach(&mut self) -> Option<u64> {
        let length = self.rest.read_uleb128().ok()?;
        self.address().checked_add(length)
    }

    fn number(&mut self, encoding: DwEhPe) -> Option<u64> {
        let rest = &mut self.rest;
        let value = match encoding.format() {
            gimli::DW_EH_PE_uleb128 => rest.read_uleb128(),
            gimli::DW_EH_PE_sleb128 => rest.read_sleb128().map(|it| it as u64),
            gimli::DW_EH_PE_udata2 => rest.read_u16().map(u64::from),
            gimli::DW_EH_PE_sdata2 => rest.read_i16().map(|it| it as u64),
            gimli::DW_EH_PE_udata4 => rest.read_u32().map(u64::from),
            gimli::DW_EH_PE_sdata4 => rest.read_i32().map(|it| it as u64),
            gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => {
                rest.read_u64()
            }
            _ => return None,
        };
        value.ok()
    }

    /// For an indirect pointer, the address of its slot.
    fn pointer(&mut self, encoding: DwEhPe) -> Option<u64> {
        let field = self.address();
        match (self.number(encoding)?, encoding.application()) {
            (0, _) => Some(0),
            (value, gimli::DW_EH_PE_absptr) => Some(value),
            (value, gimli::DW_EH_PE_pcrel) => Some(field.wrapping_add(value)),
            _ => None,
        }
    }
}

struct Handlers<'a> {
    file: &'a Elf<'a>,
    actions: u64,
    /// The encoding of the types, and the address that they count down from.
    types: Option<(DwEhPe, u64)>,
}

struct Header<'a> {
    pad_base: Option<u64>,
    encoding: DwEhPe,
    handlers: Handlers<'a>,
    records: Cursor<'a>,
}

impl<'a> Header<'a> {
    fn read(file: &'a Elf<'a>, address: u64) -> Option<Self> {
        let mut cursor = Cursor::new(file, address);
        let pad_base = match cursor.encoding()? {
            gimli::DW_EH_PE_omit => None,
            encoding => Some(cursor.pointer(encoding)?),
        };
        let types = match cursor.encoding()? {
            gimli::DW_EH_PE_omit => None,
            encoding => Some((encoding, cursor.reach()?)),
        };
        let encoding = cursor.encoding()?;
        let actions = cursor.reach()?;
        Some(Self {
            pad_base,
            encoding,
            handlers: Handlers {
                file,
                actions,
                types,
            },
            records: cursor,
        })
    }
}

/// Clang gives each section of a function a table, whose records seem to run on over the later
/// tables up to the actions that all share. Whether the next table follows `address`.
fn precedes_sibling(handlers: &Handlers, address: u64) -> bool {
    let aligned = address.next_multiple_of(4);
    let padding = handlers.file.bytes_in(address..aligned);
    padding.iter().all(|&byte| byte == 0)
        && Header::read(handlers.file, aligned)
            .is_some_and(|it| it.pad_base.is_some() && it.handlers.actions == handlers.actions)
}

/// Lists the call sites of the table at `address`, which describes the code from `start` on.
pub(super) fn read(
    file: &Elf,
    address: u64,
    start: u64,
    changes: &mut Changes<Handling>,
) -> Option<()> {
    let Header {
        pad_base,
        encoding,
        handlers,
        records: mut cursor,
    } = Header::read(file, address)?;
    changes.push(start, Handling::Unlisted);
    while cursor.address() < handlers.actions
        && !(pad_base.is_some() && precedes_sibling(&handlers, cursor.address()))
    {
        let first = start.wrapping_add(cursor.number(encoding)?);
        let end = first.wrapping_add(cursor.number(encoding)?);
        let handling = match (cursor.number(encoding)?, cursor.rest.read_uleb128().ok()?) {
            _ if !changes.covers(first) => break,
            (0, _) => Handling::Passes,
            (pad, action) => Handling::Lands {
                pad: pad_base.unwrap_or(start).wrapping_add(pad),
                actions: (handlers.digest(action)? >> 32) as u32,
            },
        };
        changes.push(first, handling);
        changes.push(end, Handling::Unlisted);
    }
    Some(())
}

impl Handlers<'_> {
    fn digest(&self, action: u64) -> Option<u64> {
        let Some(offset) = action.checked_sub(1) else {
            return Some(0);
        };
        let (mut address, mut digest) = (self.actions.checked_add(offset)?, 0);
        for _ in 0..LIST_LIMIT {
            let mut record = Cursor::new(self.file, address);
            let filter = record.rest.read_sleb128().ok()?;
            let meaning = match filter {
                0 => 0,
                1.. => self.type_at(filter as u64)?,
                _ => self.specification(!filter as u64)?,
            };
            digest = mix(mix(digest, filter as u64), meaning);
            let link = record.address();
            match record.rest.read_sleb128().ok()? {
                0 => return Some(digest),
                distance => address = link.wrapping_add_signed(distance),
            }
        }
        None
    }

    fn type_at(&self, index: u64) -> Option<u64> {
        let (encoding, base) = self.types?;
        let width = match encoding.format() {
            gimli::DW_EH_PE_udata2 | gimli::DW_EH_PE_sdata2 => 2,
            gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => 4,
            _ => 8,
        };
        let address = base.checked_sub(index.checked_mul(width)?)?;
        let target = Cursor::new(self.file, address).pointer(encoding)?;
        Some(mix(u64::from(encoding.is_indirect()) << 63, target))
    }

    fn specification(&self, offset: u64) -> Option<u64> {
        let mut list = Cursor::new(self.file, self.types?.1.checked_add(offset)?);
        let mut digest = 0;
        for _ in 0..LIST_LIMIT {
            match list.rest.read_uleb128().ok()? {
                0 => return Some(digest),
                index => digest = mix(digest, self.type_at(index)?),
            }
        }
        None
    }
}
