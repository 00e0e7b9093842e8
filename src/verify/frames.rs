//! One file's unwind rules and call sites, each flattened into a list of changes by address.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, CommonInformationEntry, EhFrame, EhFrameOffset, EndianSlice,
    FrameDescriptionEntry, LittleEndian, Pointer, Register, RegisterRule, UnwindContext,
    UnwindContextStorage, UnwindExpression, UnwindSection, UnwindTableRow, X86_64,
};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::call_sites::{self, Handling};
use super::sorted::{Addressed, Sorted};
use crate::binary::{ADDRESS_LIMIT, Elf};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// Entries per parallel task.
const TASK_SIZE: usize = 2048;

/// How to unwind from an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rules {
    /// Of the other rules and the personality routine, plus the size of the arguments on the
    /// stack. Zero where no entry applies.
    digest: u32,
    /// The frame's distance from the stack pointer, or [`OTHER_BASE`].
    stack_offset: i32,
}

/// The frame is not found from the stack pointer.
const OTHER_BASE: i32 = i32::MIN;

impl Default for Rules {
    fn default() -> Self {
        Self {
            digest: 0,
            stack_offset: OTHER_BASE,
        }
    }
}

impl Rules {
    pub(super) const UNREADABLE: Self = Self {
        digest: 0,
        stack_offset: -1,
    };

    /// Whether these rules say what `old` do, once the stack pointer is `depth` bytes lower.
    #[inline]
    pub(super) fn stand_for(self, old: Self, depth: i64) -> bool {
        let shift = if old.stack_offset == OTHER_BASE {
            0
        } else {
            depth
        };
        let arguments = if old.digest == 0 { 0 } else { depth as u32 };
        old == Self::UNREADABLE
            || (self.digest == old.digest.wrapping_add(arguments)
                && i64::from(self.stack_offset) == i64::from(old.stack_offset) + shift)
    }
}

/// A value that holds from an address until the next change.
#[derive(Clone, Copy)]
pub(super) struct Change<T> {
    pub(super) address: u64,
    pub(super) value: T,
}

impl<T> Addressed for Change<T> {
    #[inline]
    fn address(&self) -> u64 {
        self.address
    }
}

/// The changes within one entry. They are kept in order and in its range, whatever it claims.
pub(super) struct Changes<'a, T> {
    list: &'a mut Vec<Change<T>>,
    range: Range<u64>,
}

impl<T: Default> Changes<'_, T> {
    pub(super) fn push(&mut self, address: u64, value: T) {
        let address = address.clamp(self.range.start, self.range.end);
        self.range.start = address;
        self.list.pop_if(|last| last.address == address);
        self.list.push(Change { address, value });
    }

    pub(super) fn covers(&self, address: u64) -> bool {
        address < self.range.end
    }

    fn close(mut self) {
        self.push(self.range.end, T::default());
    }
}

/// The unwind entries of a file.
pub(super) struct Entries<'a> {
    section: EhFrame<Bytes<'a>>,
    bases: BaseAddresses,
    pub(super) extent: Range<u64>,
    /// The code of each and its offset in the section, by address.
    pub(super) list: Vec<(Range<u64>, usize)>,
    /// Those that cover no code, as the address that each names and its own. Sorted.
    pub(super) empty: Vec<(u64, u64)>,
}

/// Consecutive entries nearly always share their common entry.
#[derive(Default)]
struct CieCache<'a>(Option<CommonInformationEntry<Bytes<'a>>>);

impl<'a> CieCache<'a> {
    fn get(
        &mut self,
        section: &EhFrame<Bytes<'a>>,
        bases: &BaseAddresses,
        offset: EhFrameOffset,
    ) -> gimli::Result<CommonInformationEntry<Bytes<'a>>> {
        match &self.0 {
            Some(common) if common.offset() == offset.0 => Ok(common.clone()),
            _ => Ok(self
                .0
                .insert(section.cie_from_offset(bases, offset)?)
                .clone()),
        }
    }
}

