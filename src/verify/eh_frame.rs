//! Reads `.eh_frame` and the LSDAs of one file into lists that say what holds from each address on.
//!
//! The rewriter splits and reorders functions, so the FDEs of the two files have nothing in common
//! but what they mean at each instruction. Each row of the unwind table is therefore reduced to a
//! digest, and all rows of the file go into one sorted list:
//!
//! ```text
//! 1000  push %rbx     1000: CFA = rsp+8
//! 1001  call g        1001: CFA = rsp+16, rbx at CFA-16
//! 1006  pop  %rbx
//! 1007  ret           1007: CFA = rsp+8
//!                     1008: no FDE
//! ```
//!
//! Two instructions unwind alike if their digests are equal. The CFA's offset from the stack
//! pointer is kept out of the hash, and the size of the arguments is only added to it, so that a
//! row can still be compared where inserted code has moved the stack pointer.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, CommonInformationEntry, EhFrame, EhFrameOffset, EndianSlice,
    FrameDescriptionEntry, LittleEndian, Pointer, Register, RegisterRule, UnwindContext,
    UnwindContextStorage, UnwindExpression, UnwindSection, UnwindTableRow,
};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::elf_view::ElfView;
use super::isa::CheckedCpu;
use super::lsda::{self, ThrowOutcome};
use super::sorted::{AddressOrdered, OrderedByAddress};
use crate::formats::saved_map::ADDRESS_LIMIT;

type EhFrameSlice<'a> = EndianSlice<'a, LittleEndian>;

/// FDEs per parallel task.
const TASK_SIZE: usize = 2048;

/// How to unwind from an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct UnwindRowDigest {
    /// A hash of all rules but `stack_offset`, plus a hash of the personality routine, plus the
    /// size of the arguments on the stack. Zero where no FDE applies.
    digest: u32,
    /// The CFA's offset from the stack pointer, or [`OTHER_BASE`].
    stack_offset: i32,
}

/// The CFA is not computed from the stack pointer.
const OTHER_BASE: i32 = i32::MIN;

impl Default for UnwindRowDigest {
    fn default() -> Self {
        Self {
            digest: 0,
            stack_offset: OTHER_BASE,
        }
    }
}

impl UnwindRowDigest {
    pub(super) const UNREADABLE: Self = Self {
        digest: 0,
        stack_offset: -1,
    };

    /// The rules at a function's first instruction, with no personality routine.
    pub(super) fn at_entry<C: CheckedCpu>() -> Self {
        let row = C::ENTRY_ROW;
        let mut digest = mix(hash_cie(row.return_address_register, false), 0);
        if let Some(offset) = row.return_address_offset {
            digest = digest.wrapping_add(hash_rule(
                row.return_address_register,
                OFFSET_RULE,
                offset as u64,
            ));
        }
        Self::new(digest, 0, row.cfa_offset)
    }

    fn new(digest: u64, exception_terms: u32, stack_offset: i32) -> Self {
        Self {
            digest: ((digest >> 33) as u32 + 1).wrapping_add(exception_terms),
            stack_offset,
        }
    }

    /// Whether these rules mean the same as `old`, given that the stack pointer is `depth` bytes
    /// lower. Anything agrees with rules that could not be read.
    #[inline]
    pub(super) fn agrees_with(self, old: Self, depth: i64) -> bool {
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
pub(super) struct ValueChange<T> {
    pub(super) address: u64,
    pub(super) value: T,
}

impl<T> OrderedByAddress for ValueChange<T> {
    #[inline]
    fn address(&self) -> u64 {
        self.address
    }
}

/// Appends the changes of one FDE to a list. It keeps them in order and within the FDE's range,
/// whatever addresses a damaged FDE gives.
pub(super) struct FdeChangeWriter<'a, T> {
    list: &'a mut Vec<ValueChange<T>>,
    range: Range<u64>,
}

impl<T: Default> FdeChangeWriter<'_, T> {
    pub(super) fn push(&mut self, address: u64, value: T) {
        let address = address.clamp(self.range.start, self.range.end);
        self.range.start = address;
        self.list.pop_if(|last| last.address == address);
        self.list.push(ValueChange { address, value });
    }

