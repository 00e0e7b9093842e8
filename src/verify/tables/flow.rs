//! The control-flow graph of a unit's input code, with a node for each instruction.

use std::ops::Range;

use crate::verify::FileComparison;
use crate::verify::isa::{CheckedCpu, CheckedInstruction, ControlEffect};
use crate::verify::read::claims::ClaimedEntry;

/// All that can run from the unit's entries on, without leaving the unit.
pub(super) struct InstructionGraph<'a, C> {
    pub(super) files: &'a FileComparison<'a, C>,
    code: Vec<Range<u64>>,
    /// The direct jumps and branches, as pairs of target and source. Sorted.
    branches: Vec<(u64, u64)>,
    /// The instructions that can go on to the next, as pairs of their end and their start. Sorted.
    falls: Vec<(u64, u64)>,
}

impl<'a, C: CheckedCpu> InstructionGraph<'a, C> {
    pub(super) fn of_unit(files: &'a FileComparison<'a, C>, unit: u32) -> Self {
        let mut graph = Self {
            files,
            code: files.code_of_unit(unit).collect(),
            branches: Vec::new(),
            falls: Vec::new(),
        };
        let entries = files
            .entries_of_unit(unit)
            .filter(|it| it.is(ClaimedEntry::QUEUED));
        let mut pending = Vec::from_iter(entries.map(|it| it.input).rev());
        let mut seen = Vec::from_iter(
            graph
                .code
                .iter()
                .map(|it| vec![false; (it.end - it.start) as usize]),
        );
        while let Some(address) = pending.pop() {
            let Some(part) = graph.part_of(address) else {
                continue;
            };
            if !std::mem::replace(
                &mut seen[part][(address - graph.code[part].start) as usize],
                true,
            ) {
                let [next, target] = graph.successors(address);
                graph.falls.extend(next.map(|it| (it, address)));
                graph.branches.extend(target.map(|it| (it, address)));
                pending.extend(target.into_iter().chain(next));
            }
        }
        graph.branches.sort_unstable();
        graph.falls.sort();
        graph
    }

    pub(super) fn part_of(&self, address: u64) -> Option<usize> {
        crate::support::ranges::range_at(&self.code, address)
    }

    /// How many instructions there are, roughly.
    pub(super) fn size(&self) -> usize {
        self.falls.len()
    }

    pub(super) fn instruction(&self, address: u64) -> C::Instruction<'a> {
        C::decode(self.files.input.bytes_from(address))
    }

    /// The next instruction if control can go on there, and the target of a direct jump or branch.
    pub(super) fn successors(&self, address: u64) -> [Option<u64>; 2] {
        let instruction = self.instruction(address);
        let (next, target) = (address + instruction.length(), || {
            instruction.target(address)
        });
        match instruction.control() {
            ControlEffect::Jump => [None, Some(target())],
            ControlEffect::Branch => [Some(next), Some(target())],
            ControlEffect::IndirectJump
            | ControlEffect::Return
            | ControlEffect::Leave
            | ControlEffect::Invalid => [None; 2],
            _ => [Some(next), None],
        }
    }

    /// The instructions that lead to `address` by a direct edge.
    pub(super) fn predecessors(&self, address: u64) -> impl Iterator<Item = u64> {
        sources(&self.falls, address).chain(sources(&self.branches, address))
    }

    /// Whether the new code can be entered at `address` from somewhere that the graph does not show.
    /// With `state` of [`ClaimedEntry::OPEN`], the unit's copied tables do not count.
    pub(super) fn is_entered(&self, address: u64, state: u8) -> bool {
        (self.files.claims.entry(address)).is_some_and(|it| it.1.is(state))
    }
}

/// The second halves of the sorted `pairs` whose first half is `key`.
pub(super) fn sources(pairs: &[(u64, u64)], key: u64) -> impl Iterator<Item = u64> {
    let later = pairs[pairs.partition_point(|it| it.0 < key)..].iter();
    later.take_while(move |it| it.0 == key).map(|it| it.1)
}
