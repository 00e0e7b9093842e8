//! `.note.bolt_bat`: BOLT Address Translation (BAT), in the layout of BOLT 22.
//!
//! The note has a record for each *fragment*, a contiguous piece of a function's new code. The
//! first fragments of all functions form the hot table, and the other fragments the cold table. A
//! record lists *entries*, each of which pairs an output address with an offset in the input
//! function:
//!
//! ```text
//! table         count, records
//! hot record    address, function hash, block count, secondary entry count, entries,
//!               secondary entries
//! cold record   address, index of its hot record, skew, entries
//! entries       count, count of short entries, a bit for each of those, then for each entry:
//!               address; 2 * offset + is_branch, unless short; for a block, its hash and index
//! ```
//!
//! Hashes take eight bytes, and other numbers are LEB128. Addresses, offsets and indices are stored
//! as the difference from the previous one. A short entry has the same offset in the output as in
//! the input, apart from the skew. Relace reads short entries, but writes none.
//!
//! The note does not say where a function was in the input. A reader finds that by the function's
//! symbol.

use anyhow::{Context, Result, anyhow, ensure};
use hashbrown::HashMap;
use object::elf::SHT_SYMTAB;

use super::{
    OriginalFunction, TranslatedFunction, TranslatedRange, Translation, TranslationSource,
};
use crate::binary::{ADDRESS_LIMIT, Elf, Section, SymbolFacts, SymbolTable, notes};
use crate::ir::SiteKind;
use crate::support::encoding::{Cursor, Unreadable, encode_note, push_signed, push_unsigned};

const OWNER: &[u8] = b"BOLT";
const KIND: u32 = 1;
const HASH_SIZE: u64 = 8;

/// Marks the start of a basic block, or else a branch, call or return.
#[derive(Clone, Copy)]
struct BatEntry {
    output: u64,
    /// Counted from the start of the input's function.
    offset: u32,
    is_branch: bool,
}

/// The record of one fragment, encoded but for the fields that depend on its place in the table.
pub(crate) struct BatRecord {
    address: u64,
    /// The address of the first fragment of its function.
    owner: u64,
    /// The output address of its last entry, from which the next record's address counts.
    last_entry: u64,
    bytes: Vec<u8>,
}

/// Appends a record for each fragment of `function`.
pub(crate) fn encode(function: &TranslatedFunction, records: &mut Vec<BatRecord>) {
    let mut owner = None;
    for ranges in &function.fragments {
        let Some(address) = ranges.first().map(|it| it.output) else {
            continue;
        };
        let mut entries = entries(function, ranges);
        let mut bytes = Vec::with_capacity(8 * entries.len());
        if owner.is_none() {
            // perf2bolt needs a block at offset zero, even if it was only a jump and is gone.
            if entries
                .first()
                .is_none_or(|it| it.offset > 0 || it.is_branch)
            {
                let start = BatEntry {
                    output: address,
                    offset: 0,
                    is_branch: false,
                };
                entries.insert(0, start);
            }
            // BOLT's hashes are made from LLVM's opcode names, so the function gets none.
            bytes.extend([0; HASH_SIZE as usize]);
            push_unsigned(&mut bytes, function.blocks.len() as u64);
        }
        // The first zero is the count of secondary entries in a hot record, and the skew in a cold
        // one. The second says that no entry is short.
        for number in [0, entries.len() as u64, 0] {
            push_unsigned(&mut bytes, number);
        }
        let (mut output, mut value, mut block) = (address, 0, 0u64);
        for entry in entries {
            let next_value = i64::from(entry.offset) * 2 + i64::from(entry.is_branch);
            push_unsigned(&mut bytes, entry.output - output);
            push_signed(&mut bytes, next_value - value);
            (output, value) = (entry.output, next_value);
            if !entry.is_branch {
                let start = function.code.address + u64::from(entry.offset);
                let index = function.blocks.partition_point(|&it| it < start) as u64;
                // The low 16 bits of a block's hash are its offset.
                bytes.extend(u64::from(entry.offset as u16).to_le_bytes());
                push_unsigned(&mut bytes, index.wrapping_sub(block));
                block = index;
            }
        }
        records.push(BatRecord {
            address,
            owner: *owner.get_or_insert(address),
            last_entry: output,
            bytes,
        });
    }
}

