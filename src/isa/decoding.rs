//! Reading code: the sites of a function, padding, and what bytes might refer to.

use std::ops::Range;

use crate::ir::{Register, Site, StoredPointer};

/// Finds the structure of code. Where a method takes an `address`, it is that of the first byte.
pub(crate) trait InstructionDecoder: Sync {
    /// Decodes a function once. Appends its sites, fills `hints`, and sets a bit in `boundaries`,
    /// which start out clear, for each instruction. Returns whether it decoded cleanly from one end
    /// to the other.
    fn scan(
        &self,
        bytes: &[u8],
        address: u64,
        evidence: &AddressEvidence,
        sites: &mut Vec<Site>,
        boundaries: &mut [u64],
        hints: &mut Vec<Hint>,
    ) -> bool;

    /// Follows direct control flow from the first byte, where the end of the code is not known.
    fn explore(&self, bytes: &[u8], address: u64) -> Explored;

    /// Decodes `bytes` from one end to the other, and keeps nothing but the count.
    fn count_instructions(&self, bytes: &[u8]) -> u64;

    /// The length of the first instruction, which is at least one, and its target if it is a
    /// direct unconditional jump.
    fn first_instruction(&self, bytes: &[u8], address: u64) -> (u64, Option<u64>);

    /// The length of `bytes` without the padding after their last instruction.
    fn code_length(&self, bytes: &[u8]) -> usize;

    /// How many bytes of no-operations `bytes` start with.
    fn nop_length(&self, bytes: &[u8]) -> usize;

    /// How many bytes of no-operations, traps and zeros `bytes` start with.
    fn padding_length(&self, bytes: &[u8]) -> usize;

    /// The size of the instruction that `code` starts with, if that marks a valid target of
    /// indirect branches (`endbr64`, `bti`), and else zero.
    fn target_marker_size(&self, code: &[u8]) -> u64;

    /// What a 32-bit relative field would be if it came right after `before`.
    fn field_use(&self, before: &[u8]) -> Option<FieldUse>;

    /// Whether a 32-bit number right after `before` could be a constant that is loaded or pushed.
    fn may_precede_immediate(&self, before: &[u8]) -> bool;

    /// Reports every address that `bytes` could name relative to themselves, wherever their
    /// instructions start.
    fn possible_references(&self, bytes: &[u8], address: u64, found: &mut dyn FnMut(FieldUse, u64));

    /// As [`Self::possible_references`], but faster, and only for what could be a call, a far jump
    /// or an address that is taken.
    fn possible_function_references(&self, bytes: &[u8], address: u64, found: &mut dyn FnMut(u64));

    /// The GOT slot that the call or jump at the start of `bytes` goes through, if it names one.
    fn slot_of(&self, bytes: &[u8], address: u64) -> Option<u64>;

    /// The GOT slot of a PLT entry that does nothing but jump through it.
    fn slot_of_stub(&self, bytes: &[u8], address: u64) -> Option<u64>;

    /// The GOT slot that a PLT entry ends up jumping through, even if it sets a register first.
    fn slot_behind_stub(&self, bytes: &[u8], address: u64) -> Option<u64>;
}

/// What shows that an operand is an absolute address.
#[derive(Clone)]
pub(crate) struct AddressEvidence<'a> {
    /// The relocated addresses in the function.
    pub(crate) fields: &'a [StoredPointer],
    /// Without relocations, any number in this range might be one.
    pub(crate) suspects: Range<u64>,
    /// The addresses of a fixed-address file. A number among them is worth a [`Hint`].
    pub(crate) image: Range<u64>,
}

/// An instruction without a site that may still bring a code address into play.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Hint {
    /// The instruction seems to use its function's return address, at this offset from `register`.
    ReturnSlot {
        address: u64,
        register: Register,
        offset: i32,
    },
    /// The instruction holds a number that would be an address in a fixed-address file.
    Absolute { address: u64, value: u64 },
}

/// What direct control flow reaches from the first byte.
#[derive(Default)]
pub(crate) struct Explored {
    /// A bit for each instruction that is reached.
    pub(super) reached: Vec<u64>,
    /// The offset past the last of them.
    pub(crate) end: usize,
    /// Where its calls lead, and the jumps that leave the bytes.
    pub(crate) callees: Vec<u64>,
    /// The addresses that it takes.
    pub(crate) addresses: Vec<u64>,
    pub(crate) jumps_through_register: bool,
    /// It reaches bytes that do not decode, or that no program would hold.
    pub(crate) is_implausible: bool,
}

/// What a relative field in code belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FieldUse {
    Branch,
    /// An operand whose address counts from the instruction.
    Operand,
}
