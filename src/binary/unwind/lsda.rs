//! Reads a function's language-specific data area (LSDA), its table in `.gcc_except_table`. When a
//! call throws, the personality routine looks there for the *landing pad*: the code that runs
//! destructors or catches the exception.
//!
//! ```text
//! header            the base of landing pads, encodings, and where the type table ends
//! call-site table   for each range of code: start, length, landing pad, first action
//! action table      linked lists of filters: 0 cleans up, N catches type N, and a negative
//!                   filter is an exception specification
//! type table        pointers to `type_info`, indexed backwards from its end
//! specifications    lists of type indices, each ending in zero
//! ```
//!
//! Only the call-site table refers to code, so only that is decoded, to be rebuilt for the new
//! layout. The other three, here called the *handlers*, are copied. The format does not state their
//! sizes, so those are measured by following every action that a call site uses.
//!
//! An LSDA is found through its function's frame description entry (FDE).

use std::ops::Range;

use gimli::DwEhPe;

use super::Fde;
use crate::binary::Elf;
use crate::support::encoding::{Cursor, PointerEncoding, Unreadable};

/// A call site whose actions and exception specifications take more steps than this is taken for
/// damaged, as its list of actions may be a cycle.
const CHAIN_LIMIT: usize = 4096;

/// A record of the call-site table: what happens when the code in a range throws.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallSite {
    /// The input address at which the range starts.
    pub(crate) start: u64,
    /// The input address of the landing pad, or zero to go on unwinding.
    pub(crate) landing_pad: u64,
    pub(crate) length: u32,
    /// One more than the offset of the first action, or zero for clean-up only.
    pub(crate) action: u32,
}

/// The part of an LSDA that refers to code.
pub(crate) struct Lsda {
    /// Disjoint, by input address.
    pub(crate) call_sites: Vec<CallSite>,
}

/// The part of an LSDA that refers to no code: the actions, the types and the specifications.
#[derive(Clone, Copy)]
pub(crate) struct LsdaHandlers<'data> {
    /// From the action table to the end of the segment, as the format gives no size.
    pub(crate) actions: Cursor<'data>,
    /// The encoding of type entries, and the offset from `actions` at which they end.
    pub(crate) types: Option<(PointerEncoding, usize)>,
}

/// How much of each table of the handlers is used by some call sites.
#[derive(Clone, Copy, Default)]
pub(crate) struct HandlerExtent {
    pub(crate) action_bytes: usize,
    /// The highest index into the type table.
    pub(crate) types: usize,
    pub(crate) specification_bytes: usize,
}

/// What the header says, and where it puts the tables.
struct LsdaHeader<'data> {
    /// The address that landing pads count from, which is the function's start unless the header
    /// gives another.
    landing_pad_base: u64,
    /// The encoding of the numbers in the call-site table.
    encoding: DwEhPe,
    /// The call-site table.
    records: Cursor<'data>,
    handlers: LsdaHandlers<'data>,
}

impl Lsda {
    /// The landing pads of the function that `fde` describes, as far as its LSDA can be read.
    pub(crate) fn landing_pads(file: &Elf, fde: &Fde) -> impl Iterator<Item = u64> + use<> {
        let mut call_sites = Vec::new();
        if fde.lsda != 0 {
            read_call_sites(file, fde, &mut call_sites).ok();
        }
        call_sites
            .into_iter()
            .map(|site| site.landing_pad)
            .filter(|&pad| pad != 0)
    }

    /// Reads the LSDA of `fde`, if it has one, and checks that its handlers can be copied. Absolute
    /// type pointers in a position-independent file cannot, as they need dynamic relocations.
    pub(crate) fn read(file: &Elf, fde: &Fde) -> Result<Option<Self>, Unreadable> {
        if fde.lsda == 0 {
            return Ok(None);
        }
        let mut call_sites = Vec::new();
        let handlers = read_call_sites(file, fde, &mut call_sites)?;
        let extent = handlers.extent(&call_sites)?;
        for index in 1..=extent.types {
            let is_absolute = handlers
                .types
                .is_some_and(|(encoding, _)| encoding.is_absolute());
            handlers.type_entry(index)?;
            if is_absolute && file.is_position_independent() {
                return Err(Unreadable);
            }
        }
        Ok(Some(Self { call_sites }))
    }
}

/// Appends the records of the call-site table to `call_sites`, where they stay even if a later one
/// is damaged.
fn read_call_sites<'data>(
    file: &Elf<'data>,
    fde: &Fde,
    call_sites: &mut Vec<CallSite>,
) -> Result<LsdaHandlers<'data>, Unreadable> {
    let LsdaHeader {
        landing_pad_base,
        encoding,
        mut records,
        handlers,
    } = read_header(file, fde.address, fde.lsda)?;
    let has_own_base = file.bytes_from(fde.lsda).first() != Some(&gimli::DW_EH_PE_omit.0);
    while !records.rest().is_empty() {
        if has_own_base && starts_sibling(file, fde, &records, &handlers) {
            break;
        }
        let start = fde.address.wrapping_add(records.number(encoding)?);
        let previous_end = call_sites
            .last()
            .map_or(fde.address, |it| it.start + u64::from(it.length));
        // Personality routines stop at the first record that starts past the throwing address.
        if start >= fde.end() {
            break;
        } else if start < previous_end {
            return Err(Unreadable);
        }
        let length = records.number(encoding)?.try_into().or(Err(Unreadable))?;
        let pad = records.number(encoding)?;
        let action = records.unsigned()?.try_into().or(Err(Unreadable))?;
        let landing_pad = if pad == 0 {
            0
        } else {
            landing_pad_base.wrapping_add(pad)
        };
        call_sites.push(CallSite {
            start,
            landing_pad,
            length,
            action,
        });
    }
    Ok(handlers)
}