/// The entries of one fragment: one at the start of each range, and one for each call, return and
/// indirect jump within the copied bytes.
fn entries(function: &TranslatedFunction, ranges: &[TranslatedRange]) -> Vec<BatEntry> {
    let code = &function.code;
    let mut entries = Vec::new();
    for range in ranges.iter().filter(|it| code.contains(it.input)) {
        let start = (range.input - code.address) as u32;
        if code.starts_instruction(range.input) {
            entries.push(BatEntry {
                output: range.output,
                offset: start,
                is_branch: !range.starts_block,
            });
        }
        let later = &code.sites[code.sites.partition_point(|it| it.offset <= start)..];
        let inside = later
            .iter()
            .take_while(|site| site.offset - start < range.copied);
        let transfers = inside.filter(|site| {
            site.is_call() || matches!(site.kind, SiteKind::Return | SiteKind::IndirectJump)
        });
        entries.extend(transfers.map(|site| BatEntry {
            output: range.output + u64::from(site.offset - start),
            offset: site.offset,
            is_branch: true,
        }));
    }
    entries
}

/// Puts the records of all functions in order, and returns the whole note.
pub(crate) fn write(mut records: Vec<BatRecord>) -> Result<Vec<u8>> {
    records.sort_unstable_by_key(|it| (it.address != it.owner, it.address));
    let (hot, cold) = records.split_at(records.partition_point(|it| it.address == it.owner));
    let mut bytes = Vec::new();
    let (mut previous, mut previous_owner) = (0u64, 0u64);
    for table in [hot, cold] {
        push_unsigned(&mut bytes, table.len() as u64);
        for record in table {
            push_unsigned(&mut bytes, record.address.wrapping_sub(previous));
            if record.address != record.owner {
                let owner = hot.partition_point(|it| it.address < record.owner) as u64;
                push_unsigned(&mut bytes, owner.wrapping_sub(previous_owner));
                previous_owner = owner;
            }
            bytes.extend_from_slice(&record.bytes);
            previous = record.last_entry;
        }
    }
    encode_note(OWNER, KIND, &bytes)
}

/// A record as it is read.
struct BatFragment {
    address: u64,
    /// The index of its function in the hot table.
    owner: usize,
    entries: Vec<BatEntry>,
}

/// The note knows no input addresses, so each function is given a made-up range of 4 GiB, above all
/// real addresses.
fn stand_in_address(function: usize) -> u64 {
    ADDRESS_LIMIT + ((function as u64) << 32)
}

/// Reads the note in `section`. It gives no sizes, so the last entry of a fragment reaches to the
/// end of the fragment's symbol.
pub(super) fn read(file: &Elf, section: &Section) -> Result<Translation> {
    let note = notes(section).find(|note| note.owner == OWNER && note.kind == KIND);
    let mut reader = BatReader {
        cursor: Cursor::new(note.context("it is damaged")?.content, 0),
        previous: 0,
    };
    let (fragments, functions) = (reader.tables())
        .map_err(|_| anyhow!("it is damaged, or was not written by a recent llvm-bolt"))?;
    let symbols = SymbolTable::read(file, SHT_SYMTAB).symbols;
    ensure!(
        !symbols.is_empty(),
        "it needs the symbol table, which was stripped; use the file as it was written"
    );
    let sized = symbols
        .iter()
        .filter(|it| it.is_function() && it.size() > 0);
    let ends: HashMap<u64, u64> = sized
        .map(|it| (it.value(), it.value().saturating_add(it.size())))
        .collect();
    let mut offsets = vec![Vec::new(); functions];
    for fragment in &fragments {
        offsets[fragment.owner].extend(fragment.entries.iter().map(|it| it.offset));
    }
    offsets.iter_mut().for_each(|it| it.sort_unstable());

    let mut ranges = Vec::new();
    for fragment in &fragments {
        let (offsets, end) = (&offsets[fragment.owner], ends.get(&fragment.address));
        for (index, entry) in fragment.entries.iter().enumerate() {
            let next = fragment.entries.get(index + 1).map(|it| &it.output).or(end);
            let size = next.map_or(1, |it| it.saturating_sub(entry.output)) as u32;
            // The code may have grown in the output. The excess must not translate to the offset of
            // the input's next entry, or beyond.
            let following = offsets.get(offsets.partition_point(|&it| it <= entry.offset));
            ranges.extend((size > 0).then(|| TranslatedRange {
                output: entry.output,
                input: stand_in_address(fragment.owner) + u64::from(entry.offset),
                size,
                copied: following.map_or(size, |it| size.min(it - entry.offset)),
                starts_block: !entry.is_branch,
            }));
        }
    }
    let originals = fragments[..functions]
        .iter()
        .map(|fragment| OriginalFunction {
            address: stand_in_address(fragment.owner),
            size: u32::MAX,
            entry: Some(fragment.address),
            name_hash: Some(0),
        });
    Ok(Translation::new(
        TranslationSource::Bolt,
        ranges,
        originals.collect(),
    ))
}

