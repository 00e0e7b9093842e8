//! Writing code: branches, the address fields of copied instructions, and what passes insert.

use std::ops::Range;

use bumpalo::Bump;
use relace_linker::{Batch, Edge, EdgeKind, Target};

use super::{BranchForm, DirectBranch};
use crate::ir::{Condition, Referent, Site, Snippet};

/// How the linker can make an instruction name another address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AddressField {
    /// Where the edge goes, counted from the start of the instruction.
    pub(crate) offset: u8,
    pub(crate) kind: EdgeKind,
    pub(crate) addend: i64,
}

impl AddressField {
    /// The same field of a call or a longest branch, as an edge of a `kind` that lets the linker
    /// re-encode the instruction or send it through a veneer.
    pub(crate) fn handed_over(self, kind: EdgeKind) -> Self {
        Self {
            kind,
            addend: 0,
            ..self
        }
    }

    /// The edge for an instruction that starts at `instruction` in its block.
    #[inline]
    pub(crate) fn edge(self, instruction: u32, target: Target) -> Edge {
        Edge::new(
            instruction + u32::from(self.offset),
            self.kind,
            target,
            self.addend,
        )
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallOrJump {
    Call,
    Jump,
}

/// Writes the instructions that any rewrite may need.
pub(crate) trait InstructionEncoder: Sync {
    /// The forms of a conditional branch that has no inverse, whose encoding was `original`.
    fn forms_of_rare_branch(&self, condition: Condition, original: &[u8]) -> &'static [BranchForm];

    /// Appends `branch` to the open block, in its form of `size` bytes, leading `distance` bytes
    /// from its own start.
    fn write_branch(&self, branch: DirectBranch, size: u8, distance: i64, batch: &mut Batch);

    /// The field through which the linker can aim that form of `branch`, without resizing it.
    fn branch_field(&self, branch: DirectBranch, size: u8) -> AddressField;

    /// Appends `length` bytes of no-operations, as few as will do.
    fn write_nops(&self, length: u32, batch: &mut Batch);

    /// The field of `site`. `instruction` starts with its bytes, and names `target` in the input.
    fn site_field(&self, site: &Site, instruction: &[u8], target: u64) -> AddressField;

    /// Zeroes the field of `site` in `instruction`, so that copies at different addresses are equal.
    fn clear_field(&self, site: &Site, instruction: &mut [u8]);

    /// The field through which the first instruction of `bytes` names `value`, if it has no site.
    fn constant_field(&self, bytes: &[u8], address: u64, value: u64) -> Option<AddressField>;

    /// A direct call or jump to what was at `target` in the input.
    fn transfer_to<'a>(&self, arena: &'a Bump, transfer: CallOrJump, target: u64) -> Snippet<'a>;

    /// Whether `bytes` start with a load that [`Self::guarded_read`] can replace.
    fn is_guardable_read(&self, bytes: &[u8]) -> bool;

    /// A replacement for `load`, the bytes and address of an instruction that reads `table`, which
    /// is an address and a number of entries. It reads from `copy` instead, but leaves for the old
    /// load if the index is past those entries. It changes the flags. Also returns the load's length.
    fn guarded_read<'a>(
        &self,
        arena: &'a Bump,
        load: (&[u8], u64),
        table: (u64, u32),
        copy: Target,
    ) -> Option<(Snippet<'a>, u8)>;
}

/// What the passes that run only on request need. They have measured no gain, so a CPU may lack them.
pub(crate) trait OptInPasses: Sync {
    /// A call or jump through the GOT slot at `slot`.
    fn transfer_through<'a>(&self, arena: &'a Bump, transfer: CallOrJump, slot: u64)
    -> Snippet<'a>;

    /// Compares the operand of the indirect call or jump in `bytes` with `value`, and changes nothing
    /// but the flags. `None` for operands on the stack, and forms that no compiler writes.
    fn guard<'a>(
        &self,
        arena: &'a Bump,
        bytes: &[u8],
        address: u64,
        value: Referent,
        fits_immediate: bool,
    ) -> Option<Snippet<'a>>;

    /// The condition that holds after a [guard](Self::guard) whose operand has the value.
    fn guard_matched(&self) -> Condition;

    /// Whether `bytes` end in a jump to a sum that was just made. The flags then describe only that
    /// address, so no target can depend on them.
    fn jumps_to_sum(&self, bytes: &[u8]) -> bool;

    /// Calls `found` with the extent in `bytes`, and the new bytes, of each instruction that has a
    /// shorter encoding.
    fn shorter_encodings(&self, bytes: &[u8], found: &mut dyn FnMut(Range<usize>, &[u8]));
}