    fn push_if_changed(&mut self, address: u64, value: T)
    where
        T: Copy + PartialEq,
    {
        if self.list.last().map(|it| it.value).unwrap_or_default() != value {
            self.push(address, value);
        }
    }

    pub(super) fn covers(&self, address: u64) -> bool {
        address < self.range.end
    }

    fn close(mut self) {
        self.push(self.range.end, T::default());
    }
}

/// Where the FDEs of a file are, and which code they cover.
pub(super) struct FdeDirectory<'a> {
    section: EhFrame<EhFrameSlice<'a>>,
    bases: BaseAddresses,
    pub(super) extent: Range<u64>,
    /// The code that each FDE covers and its offset in the section, sorted by the code.
    pub(super) list: Vec<(Range<u64>, usize)>,
    /// The FDEs that cover no code, each as its initial location and its own address. Sorted.
    pub(super) empty: Vec<(u64, u64)>,
}

/// The CIE that was parsed last. Consecutive FDEs nearly always share their CIE.
#[derive(Default)]
struct LatestCie<'a>(Option<CommonInformationEntry<EhFrameSlice<'a>>>);

impl<'a> LatestCie<'a> {
    fn get(
        &mut self,
        section: &EhFrame<EhFrameSlice<'a>>,
        bases: &BaseAddresses,
        offset: EhFrameOffset,
    ) -> gimli::Result<CommonInformationEntry<EhFrameSlice<'a>>> {
        match &self.0 {
            Some(cie) if cie.offset() == offset.0 => Ok(cie.clone()),
            _ => Ok(self
                .0
                .insert(section.cie_from_offset(bases, offset)?)
                .clone()),
        }
    }
}

/// The bytes of `.eh_frame`, edited so that gimli reads them correctly.
///
/// In this section, gimli overlooks the address size and segment size that a CIE of version 4 has
/// before its code alignment factor. Those three bytes become one padded LEB128 number, which
/// leaves a CIE of version 3 of the same length.
pub(super) fn readable_section<'a>(file: &ElfView<'a>) -> Cow<'a, [u8]> {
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

