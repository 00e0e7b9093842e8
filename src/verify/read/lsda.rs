//! Reads an exception table (LSDA) as a personality routine would.

use gimli::DwEhPe;
use smallvec::SmallVec;

use super::eh_frame::ScannedFde;
use super::elf_view::ElfView;
use super::scanner::ByteScanner;
use super::unwind_rows::RuleNumbers;

/// A longer list of actions and permitted types is taken for a loop.
const LIST_LIMIT: usize = 4096;

/// What happens when an instruction throws.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ThrowOutcome {
    /// The function has no LSDA.
    #[default]
    NoTable,
    /// The call-site table has no record for the instruction, so the program terminates.
    Unlisted,
    /// The exception goes on to the caller.
    Passes,
    Lands {
        pad: u64,
        /// The number of the list of filters, each with the types that it stands for.
        actions: u32,
    },
    Unreadable,
}

fn scan<'a>(file: &ElfView<'a>, address: u64) -> ByteScanner<'a> {
    ByteScanner::new(file.bytes_from(address), address)
}

struct ScannedLsda<'a> {
    file: &'a ElfView<'a>,
    pad_base: Option<u64>,
    /// The encoding of the types, and the address that they count down from.
    types: Option<(DwEhPe, u64)>,
    encoding: DwEhPe,
    call_sites: ByteScanner<'a>,
    actions: u64,
}

/// Appends to `changes` what holds from each address on in the code of `fde`.
pub(crate) fn read(
    file: &ElfView,
    fde: &ScannedFde,
    numbers: &mut RuleNumbers,
    changes: &mut Vec<(u64, ThrowOutcome)>,
) -> Option<()> {
    let (table, start) = (ScannedLsda::read(file, fde.lsda)?, fde.code.start);
    let (mut records, mut listed) = (table.call_sites, start);
    changes.push((start, ThrowOutcome::Unlisted));
    while records.address() < table.actions && !table.precedes_sibling(records.address()) {
        let first = start.wrapping_add(records.number(table.encoding)?);
        let end = first.wrapping_add(records.number(table.encoding)?);
        let outcome = match (records.number(table.encoding)?, records.uleb()?) {
            _ if first >= fde.code.end => break,
            (0, _) => ThrowOutcome::Passes,
            (pad, action) => ThrowOutcome::Lands {
                pad: table.pad_base.unwrap_or(start).wrapping_add(pad),
                actions: table.actions_from(action, numbers)?,
            },
        };
        // The first record that covers an address counts, and none after one that starts past it.
        let first = first.max(listed);
        listed = end.max(first);
        changes.extend([(first, outcome), (listed, ThrowOutcome::Unlisted)]);
    }
    Some(())
}

impl<'a> ScannedLsda<'a> {
    fn read(file: &'a ElfView<'a>, address: u64) -> Option<Self> {
        let mut bytes = scan(file, address);
        // An offset counts from its own end.
        let offset_target = |bytes: &mut ByteScanner| bytes.uleb()?.checked_add(bytes.address());
        let pad_base = match DwEhPe(bytes.byte()?) {
            gimli::DW_EH_PE_omit => None,
            encoding => Some(
                bytes
                    .pointer(encoding)
                    .filter(|_| !encoding.is_indirect())?,
            ),
        };
        let types = match DwEhPe(bytes.byte()?) {
            gimli::DW_EH_PE_omit => None,
            encoding => Some((encoding, offset_target(&mut bytes)?)),
        };
        // Personality routines would add a base to the numbers of call sites, if it named one.
        let encoding = Some(DwEhPe(bytes.byte()?)).filter(|&it| it == it.format())?;
        let actions = offset_target(&mut bytes)?;
        Some(Self {
            file,
            pad_base,
            types,
            encoding,
            call_sites: bytes,
            actions,
        })
    }

    /// Whether another LSDA of the same function starts at `address`, padding aside. Clang gives each
    /// basic block section its own LSDA, and all of them share one action table. The call-site table
    /// of each claims to extend to that action table, across the later LSDAs.
    fn precedes_sibling(&self, address: u64) -> bool {
        let aligned = address.next_multiple_of(4);
        self.pad_base.is_some()
            && (self.file.bytes_in(address..aligned).iter()).all(|&byte| byte == 0)
            && Self::read(self.file, aligned)
                .is_some_and(|it| it.pad_base.is_some() && it.actions == self.actions)
    }

    fn actions_from(&self, action: u64, numbers: &mut RuleNumbers) -> Option<u32> {
        let Some(offset) = action.checked_sub(1) else {
            return Some(0);
        };
        let (mut address, mut list) = (
            self.actions.checked_add(offset)?,
            SmallVec::<[_; 16]>::new(),
        );
        while list.len() < LIST_LIMIT {
            let mut record = scan(self.file, address);
            let filter = record.sleb()?;
            list.push(filter as u64);
            if filter > 0 {
                list.push(self.type_at(filter as u64)?);
            } else if filter < 0 {
                // An exception specification lists the permitted types, up to a zero.
                let mut permitted = scan(self.file, self.types?.1.checked_add(!filter as u64)?);
                while let index @ 1.. = permitted.uleb()?
                    && list.len() < LIST_LIMIT
                {
                    list.extend([index, self.type_at(index)?]);
                }
                list.push(0);
            }
            let link = record.address();
            match record.sleb()? {
                0 if list.len() < LIST_LIMIT => return Some(numbers.of_list(&list)),
                distance => address = link.wrapping_add_signed(distance),
            }
        }
        None
    }

    /// The address of a type's description, or the complement of the address of a pointer to it.
    fn type_at(&self, index: u64) -> Option<u64> {
        let (encoding, base) = self.types?;
        let width = match encoding.format() {
            gimli::DW_EH_PE_udata2 | gimli::DW_EH_PE_sdata2 => 2,
            gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => 4,
            gimli::DW_EH_PE_uleb128 | gimli::DW_EH_PE_sleb128 => return None,
            _ => 8,
        };
        let address = base.checked_sub(index.checked_mul(width)?)?;
        let target = scan(self.file, address).pointer(encoding)?;
        Some(if encoding.is_indirect() && target != 0 {
            !target
        } else {
            target
        })
    }
}