/// The bytes of `.eh_frame`, such that gimli reads them right.
///
/// It overlooks the two sizes that a common entry of version 4 has before its code alignment. The
/// three bytes become one padded number, which leaves an entry of version 3 of the same length.
pub(super) fn readable_section<'a>(file: &Elf<'a>) -> Cow<'a, [u8]> {
    let stored = file.section(".eh_frame").map_or(&[][..], |it| it.data);
    let (mut bytes, mut start) = (Cow::Borrowed(stored), 0);
    while let Some((length, rest)) = stored.get(start..).and_then(<[u8]>::split_first_chunk) {
        let length = u32::from_le_bytes(*length) as usize;
        if let Some([0, 0, 0, 0, 4, fields @ ..]) = rest.get(..length)
            && let Some(end) = memchr::memchr(0, fields)
            && let [0, 8, 0, alignment @ ..0x80, ..] = fields[end..]
        {
            let version = start + 8;
            bytes.to_mut()[version] = 3;
            bytes.to_mut()[version + end + 2..][..3].copy_from_slice(&[alignment | 0x80, 0x80, 0]);
        }
        start += 4 + length;
    }
    bytes
}

impl<'a> Entries<'a> {
    /// `bytes` are the file's [`readable_section`]. Also returns whether they could be read to their end.
    pub(super) fn read(file: &Elf, bytes: &'a [u8]) -> (Self, Result<()>) {
        let section = file.section(".eh_frame").copied().unwrap_or_default();
        let mut entries = Self {
            section: EhFrame::new(bytes, LittleEndian),
            bases: BaseAddresses::default().set_eh_frame(section.address),
            extent: section.range(),
            list: Vec::new(),
            empty: Vec::new(),
        };
        let outcome = entries.list_all();
        entries.list.par_sort_by_key(|(range, _)| range.start);
        entries.empty.sort_unstable();
        (entries, outcome)
    }

    /// A stored zero means no table, but gimli adds the field's own address to it.
    fn is_table(&self, address: u64) -> bool {
        address != 0 && !self.extent.contains(&address)
    }

    fn list_all(&mut self) -> Result<()> {
        let mut cache = CieCache::default();
        let mut records = self.section.entries(&self.bases);
        while let Some(record) = records.next()? {
            if let CieOrFde::Fde(partial) = record {
                let entry = partial.parse(|section, bases, at| cache.get(section, bases, at))?;
                let range = entry.initial_address()..entry.end_address();
                if !range.is_empty() && range.end < ADDRESS_LIMIT {
                    self.list.push((range, entry.offset()));
                } else {
                    let address = self.extent.start + entry.offset() as u64;
                    self.empty.push((range.start, address));
                }
            }
        }
        Ok(())
    }
}

/// Everything that an unwinder learns about each address of a file.
pub(super) struct Unwinding {
    pub(super) rules: Sorted<Change<Rules>>,
    pub(super) handling: Sorted<Change<Handling>>,
}

struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(Register, RegisterRule<usize>); 64];
    type Stack = Box<[UnwindTableRow<usize, Self>; 64]>;
}

impl Unwinding {
    pub(super) fn read(file: &Elf, entries: &Entries) -> Self {
        let count = entries.list.len();
        let tasks = (0..count.div_ceil(TASK_SIZE)).into_par_iter().map(|task| {
            flatten(
                file,
                entries,
                task * TASK_SIZE..count.min((task + 1) * TASK_SIZE),
            )
        });
        let (rules, handling): (Vec<_>, Vec<_>) = tasks.unzip();
        let (rules, handling) = rayon::join(
            || Sorted::new(rules.concat()),
            || Sorted::new(handling.concat()),
        );
        Self { rules, handling }
    }

    #[inline]
    pub(super) fn rules_at(&self, address: u64) -> Rules {
        let (change, _) = self.rules.around(address);
        change.map(|change| change.value).unwrap_or_default()
    }
}

