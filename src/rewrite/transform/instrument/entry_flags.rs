//! Says whether the flags are dead at the target of a call or tail call.
//!
//! If they are, a counter just before the call may be a plain increment. The ABI says that they
//! always are, but hand-written assembly sometimes passes an argument in the flags, so each callee
//! is checked.

use rayon::prelude::*;

use crate::binary::Input;

/// For each function, whether it overwrites the flags before it can read them.
pub(super) struct FlagsAtEntries<'a> {
    pub(super) input: &'a Input<'a>,
    are_dead: Vec<bool>,
}

impl<'a> FlagsAtEntries<'a> {
    pub(super) fn find(input: &'a Input<'a>) -> Self {
        let ids = input.functions.par_ids();
        Self {
            input,
            are_dead: ids
                .map(|id| input.isa.counters.overwrites_flags(input.code(id)))
                .collect(),
        }
    }

    pub(super) fn are_dead_at(&self, address: u64) -> bool {
        match self.input.functions.starting_at(address) {
            Some(id) => self.are_dead[id.index()],
            // `is_code` is false for the PLT. The dynamic linker's resolver does not preserve the
            // flags, so no call through the PLT can pass them.
            None => !self.input.functions.is_code(address),
        }
    }
}
