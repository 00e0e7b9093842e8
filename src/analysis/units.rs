//! Joins functions that share a stack frame into *units*, which move or stay as a whole.
//!
//! A compiler may split `f` into `f` and `f.cold`, each with its own symbol and FDE. They branch
//! into each other freely, so their control flow can only be followed together.

use rayon::prelude::*;

use crate::binary::{FunctionTraits, Input, UnwindTable};
use crate::ir::FunctionId;
use crate::support::disjoint_sets::DisjointSets;

const NO_NEXT: u32 = u32::MAX;

/// A partition of all functions into units. Most units are a single function.
pub(crate) struct Units {
    /// For each function, its unit's leader: the part with the lowest address.
    leaders: Vec<u32>,
    /// For each function, the next part of its unit, or `NO_NEXT`.
    next: Vec<u32>,
}

impl Units {
    /// `jumps` has each direct jump that leaves a function, as that function and the target. A jump
    /// joins two functions unless it is a tail call, which leads to the start of a function that is
    /// not a split-off part. The pairs in `ties` are always joined.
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

/// Whether the compiler split `id` off another function. The name tells, if there is one. Otherwise
/// the sign is an FDE that starts with a frame already built. `unwind_table` is scratch space.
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
        _ => function.traits.contains(FunctionTraits::SPLIT_PART),
    }
}
