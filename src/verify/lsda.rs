//! Reads an exception table (LSDA) as a personality routine would.

use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader};

use super::eh_frame::{FdeChangeWriter, mix};
use super::elf_view::ElfView;

/// A longer list of actions or of permitted types is taken for a loop.
const LIST_LIMIT: usize = 4096;

/// What happens when an instruction throws.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ThrowOutcome {
    /// The function has no LSDA.
    #[default]
    NoTable,
    /// The call-site table has no record for the instruction, so the program terminates.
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

struct LsdaScanner<'a> {
    rest: EndianSlice<'a, LittleEndian>,
    end: u64,
}

impl<'a> LsdaScanner<'a> {
    fn new(file: &ElfView<'a>, address: u64) -> Self {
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

    /// Reads an offset that counts from its own end, and returns the address that it leads to.
    fn offset_target(&mut self) -> Option<u64> {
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

    /// Reads an encoded pointer. An indirect one yields the address of its slot.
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

/// The action table and the type table of an LSDA.
struct CatchTables<'a> {
    file: &'a ElfView<'a>,
    actions: u64,
    /// The encoding of the types, and the address that they count down from.
    types: Option<(DwEhPe, u64)>,
}

struct ScannedLsdaHeader<'a> {
    pad_base: Option<u64>,
    encoding: DwEhPe,
    handlers: CatchTables<'a>,
    records: LsdaScanner<'a>,
}

impl<'a> ScannedLsdaHeader<'a> {
    fn read(file: &'a ElfView<'a>, address: u64) -> Option<Self> {
        let mut cursor = LsdaScanner::new(file, address);
        let pad_base = match cursor.encoding()? {
            gimli::DW_EH_PE_omit => None,
            encoding => Some(cursor.pointer(encoding)?),
        };
        let types = match cursor.encoding()? {
            gimli::DW_EH_PE_omit => None,
            encoding => Some((encoding, cursor.offset_target()?)),
        };
        let encoding = cursor.encoding()?;
        let actions = cursor.offset_target()?;
        Some(Self {
            pad_base,
            encoding,
            handlers: CatchTables {
                file,
                actions,
                types,
            },
            records: cursor,
        })
    }
}

/// Whether another LSDA of the same function starts at `address`, padding aside. Clang gives each
/// basic block section its own LSDA, and all of them share one action table. The call-site table of
/// each claims to extend to that action table, across the later LSDAs.
fn precedes_sibling(handlers: &CatchTables, address: u64) -> bool {
    let aligned = address.next_multiple_of(4);
    let padding = handlers.file.bytes_in(address..aligned);
    padding.iter().all(|&byte| byte == 0)
        && ScannedLsdaHeader::read(handlers.file, aligned)
            .is_some_and(|it| it.pad_base.is_some() && it.handlers.actions == handlers.actions)
}

/// Lists the call sites of the table at `address`, which describes the code from `start` on.
pub(super) fn read(
    file: &ElfView,
    address: u64,
    start: u64,
    changes: &mut FdeChangeWriter<ThrowOutcome>,
) -> Option<()> {
    let ScannedLsdaHeader {
        pad_base,
        encoding,
        handlers,
        records: mut cursor,
    } = ScannedLsdaHeader::read(file, address)?;
    changes.push(start, ThrowOutcome::Unlisted);
    while cursor.address() < handlers.actions
        && !(pad_base.is_some() && precedes_sibling(&handlers, cursor.address()))
    {
        let first = start.wrapping_add(cursor.number(encoding)?);
        let end = first.wrapping_add(cursor.number(encoding)?);
        let outcome = match (cursor.number(encoding)?, cursor.rest.read_uleb128().ok()?) {
            _ if !changes.covers(first) => break,
            (0, _) => ThrowOutcome::Passes,
            (pad, action) => ThrowOutcome::Lands {
                pad: pad_base.unwrap_or(start).wrapping_add(pad),
                actions: (handlers.digest(action)? >> 32) as u32,
            },
        };
        changes.push(first, outcome);
        changes.push(end, ThrowOutcome::Unlisted);
    }
    Some(())
}

impl CatchTables<'_> {
    fn digest(&self, action: u64) -> Option<u64> {
        let Some(offset) = action.checked_sub(1) else {
            return Some(0);
        };
        let (mut address, mut digest) = (self.actions.checked_add(offset)?, 0);
        for _ in 0..LIST_LIMIT {
            let mut record = LsdaScanner::new(self.file, address);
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
        let target = LsdaScanner::new(self.file, address).pointer(encoding)?;
        Some(mix(u64::from(encoding.is_indirect()) << 63, target))
    }

    fn specification(&self, offset: u64) -> Option<u64> {
        let mut list = LsdaScanner::new(self.file, self.types?.1.checked_add(offset)?);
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
