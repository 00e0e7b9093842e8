//! Puts counters on the arcs that a spanning tree leaves out.

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;
use relace_linker::Target;

use super::entry_flags::FlagsAtEntries;
use super::graph::{Candidate, Graph, Place};
use crate::analysis::Findings;
use crate::formats::counter_file::{Meaning, chunk, encode_chunk};
use crate::ir::{Block, Body, Destination, Exit, Insertion, Roles};
use crate::rewrite::transform::{FragmentLayout, Temperature};
use crate::support::disjoint_sets::DisjointSets;

/// What the counting code of one task refers to.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub(super) entries: &'a FlagsAtEntries<'a>,
    pub(super) counters: Target,
    pub(super) recorder: Target,
    /// Site numbers count from here, and none is zero.
    pub(super) code_start: u64,
    pub(super) is_conservative: bool,
}

/// Instruments the units of one task.
pub(crate) struct Instrumenter<'a> {
    setting: Setting<'a>,
    graph: Graph,
    description: Vec<u8>,
    counters: u32,
    sites: u32,
}

/// What a task counts.
pub(crate) struct Counted {
    pub(crate) chunk: Vec<u8>,
    pub(crate) counters: u32,
    pub(crate) sites: u32,
}

impl<'a> Instrumenter<'a> {
    pub(super) fn new(setting: Setting<'a>) -> Self {
        Self {
            setting,
            graph: Graph::default(),
            description: Vec::new(),
            counters: 0,
            sites: 0,
        }
    }

    pub(crate) fn finish(self) -> Counted {
        Counted {
            chunk: encode_chunk(chunk::UNITS, self.counters.into(), &self.description),
            counters: self.counters,
            sites: self.sites,
        }
    }

    /// Adds the counting code to `body`, and returns its blocks in their input order.
    pub(crate) fn instrument<'arena>(
        &mut self,
        arena: &'arena Bump,
        body: &mut Body<'arena>,
        findings: Option<&Findings>,
    ) -> &'arena [FragmentLayout<'arena>] {
        self.graph
            .build(arena, body, self.setting.entries, findings);
        self.choose_arcs(arena);
        self.graph.flow.encode(&mut self.description);

        let mut blocks = ArenaVec::with_capacity_in(2 * body.blocks.len(), arena);
        blocks.extend_from_slice_copy(&body.blocks);
        let mut insertions = ArenaVec::with_capacity_in(2 * body.blocks.len(), arena);
        for (arc, candidate) in self.graph.flow.arcs.iter().zip(&self.graph.candidates) {
            if arc.is_counted {
                let (block, address) = make_room(&mut blocks, candidate);
                let snippet = self.setting.entries.input.isa.counters.count(
                    arena,
                    candidate.method,
                    self.setting.is_conservative,
                    self.setting.counters,
                    8 * self.counters,
                );
                insertions.push(Insertion {
                    replaces: None,
                    block,
                    address,
                    snippet,
                });
                self.counters += 1;
            }
            if let Meaning::Recorded { from } = arc.meaning {
                let code = &body.part_of(&body.blocks[candidate.block as usize]).code;
                let site = (from - self.setting.code_start) as u32 + 1;
                let snippet = self.setting.entries.input.isa.counters.record_target(
                    arena,
                    &code.bytes[(from - code.address) as usize..],
                    from,
                    site,
                    self.setting.recorder,
                );
                insertions.extend(snippet.map(|snippet| Insertion {
                    replaces: None,
                    block: candidate.block,
                    address: from,
                    snippet,
                }));
                self.sites += 1;
            }
        }
        insertions.sort_by_key(|insertion| (insertion.block, insertion.address));
        let first_new = body.blocks.len() as u32;
        body.blocks = blocks;
        body.insertions = insertions;
        arrange(arena, body, first_new)
    }

    /// The dearest arcs form the tree, whose counts follow from the others.
    fn choose_arcs(&mut self, arena: &Bump) {
        let Graph {
            flow,
            candidates,
            nodes,
            ..
        } = &mut self.graph;
        if self.setting.is_conservative {
            return flow.arcs.iter_mut().for_each(|arc| arc.is_counted = true);
        }
        let order = arena.alloc_slice_fill_with(candidates.len(), |index| {
            (!candidates[index].cost, index as u32)
        });
        order.sort_unstable();
        let mut joined = DisjointSets::new(*nodes as usize);
        for &mut (_, index) in order {
            let arc = &mut flow.arcs[index as usize];
            arc.is_counted = !joined.join(arc.tail, arc.head);
        }
    }
}

/// The block and the address for a counter. An edge of a branch gets a block of its own.
fn make_room(blocks: &mut ArenaVec<Block>, candidate: &Candidate) -> (u32, u64) {
    let new = blocks.len() as u32;
    let source = &mut blocks[candidate.block as usize];
    let edge = match candidate.place {
        Place::Within(address) => return (candidate.block, address),
        Place::Taken => &mut source.taken,
        Place::NotTaken => &mut source.next,
    };
    let taken = std::mem::replace(edge, Destination::inside(new));
    let (address, part) = (source.end(), source.part);
    blocks.push(Block {
        address,
        size: 0,
        sites: [0; 2],
        taken,
        next: Destination::NOWHERE,
        part,
        exit: Exit::Jump,
        roles: Roles::LIVE,
    });
    (new, address)
}

/// A new block on a fall-through follows its source; those on taken edges come last.
fn arrange<'a>(arena: &'a Bump, body: &Body, first_new: u32) -> &'a [FragmentLayout<'a>] {
    let if_new = |destination: Destination| destination.block().filter(|&block| block >= first_new);
    arena.alloc_slice_fill_with(body.parts.len(), |part| {
        let live = body.parts[part]
            .blocks
            .clone()
            .map(|it| (it, &body.blocks[it as usize]))
            .filter(|(_, block)| block.is_live());
        let inline = live
            .clone()
            .flat_map(|(index, block)| std::iter::once(index).chain(if_new(block.next)));
        let blocks = ArenaVec::from_iter_in(
            inline.chain(live.filter_map(|(_, block)| if_new(block.taken))),
            arena,
        );
        FragmentLayout {
            part: part as u32,
            ordinal: 0,
            temperature: Temperature::Hot,
            loops: &[],
            spares_branches: false,
            blocks: blocks.into_bump_slice(),
        }
    })
}
