//! The code that instrumentation inserts, and where it can go.
//!
//! No calling convention is assumed: flags or a register are free only where the very next
//! instructions overwrite them.

use bumpalo::Bump;
use relace_linker::Target;

use crate::ir::{Register, Snippet};

pub(crate) trait CounterCode: Sync {
    /// Where a counter could go in `bytes`, which hold no call or jump but as their last instruction.
    fn find_spots(&self, bytes: &[u8], address: u64) -> CounterSpots;

    /// Whether the code that starts `bytes` overwrites the flags before anything can read them.
    fn overwrites_flags(&self, bytes: &[u8]) -> bool;

    /// Adds one to the 64-bit counter at `offset` from `counters`.
    fn count<'a>(
        &self,
        arena: &'a Bump,
        method: CountingMethod,
        is_atomic: bool,
        counters: Target,
        offset: u32,
    ) -> Snippet<'a>;

    /// Passes `site`, and where the indirect call or jump in `bytes` goes, to the routine `recorder`.
    /// `None` for the forms that no compiler writes.
    fn record_target<'a>(
        &self,
        arena: &'a Bump,
        bytes: &[u8],
        address: u64,
        site: u32,
        recorder: Target,
    ) -> Option<Snippet<'a>>;
}

/// How a counter is incremented, cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CountingMethod {
    /// The flags are dead.
    Increment,
    /// The flags may be live, but this register is dead.
    Through(Register),
    /// Everything may be live.
    Spill,
}

/// What straight-line code does first to the flags that an increment would change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FirstFlagUse {
    Overwrites,
    Reads,
    None,
}

/// Where a counter could go in straight-line code.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CounterSpots {
    /// The first place: `endbr64` must stay where indirect branches land.
    pub(crate) start: u64,
    /// The last place: before a closing call, return or jump.
    pub(crate) end: u64,
    pub(crate) first_use: FirstFlagUse,
    /// An instruction that overwrites the flags without reading them.
    pub(crate) flags_dead_at: Option<u64>,
    /// An instruction that cannot fault, and overwrites this register without reading it.
    pub(crate) register_dead_at: Option<(u64, Register)>,
}