struct BatReader<'data> {
    cursor: Cursor<'data>,
    /// The last output address that was read.
    previous: u64,
}

impl BatReader<'_> {
    /// Reads both tables. Returns all records, and how many of them are in the hot table.
    fn tables(&mut self) -> Result<(Vec<BatFragment>, usize), Unreadable> {
        let mut fragments = Vec::new();
        for _ in 0..self.cursor.unsigned()? {
            let address = self.address()?;
            self.cursor.take(HASH_SIZE)?;
            let (_blocks, secondary_entries) = (self.cursor.unsigned()?, self.cursor.unsigned()?);
            fragments.push(BatFragment {
                address,
                owner: fragments.len(),
                entries: self.entries(address, 0)?,
            });
            for _ in 0..secondary_entries {
                self.cursor.unsigned()?;
            }
        }
        let (functions, mut owner) = (fragments.len(), 0usize);
        for _ in 0..self.cursor.unsigned()? {
            let address = self.address()?;
            owner = owner.wrapping_add(self.cursor.unsigned()? as usize);
            let skew = self.cursor.unsigned()?;
            fragments.push(BatFragment {
                address,
                owner: (owner < functions).then_some(owner).ok_or(Unreadable)?,
                entries: self.entries(address, skew)?,
            });
        }
        // An older layout may parse this far by chance, but then leaves bytes over.
        let is_whole = self.cursor.rest().iter().all(|&byte| byte == 0);
        is_whole.then_some((fragments, functions)).ok_or(Unreadable)
    }

    /// Reads an output address, which is stored as the difference from the previous one.
    fn address(&mut self) -> Result<u64, Unreadable> {
        self.previous = self.previous.wrapping_add(self.cursor.unsigned()?);
        let is_valid = self.previous < ADDRESS_LIMIT;
        is_valid.then_some(self.previous).ok_or(Unreadable)
    }

    /// Reads the entries of the fragment at `start`.
    fn entries(&mut self, start: u64, skew: u64) -> Result<Vec<BatEntry>, Unreadable> {
        let (count, short) = (self.cursor.unsigned()?, self.cursor.unsigned()?);
        let mask = self.cursor.take(short.div_ceil(8))?.rest();
        let (mut entries, mut value) = (Vec::new(), 0u64);
        for index in 0..count {
            let output = self.address()?;
            value = if index < short {
                let bit = mask[(index / 8) as usize] >> (index % 8) & 1;
                output.wrapping_sub(start).wrapping_add(skew) << 1 | u64::from(bit)
            } else {
                value.wrapping_add_signed(self.cursor.signed()?)
            };
            let is_branch = value & 1 != 0;
            if !is_branch {
                self.cursor.take(HASH_SIZE)?;
                self.cursor.unsigned()?;
            }
            entries.push(BatEntry {
                output,
                // BOLT keeps these in 32 bits, and lets their differences wrap.
                offset: value as u32 >> 1,
                is_branch,
            });
        }
        Ok(entries)
    }
}
