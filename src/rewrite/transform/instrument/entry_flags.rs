//! Where a counter may change the flags just before a call or a jump to another function.

use rayon::prelude::*;

use crate::binary::Input;

/// Whether code overwrites the flags before it can read them, for each place that calls lead to.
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
            // The dynamic linker's resolver keeps no flags, so no call through a PLT can pass them.
            None => !self.input.functions.is_code(address),
        }
    }
}
