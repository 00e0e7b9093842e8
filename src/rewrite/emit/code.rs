//! The new code once it is in the link graph: its sections, and the fragments in them.

use std::ops::Range;

use anyhow::{Context, Result};
use hashbrown::HashMap;
use relace_linker::{Appended, BlockId, LinkGraph, LocalBlock, SectionId, SymbolId};

use super::{AnchoredRows, Targets};
use crate::binary::functions::part_names::Suffix;
use crate::binary::{CallSite, Cie};
use crate::ir::FunctionId;
use crate::rewrite::plan::Plan;
use crate::rewrite::transform::instrument::Counters;
use crate::rewrite::transform::{DynamicStatistics, PassChanges, StandIn, Temperature};

const ARE_PLACED: &str = "`Code::ensure_placed` has passed";

/// The address of what was emitted at `offset` in `block`, or an error if the linker gave it none.
pub(crate) fn placed_address(graph: &LinkGraph, block: BlockId, offset: u32) -> Result<u64> {
    graph.anchor_address(block, offset).with_context(|| {
        let section = graph.section(graph.block_section(block)).name();
        format!("a block of {section} has no address")
    })
}

/// A stretch of a fragment, and the input code that it stands for. It ends where the next starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) input: u64,
    pub(crate) offset: u32,
    /// How many bytes are copied from `input`. None are if the code is our own.
    pub(crate) copied: u32,
    /// How far our own code has moved the stack pointer down.
    pub(crate) stack_depth: u16,
    /// Whether our own code does the work of the instruction at `input`.
    pub(crate) stands_in: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct CodeSections {
    pub(crate) hot: SectionId,
    pub(crate) warm: SectionId,
    pub(crate) cold: SectionId,
    /// Routines of our own, such as those that run at start-up.
    pub(crate) injected: SectionId,
    pub(crate) counters: SectionId,
    /// Copies of jump tables.
    pub(crate) tables: SectionId,
    pub(crate) address_map: SectionId,
}

impl CodeSections {
    /// The sections whose order matters, as they follow each other.
    pub(crate) fn in_order(self) -> [SectionId; 2] {
        [self.hot, self.warm]
    }
}

/// One linker block of new code: a function, or a piece of one.
pub(crate) struct Fragment {
    pub(super) block: LocalBlock,
    pub(crate) function: FunctionId,
    /// Its position among the fragments of its function. The first holds the entry.
    pub(crate) ordinal: u32,
    pub(crate) temperature: Temperature,
    pub(super) unwind_rows: [u32; 2],
    pub(super) call_sites: [u32; 2],
}

/// The fragments of one task. Those of a function are adjacent.
pub(crate) struct FragmentGroup {
    pub(super) appended: Appended,
    pub(crate) fragments: Vec<Fragment>,
    pub(super) unwind_rows: Vec<u8>,
    pub(super) call_sites: Vec<CallSite>,
    pub(super) stand_ins: Vec<(StandIn, LocalBlock, u32)>,
}

/// All new code.
pub(crate) struct Code {
    pub(crate) sections: CodeSections,
    pub(crate) groups: Vec<FragmentGroup>,
    pub(crate) statistics: DynamicStatistics,
    pub(crate) changes: PassChanges,
    pub(crate) counters: Option<Counters>,
    /// The symbol of the plan's first entry; the others follow.
    pub(super) first_symbol: SymbolId,
    /// Whether fragments are named for their temperature, and not numbered.
    pub(super) is_three_way: bool,
}

impl FragmentGroup {
    /// The fragments of each function.
    pub(crate) fn functions(&self) -> impl Iterator<Item = &[Fragment]> {
        self.fragments.chunk_by(|a, b| a.function == b.function)
    }

    pub(crate) fn block(&self, fragment: &Fragment) -> BlockId {
        self.appended.block(fragment.block)
    }

    /// Where the linker put a fragment.
    pub(crate) fn range(&self, fragment: &Fragment, graph: &LinkGraph) -> Range<u64> {
        let block = self.block(fragment);
        let address = graph.block_address(block).expect(ARE_PLACED);
        address..address + u64::from(graph.block_size(block))
    }

