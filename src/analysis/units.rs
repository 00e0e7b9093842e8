//! Joins functions that share a frame into units, which move or stay as a whole.

use rayon::prelude::*;

use crate::binary::{Input, Traits, UnwindTable};
use crate::ir::FunctionId;
use crate::support::disjoint_sets::DisjointSets;

const NO_NEXT: u32 = u32::MAX;

pub(crate) struct Units {
    /// For each function, the first of its unit.
    leaders: Vec<u32>,
    /// For each function, the next of its unit.
    next: Vec<u32>,
}

impl Units {
    /// A jump joins two functions unless it is a tail call: one to the start of a true function.
    /// `ties` always do.
    pub(super) fn join(
        input: &Input,
        jumps: &[(FunctionId, u64)],
        ties: &[(FunctionId, FunctionId)],
    ) -> Self {
        let pairs: Vec<(FunctionId, FunctionId)> = (jumps.par_iter())
            .map_init(UnwindTable::default, |unwind_table, &(from, target)| {
                let to = input.functions.containing(target)?;
                (input.functions[to].address != target || is_split_part(input, to, unwind_table))
                    .then_some((from, to))
            })
            .flatten()
            .collect();
        let mut sets = DisjointSets::new(input.functions.len());
        for (from, to) in pairs.iter().chain(ties) {
            sets.join(from.0, to.0);
        }
        let leaders = sets.into_least_members();
        let mut next = vec![NO_NEXT; leaders.len()];
        for (index, &leader) in leaders.iter().enumerate().rev() {
            if index != leader as usize {
                next[index] = std::mem::replace(&mut next[leader as usize], index as u32);
            }
        }
        Self { leaders, next }
    }

    pub(crate) fn leader(&self, id: FunctionId) -> FunctionId {
        FunctionId(self.leaders[id.index()])
    }

    /// The functions of the unit that `id` belongs to, by address.
    pub(crate) fn parts(&self, id: FunctionId) -> impl Iterator<Item = FunctionId> + Clone {
        std::iter::successors(Some(self.leader(id)), |part| {
            Some(self.next[part.index()])
                .filter(|&next| next != NO_NEXT)
                .map(FunctionId)
        })
    }
}

/// Whether the compiler split `id` off another function, by its name or else its unwind rules.
pub(super) fn is_split_part<'a>(
    input: &Input<'a>,
    id: FunctionId,
    unwind_table: &mut UnwindTable<'a>,
) -> bool {
    let function = &input.functions[id];
    match (function.symbol(), input.fde(id)) {
        (None, Some(fde)) => {
            unwind_table.load(input, fde).is_ok() && unwind_table.starts_inside_a_frame()
        }
        _ => function.traits.contains(Traits::SPLIT_PART),
    }
}