impl<'a> FdeDirectory<'a> {
    /// `bytes` are the file's [`readable_section`]. Also returns whether they could be read to their end.
    pub(super) fn read(file: &ElfView, bytes: &'a [u8]) -> (Self, Result<()>) {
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

    /// An LSDA pointer of zero means that there is no LSDA. If the pointer is PC-relative, gimli
    /// adds the field's own address to the zero, which gives an address within `.eh_frame`.
    fn is_lsda(&self, address: u64) -> bool {
        address != 0 && !self.extent.contains(&address)
    }

    fn list_all(&mut self) -> Result<()> {
        let mut cache = LatestCie::default();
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
pub(super) struct FlatUnwindInfo {
    pub(super) rules: AddressOrdered<ValueChange<UnwindRowDigest>>,
    pub(super) throw_outcomes: AddressOrdered<ValueChange<ThrowOutcome>>,
    /// The share of each row's digest that comes from the personality routine and from
    /// `DW_CFA_GNU_args_size`. Most FDEs have neither, and add nothing to this list.
    exception_terms: Vec<ValueChange<u32>>,
    /// The start of each FDE that covers exactly as many bytes as a veneer has. Sorted.
    veneer_sized_fdes: Vec<u64>,
}

struct GimliRowStorage;

impl UnwindContextStorage<usize> for GimliRowStorage {
    type Rules = [(Register, RegisterRule<usize>); 64];
    type Stack = Box<[UnwindTableRow<usize, Self>; 64]>;
}

impl FlatUnwindInfo {
    pub(super) fn read<C: CheckedCpu>(file: &ElfView, entries: &FdeDirectory) -> Self {
        let count = entries.list.len();
        let tasks = (0..count.div_ceil(TASK_SIZE)).into_par_iter().map(|task| {
            flatten::<C>(
                file,
                entries,
                task * TASK_SIZE..count.min((task + 1) * TASK_SIZE),
            )
        });
        let (rules, (throw_outcomes, exception_terms)): (Vec<_>, (Vec<_>, Vec<_>)) = tasks
            .map(|it| (it.rules, (it.throw_outcomes, it.exception_terms)))
            .unzip();
        let (rules, throw_outcomes) = rayon::join(
            || AddressOrdered::new(rules.concat()),
            || AddressOrdered::new(throw_outcomes.concat()),
        );
        let ranges = entries.list.iter().map(|(range, _)| range);
        let veneer_sized = ranges.filter(|it| it.end - it.start == C::FAR_JUMP_SIZE);
        Self {
            rules,
            throw_outcomes,
            exception_terms: exception_terms.concat(),
            veneer_sized_fdes: veneer_sized.map(|it| it.start).collect(),
        }
    }

    #[inline]
    pub(super) fn rules_at(&self, address: u64) -> UnwindRowDigest {
        let (change, _) = self.rules.around(address);
        change.map(|change| change.value).unwrap_or_default()
    }

    /// The rules at `address` that find the caller's frame and registers. They leave out the
    /// personality routine and the size of the arguments, which only matter where there is an LSDA.
    pub(super) fn frame_rules_at(&self, address: u64) -> UnwindRowDigest {
        let mut rules = self.rules_at(address);
        let later = self
            .exception_terms
            .partition_point(|it| it.address <= address);
        if let Some(terms) = self.exception_terms[..later].last()
            && rules != UnwindRowDigest::UNREADABLE
        {
            rules.digest = rules.digest.wrapping_sub(terms.value);
        }
        rules
    }

    /// Whether a veneer's worth of bytes at `address` has an FDE to itself, with one row and no LSDA.
    #[inline]
    pub(super) fn has_veneer_fde<C: CheckedCpu>(&self, address: u64) -> bool {
        self.veneer_sized_fdes.binary_search(&address).is_ok()
            && self
                .rules
                .within(address + 1..address + C::FAR_JUMP_SIZE)
                .next()
                .is_none()
            && (self.throw_outcomes.around(address).0)
                .is_none_or(|it| it.value == ThrowOutcome::NoTable)
    }
}

/// What one parallel task reads from its share of the FDEs.
struct FlattenedFdes {
    rules: Vec<ValueChange<UnwindRowDigest>>,
    throw_outcomes: Vec<ValueChange<ThrowOutcome>>,
    exception_terms: Vec<ValueChange<u32>>,
}

fn flatten<C: CheckedCpu>(
    file: &ElfView,
    entries: &FdeDirectory,
    indices: Range<usize>,
) -> FlattenedFdes {
    let (mut rules, mut throw_outcomes, mut exception_terms) = (Vec::new(), Vec::new(), Vec::new());
    let (mut cache, mut context) = (LatestCie::default(), UnwindContext::new_in());
    for index in indices {
        let (range, offset) = &entries.list[index];
        // Where FDEs overlap, the unwinder's binary search finds the one that starts later.
        let next = entries.list.get(index + 1);
        let range = range.start..next.map_or(range.end, |it| it.0.start.min(range.end));
        let get_cie = |section: &_, bases: &_, at| cache.get(section, bases, at);
        let entry = (entries.section).fde_from_offset(&entries.bases, (*offset).into(), get_cie);
        let Ok(entry) = entry else { continue };
        let mut changes = FdeChangeWriter {
            list: &mut rules,
            range: range.clone(),
        };
        let mut terms = FdeChangeWriter {
            list: &mut exception_terms,
            range: range.clone(),
        };
        if read_rules::<C>(entries, &entry, &mut context, &mut changes, &mut terms).is_err() {
            changes.push(0, UnwindRowDigest::UNREADABLE);
        }
        changes.close();
        terms.push_if_changed(range.end, 0);
        let table = entry.lsda().map(Pointer::pointer);
        if let Some(table) = table.filter(|&table| entries.is_lsda(table)) {
            let mut changes = FdeChangeWriter {
                list: &mut throw_outcomes,
                range: range.clone(),
            };
            if lsda::read(file, table, range.start, &mut changes).is_none() {
                changes.push(0, ThrowOutcome::Unreadable);
            }
            changes.close();
        }
    }
    FlattenedFdes {
        rules,
        throw_outcomes,
        exception_terms,
    }
}

/// Folds `value` into a digest.
#[inline]
pub(super) fn mix(digest: u64, value: u64) -> u64 {
    let product = u128::from(digest ^ value ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    ((product >> 64) as u64 ^ product as u64).wrapping_add(digest.rotate_left(23))
}

fn hash_cie(return_address_register: Register, is_signal_frame: bool) -> u64 {
    mix(return_address_register.0.into(), is_signal_frame.into())
}

/// The kind that [`hash_rule`] takes for a register that is saved at an offset from the CFA.
const OFFSET_RULE: u64 = 2;

#[inline]
fn hash_rule(register: Register, kind: u64, operand: u64) -> u64 {
    mix(u64::from(register.0) << 48 | kind << 40, operand)
}

fn read_rules<C: CheckedCpu>(
    entries: &FdeDirectory,
    entry: &FrameDescriptionEntry<EhFrameSlice>,
    context: &mut UnwindContext<usize, GimliRowStorage>,
    changes: &mut FdeChangeWriter<UnwindRowDigest>,
    exception_terms: &mut FdeChangeWriter<u32>,
) -> gimli::Result<()> {
    let personality = match entry.personality() {
        None => 0,
        Some(Pointer::Direct(address)) => address,
        Some(Pointer::Indirect(address)) => !address,
    };
    // Thirty bits leave room for the sum in a row's digest, which must not wrap round to zero.
    let personality = match personality {
        0 => 0,
        address => (mix(0, address) >> 34) as u32 + 1,
    };
    let cie = hash_cie(
        entry.cie().return_address_register(),
        entry.is_signal_trampoline(),
    );
    let hash_expression = |expression: &UnwindExpression<usize>| {
        let bytes = expression.get(&entries.section);
        bytes.map_or(0, |bytes| xxh3_64(bytes.0.slice()))
    };
    let mut rows = entry.rows(&entries.section, &entries.bases, context)?;
    while let Some(row) = rows.next_row()? {
        let (frame, stack_offset) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => match i32::try_from(offset) {
                Ok(offset @ 0..) if register == C::STACK_POINTER => (0, offset),
                _ => (mix(u64::from(register.0) << 48, offset as u64), OTHER_BASE),
            },
            CfaRule::Expression(ref expression) => (hash_expression(expression), OTHER_BASE),
        };
        let mut digest = mix(cie, frame);
        for (register, rule) in row.registers() {
            let (kind, operand) = match rule {
                RegisterRule::Undefined => (0, 0),
                RegisterRule::SameValue => (1, 0),
                RegisterRule::Offset(offset) => (OFFSET_RULE, *offset as u64),
                RegisterRule::ValOffset(offset) => (3, *offset as u64),
                RegisterRule::Register(other) => (4, other.0.into()),
                RegisterRule::Expression(expression) => (5, hash_expression(expression)),
                RegisterRule::ValExpression(expression) => (6, hash_expression(expression)),
                RegisterRule::Architectural => (7, 0),
                RegisterRule::Constant(value) => (8, *value),
            };
            // A sum, as the registers come in any order.
            digest = digest.wrapping_add(hash_rule(*register, kind, operand));
        }
        let terms = personality.wrapping_add(row.saved_args_size() as u32);
        changes.push(
            row.start_address(),
            UnwindRowDigest::new(digest, terms, stack_offset),
        );
        exception_terms.push_if_changed(row.start_address(), terms);
    }
    Ok(())
}