    pub(crate) fn unwind_rows(&self, fragment: &Fragment) -> AnchoredRows<'_> {
        let [start, end] = fragment.unwind_rows;
        AnchoredRows(&self.unwind_rows[start as usize..end as usize])
    }

    /// Appends the unwind program of a fragment that the linker has relaxed. `cie` is its function's.
    pub(crate) fn write_unwind_program(
        &self,
        fragment: &Fragment,
        cie: &Cie,
        graph: &LinkGraph,
        program: &mut Vec<u8>,
    ) {
        let block = self.block(fragment);
        let (size, relaxed) = (graph.block_size(block), |it| {
            graph.relaxed_offset(block, it)
        });
        (self.unwind_rows(fragment)).encode(size, cie.program.code_alignment, relaxed, program);
    }

    /// The call sites of a fragment that the linker has relaxed, counted from its start.
    pub(crate) fn call_sites(&self, fragment: &Fragment, graph: &LinkGraph) -> Vec<CallSite> {
        let (block, [first, end]) = (self.block(fragment), fragment.call_sites);
        let relax = |site: &CallSite| {
            let bounds = [site.start as u32, site.start as u32 + site.length];
            let [start, end] = bounds.map(|it| graph.relaxed_offset(block, it));
            (start < end).then_some(CallSite {
                start: start.into(),
                length: end - start,
                ..*site
            })
        };
        self.call_sites[first as usize..end as usize]
            .iter()
            .filter_map(relax)
            .collect()
    }
}

/// Where a function's entry fragment went.
#[derive(Clone, Copy, Default)]
pub(crate) struct NewBody {
    pub(crate) address: u64,
    pub(crate) size: u32,
    /// Zero if the function did not move.
    pub(crate) fragments: u32,
}

impl Code {
    /// Fails unless every fragment has an address, which an experiment's hook could prevent. All
    /// that asks where the linker put a fragment relies on this.
    pub(crate) fn ensure_placed(&self, graph: &LinkGraph) -> Result<()> {
        (self.fragments()).try_for_each(|(_, block)| placed_address(graph, block, 0).map(drop))
    }

    pub(crate) fn targets<'a>(&self, plan: &'a Plan) -> Targets<'a> {
        Targets {
            plan,
            first_symbol: self.first_symbol,
        }
    }

    /// What follows the function's name in that of a fragment, unless that holds the entry.
    pub(crate) fn suffix(&self, fragment: &Fragment, first_number: u32) -> Option<Suffix> {
        let earlier = fragment.ordinal.checked_sub(1)?;
        Some(match fragment.temperature {
            _ if !self.is_three_way => {
                Suffix::Numbered(u64::from(first_number) + u64::from(earlier))
            }
            Temperature::Warm => Suffix::Warm,
            _ => Suffix::Cold,
        })
    }

    /// Every fragment, with its linker block.
    pub(crate) fn fragments(&self) -> impl Iterator<Item = (&Fragment, BlockId)> {
        let groups = self.groups.iter();
        groups.flat_map(|group| group.fragments.iter().map(|it| (it, group.block(it))))
    }

    /// Where the linker put each fragment.
    pub(crate) fn ranges(
        &self,
        graph: &LinkGraph,
    ) -> impl Iterator<Item = (&Fragment, Range<u64>)> {
        let groups = self.groups.iter();
        groups.flat_map(|group| {
            group
                .fragments
                .iter()
                .map(|it| (it, group.range(it, graph)))
        })
    }

    /// The code that passes added and debuggers must know of, with where the linker put it.
    pub(crate) fn stand_ins(&self, graph: &LinkGraph) -> impl Iterator<Item = (&StandIn, u64)> {
        self.groups.iter().flat_map(move |group| {
            group
                .stand_ins
                .iter()
                .map(move |(stand_in, block, offset)| {
                    let address = graph.anchor_address(group.appended.block(*block), *offset);
                    (stand_in, address.expect(ARE_PLACED))
                })
        })
    }

    /// For each fragment that holds no entry, the one that holds its function's, if that `is_wanted`.
    pub(crate) fn entry_blocks(
        &self,
        is_wanted: impl Fn(FunctionId) -> bool,
    ) -> HashMap<BlockId, BlockId> {
        let mut entries = HashMap::new();
        for group in &self.groups {
            for fragments in group
                .functions()
                .filter(|it| it.len() > 1 && is_wanted(it[0].function))
            {
                let further = fragments[1..].iter();
                entries.extend(further.map(|it| (group.block(it), group.block(&fragments[0]))));
            }
        }
        entries
    }

    /// For each of `count` functions, once the code is placed.
    pub(crate) fn new_bodies(&self, count: usize, plan: &Plan, graph: &LinkGraph) -> Vec<NewBody> {
        let mut bodies = vec![NewBody::default(); count];
        for group in &self.groups {
            for fragments in group.functions() {
                let Range {
                    start: address,
                    end,
                } = group.range(&fragments[0], graph);
                bodies[fragments[0].function.index()] = NewBody {
                    address,
                    size: (end - address) as u32,
                    fragments: fragments.len() as u32,
                };
                for twin in plan.folds.twins(fragments[0].function) {
                    bodies[twin.index()] = bodies[fragments[0].function.index()];
                }
            }
        }
        bodies
    }
}

#[test]
fn a_fragment_takes_32_bytes() {
    assert_eq!(size_of::<Fragment>(), 32);
}
