//! What inspection learnt of a unit. Most units need none of it.

use super::PinReason;
use super::jump_tables::JumpTable;
use crate::ir::EntryPoint;
use crate::isa::AddressField;

#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) pin: Option<PinReason>,
    /// Blocks that are reached by their address, sorted.
    pub(crate) entries: Vec<EntryPoint>,
    /// Tables whose entries, each proved by a relocation, will lead to the new body.
    pub(crate) tables: Vec<JumpTable>,
    /// Tables of which the new body gets a copy. No load can reach past a copy.
    pub(crate) copies: Vec<JumpTable>,
    /// By address.
    pub(crate) redirects: Vec<Redirect>,
    /// Tables of which the new body gets a copy that may be too short, and so reads behind a guard.
    pub(crate) guarded_copies: Vec<JumpTable>,
    /// The address of each guarded load, and an index into those copies. Sorted.
    pub(crate) guards: Vec<(u64, u32)>,
    /// Labels that have room for a jump to the new body, should their addresses stay old.
    pub(crate) roomy_labels: Vec<u64>,
    /// The sets of blocks that indirect jumps may lead to.
    pub(crate) groups: Vec<Vec<u64>>,
    /// Each such jump's address, in order, and its set.
    pub(super) jump_groups: Vec<(u64, u32)>,
}

/// An instruction that names a table's copy in the new body.
#[derive(Clone, Copy)]
pub(crate) struct Redirect {
    pub(crate) address: u64,
    /// An index into [`Findings::copies`].
    pub(crate) copy: u32,
    pub(crate) field: AddressField,
}

impl Findings {
    pub(crate) fn group_of(&self, jump: u64) -> Option<u32> {
        let index = self
            .jump_groups
            .binary_search_by_key(&jump, |it| it.0)
            .ok()?;
        Some(self.jump_groups[index].1)
    }
}
