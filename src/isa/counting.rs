//! The code that instrumentation inserts, and where it can go.
//!
//! The cheapest counter is one increment in memory, but that changes the flags. Where the flags may
//! be live it takes a free register, or else a spill to the stack. No calling convention is
//! assumed: the flags or a register count as dead only where the instructions that follow overwrite
//! them.

use bumpalo::Bump;
use relace_linker::Target;

use crate::ir::{Register, Snippet};

/// Finds places for counters, and encodes them.
pub(crate) trait CounterCode: Sync {
    /// Finds where a counter could go in `bytes`. Only their last instruction may be a call or a
    /// jump.
    fn find_spots(&self, bytes: &[u8], address: u64) -> CounterSpots;

    /// Whether the code that starts `bytes` overwrites the flags before anything can read them.
    fn overwrites_flags(&self, bytes: &[u8]) -> bool;

    /// Code that adds one to the 64-bit counter at `offset` from `counters`.
    fn count<'a>(
        &self,
        arena: &'a Bump,
        method: CountingMethod,
        is_atomic: bool,
        counters: Target,
        offset: u32,
    ) -> Snippet<'a>;

    /// Code that goes before the indirect call or jump that starts `bytes`. It passes the number
    /// `site` and the branch's target to the routine `recorder`. Returns `None` for the forms that
    /// no compiler writes.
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
    /// Everything may be live, so what the counter changes is saved on the stack.
    Spill,
}

/// What straight-line code does first to the flags that an increment would change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FirstFlagUse {
    Overwrites,
    /// It reads them, or transfers control to code that might.
    Reads,
    /// It leaves them alone, so they are live if they are live after it.
    None,
}

/// Where a counter could go in straight-line code.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CounterSpots {
    /// The first possible address. It follows any `endbr64`, which must stay where indirect
    /// branches land.
    pub(crate) start: u64,
    /// The last possible address, before a closing call, return or jump. The search stops at
    /// `flags_dead_at`, so this is exact only if there is no such instruction.
    pub(crate) end: u64,
    pub(crate) first_use: FirstFlagUse,
    /// The address of an instruction that overwrites the flags without reading them.
    pub(crate) flags_dead_at: Option<u64>,
    /// The address of an instruction that overwrites this register without reading it, and that
    /// cannot fault.
    pub(crate) register_dead_at: Option<(u64, Register)>,
}