/// Whether the LSDA of another part of the same function starts at `records`, after padding.
///
/// When Clang splits a function into sections, each gets an LSDA, and all share one action table.
/// The action table has to follow the call-site table, so the stated length of each call-site table
/// runs on over the LSDAs of the later sections.
fn starts_sibling(file: &Elf, fde: &Fde, records: &Cursor, handlers: &LsdaHandlers) -> bool {
    let sibling = records.address().next_multiple_of(4);
    let padding = records.rest().get(..(sibling - records.address()) as usize);
    padding.is_some_and(|padding| padding.iter().all(|&byte| byte == 0))
        && read_header(file, fde.address, sibling)
            .is_ok_and(|it| it.handlers.actions.address() == handlers.actions.address())
}

/// Reads the header of the LSDA at `lsda`, which belongs to the code at `function`.
fn read_header<'data>(
    file: &Elf<'data>,
    function: u64,
    lsda: u64,
) -> Result<LsdaHeader<'data>, Unreadable> {
    let mut cursor = Cursor::new(file.bytes_from(lsda), lsda);
    let landing_pad_base = match DwEhPe(cursor.byte()?) {
        gimli::DW_EH_PE_omit => function,
        encoding if encoding.is_indirect() => return Err(Unreadable),
        encoding => cursor.pointer(encoding)?,
    };
    let types = match DwEhPe(cursor.byte()?) {
        gimli::DW_EH_PE_omit => None,
        encoding => {
            let distance = cursor.unsigned()?;
            Some((
                PointerEncoding::new(encoding)?,
                cursor.address().wrapping_add(distance),
            ))
        }
    };
    let encoding = DwEhPe(cursor.byte()?);
    if encoding != encoding.format() {
        return Err(Unreadable);
    }
    let length = cursor.unsigned()?;
    let records = cursor.take(length)?;
    let types =
        types.map(|(encoding, end)| (encoding, end.wrapping_sub(cursor.address()) as usize));
    Ok(LsdaHeader {
        landing_pad_base,
        encoding,
        records,
        handlers: LsdaHandlers {
            actions: cursor,
            types,
        },
    })
}

impl<'data> LsdaHandlers<'data> {
    /// Locates the handlers of `fde`, which must have an LSDA.
    pub(crate) fn read(file: &Elf<'data>, fde: &Fde) -> Result<Self, Unreadable> {
        read_header(file, fde.address, fde.lsda).map(|header| header.handlers)
    }

    /// A cursor at `offset` from the start of the action table.
    fn at(&self, offset: usize) -> Result<Cursor<'data>, Unreadable> {
        let mut cursor = self.actions;
        cursor.take(offset as u64)?;
        Ok(cursor)
    }

    /// The exception specifications, which follow the type entries.
    pub(crate) fn specifications(&self) -> Result<Cursor<'data>, Unreadable> {
        self.at(self.types.ok_or(Unreadable)?.1)
    }

    /// The address in an entry of the type table, which is zero for `catch (...)`. Entries count
    /// backwards from the table's end, starting at 1.
    pub(crate) fn type_entry(&self, index: usize) -> Result<u64, Unreadable> {
        let (encoding, end) = self.types.ok_or(Unreadable)?;
        let offset = index
            .checked_mul(encoding.width)
            .and_then(|it| end.checked_sub(it));
        self.at(offset.ok_or(Unreadable)?)?.pointer(encoding.raw)
    }

    /// Measures how much of the handlers `call_sites` use.
    pub(crate) fn extent(&self, call_sites: &[CallSite]) -> Result<HandlerExtent, Unreadable> {
        let mut extent = HandlerExtent::default();
        for run in call_sites
            .chunk_by(|a, b| a.action == b.action)
            .filter(|run| run[0].action != 0)
        {
            self.measure_chain(run[0].action as usize - 1, &mut extent)?;
        }
        Ok(extent)
    }

    /// Grows `extent` to cover the list of actions that starts at `offset`.
    fn measure_chain(
        &self,
        mut offset: usize,
        extent: &mut HandlerExtent,
    ) -> Result<(), Unreadable> {
        let offset_of = |cursor: &Cursor| (cursor.address() - self.actions.address()) as usize;
        let mut steps = 0..CHAIN_LIMIT;
        while steps.next().is_some() {
            let mut cursor = self.at(offset)?;
            match cursor.signed()? {
                filter @ 0.. => extent.types = extent.types.max(filter as usize),
                filter => self.measure_specification(!filter as u64, &mut steps, extent)?,
            }
            let link = offset_of(&cursor);
            let distance = cursor.signed()?;
            extent.action_bytes = extent.action_bytes.max(offset_of(&cursor));
            if distance == 0 {
                return Ok(());
            }
            offset = link
                .checked_add_signed(distance as isize)
                .ok_or(Unreadable)?;
        }
        Err(Unreadable)
    }

    /// Grows `extent` to cover the exception specification at `offset`, using up `steps`.
    fn measure_specification(
        &self,
        offset: u64,
        steps: &mut Range<usize>,
        extent: &mut HandlerExtent,
    ) -> Result<(), Unreadable> {
        let mut cursor = self.specifications()?;
        let start = cursor.address();
        cursor.take(offset)?;
        for _ in steps {
            match cursor.unsigned()? {
                0 => {
                    extent.specification_bytes = extent
                        .specification_bytes
                        .max((cursor.address() - start) as usize);
                    return Ok(());
                }
                index => extent.types = extent.types.max(index as usize),
            }
        }
        Err(Unreadable)
    }
}