fn flatten(
    file: &Elf,
    entries: &Entries,
    indices: Range<usize>,
) -> (Vec<Change<Rules>>, Vec<Change<Handling>>) {
    let (mut rules, mut handling) = (Vec::new(), Vec::new());
    let (mut cache, mut context) = (CieCache::default(), UnwindContext::new_in());
    for index in indices {
        let (range, offset) = &entries.list[index];
        // Of entries that overlap, a search finds the later one.
        let next = entries.list.get(index + 1);
        let range = range.start..next.map_or(range.end, |it| it.0.start.min(range.end));
        let get_common = |section: &_, bases: &_, at| cache.get(section, bases, at);
        let entry = (entries.section).fde_from_offset(&entries.bases, (*offset).into(), get_common);
        let Ok(entry) = entry else { continue };
        let mut changes = Changes {
            list: &mut rules,
            range: range.clone(),
        };
        if read_rules(entries, &entry, &mut context, &mut changes).is_err() {
            changes.push(0, Rules::UNREADABLE);
        }
        changes.close();
        let table = entry.lsda().map(Pointer::pointer);
        if let Some(table) = table.filter(|&table| entries.is_table(table)) {
            let mut changes = Changes {
                list: &mut handling,
                range: range.clone(),
            };
            if call_sites::read(file, table, range.start, &mut changes).is_none() {
                changes.push(0, Handling::Unreadable);
            }
            changes.close();
        }
    }
    (rules, handling)
}

/// Folds `value` into a digest.
#[inline]
pub(super) fn mix(digest: u64, value: u64) -> u64 {
    let product = u128::from(digest ^ value ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    ((product >> 64) as u64 ^ product as u64).wrapping_add(digest.rotate_left(23))
}

fn read_rules(
    entries: &Entries,
    entry: &FrameDescriptionEntry<Bytes>,
    context: &mut UnwindContext<usize, Storage>,
    changes: &mut Changes<Rules>,
) -> gimli::Result<()> {
    let personality = match entry.personality() {
        None => 0,
        Some(Pointer::Direct(address)) => address,
        Some(Pointer::Indirect(address)) => !address,
    };
    let return_register = entry.cie().return_address_register().0;
    let common = mix(
        mix(return_register.into(), entry.is_signal_trampoline().into()),
        personality,
    );
    let spelling = |expression: &UnwindExpression<usize>| {
        let bytes = expression.get(&entries.section);
        bytes.map_or(0, |bytes| xxh3_64(bytes.0.slice()))
    };
    let mut rows = entry.rows(&entries.section, &entries.bases, context)?;
    while let Some(row) = rows.next_row()? {
        let (frame, stack_offset) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => match i32::try_from(offset) {
                Ok(offset @ 0..) if register == X86_64::RSP => (0, offset),
                _ => (mix(u64::from(register.0) << 48, offset as u64), OTHER_BASE),
            },
            CfaRule::Expression(ref expression) => (spelling(expression), OTHER_BASE),
        };
        let mut digest = mix(common, frame);
        for (register, rule) in row.registers() {
            let (kind, operand) = match rule {
                RegisterRule::Undefined => (0, 0),
                RegisterRule::SameValue => (1, 0),
                RegisterRule::Offset(offset) => (2, *offset as u64),
                RegisterRule::ValOffset(offset) => (3, *offset as u64),
                RegisterRule::Register(other) => (4, other.0.into()),
                RegisterRule::Expression(expression) => (5, spelling(expression)),
                RegisterRule::ValExpression(expression) => (6, spelling(expression)),
                RegisterRule::Architectural => (7, 0),
                RegisterRule::Constant(value) => (8, *value),
            };
            // A sum, as the registers come in any order.
            digest = digest.wrapping_add(mix(u64::from(register.0) << 48 | kind << 40, operand));
        }
        let rules = Rules {
            digest: ((digest >> 33) as u32 + 1).wrapping_add(row.saved_args_size() as u32),
            stack_offset,
        };
        changes.push(row.start_address(), rules);
    }
    Ok(())
}
