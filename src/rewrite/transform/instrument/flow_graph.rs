//! Builds a unit's flow graph for instrumentation, and finds the cheapest way to count each arc.
//!
//! Solving for the uncounted arcs relies on flow being conserved. It is not conserved across a
//! call, which may throw, exit or return twice. So each basic block is cut after every call into
//! *stretches* of straight-line code. Each stretch is an arc, and so is each edge between two
//! blocks. The cuts, and all entries and exits of the unit, are one single node, `ELSEWHERE`:
//!
//! ```text
//! entry:  mov; call f       ELSEWHERE -> ELSEWHERE     a stretch, and a cycle, so it is always counted
//!         test; je L        ELSEWHERE -> 1             a stretch
//!                           1 -> 2,  1 -> 3            the two edges of the branch
//! ```
//!
//! Making a stretch an arc lets its counter go anywhere inside it, such as where the flags are
//! dead.

use bumpalo::Bump;

use super::entry_flags::FlagsAtEntries;
use crate::analysis::UnitFindings;
use crate::formats::counter_file::{ArcMeaning, ELSEWHERE, FlowArc, UnitFlow};
use crate::ir::{Block, BlockIndex, Body, Destination, Exit, Roles, Site, SiteKind};
use crate::isa::{CounterSpots, CountingMethod, FirstFlagUse};

/// Where a counter would go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CounterPlace {
    /// Before the instruction at this input address in the block.
    Within(u64),
    /// In a new block, on the taken edge of the block's conditional branch.
    Taken,
    /// In a new block, on its fall-through edge.
    NotTaken,
}

/// Where and how an arc would be counted, if it is left out of the spanning tree.
#[derive(Clone, Copy)]
pub(super) struct CounterCandidate {
    pub(super) block: BlockIndex,
    pub(super) place: CounterPlace,
    pub(super) method: CountingMethod,
    /// What counting it is expected to cost at run time.
    pub(super) cost: u32,
}

/// The flow graph of one unit. It is refilled for each unit of a task, to spare allocations.
#[derive(Default)]
pub(super) struct CountingGraph {
    pub(super) flow: UnitFlow,
    /// One for each arc of `flow`.
    pub(super) candidates: Vec<CounterCandidate>,
    pub(super) node_count: u32,
    /// Where a counter could go in each stretch, block after block.
    stretches: Vec<CounterSpots>,
}

/// What the builder knows of one block.
#[derive(Clone, Copy, Default)]
struct BlockCountingFacts {
    /// An index into [`CountingGraph::stretches`].
    first_stretch: u32,
    /// The node at the block's start.
    head: u32,
    /// A guess at how often the block runs, compared with the others.
    weight: u32,
    /// Whether the flags are known to be dead at the block's start.
    flags_dead: bool,
}

struct CountingGraphBuilder<'a> {
    graph: &'a mut CountingGraph,
    body: &'a Body<'a>,
    entries: &'a FlagsAtEntries<'a>,
    findings: Option<&'a UnitFindings>,
    facts: &'a mut [BlockCountingFacts],
}

/// The stretches of a block: the bytes of each, their input address, and the call that ends it if
/// one does. An empty block has one empty stretch.
fn stretches<'a>(
    body: &Body<'a>,
    block: &Block,
) -> impl Iterator<Item = (&'a [u8], u64, Option<&'a Site>)> + use<'a> {
    let code = body.part_of(block).code;
    let (first, end) = (
        (block.address - code.address) as u32,
        (block.end() - code.address) as u32,
    );
    let calls = body.sites(block).iter().filter(|site| site.is_call());
    let mut start = first;
    calls.map(Some).chain([None]).filter_map(move |call| {
        let range = start..call.map_or(end, Site::end);
        start = range.end;
        (!range.is_empty() || range.start == first).then(|| {
            (
                &code.bytes[range.start as usize..range.end as usize],
                code.address + u64::from(range.start),
                call,
            )
        })
    })
}

impl CountingGraph {
    /// Replaces the graph with that of `body`. No arc is marked as counted yet.
    pub(super) fn build(
        &mut self,
        arena: &Bump,
        body: &Body,
        entries: &FlagsAtEntries,
        findings: Option<&UnitFindings>,
    ) {
        self.flow.arcs.clear();
        self.candidates.clear();
        self.stretches.clear();
        self.node_count = 1;
        self.flow.groups = findings.map_or(Vec::new(), |findings| findings.groups.clone());
        let facts = arena.alloc_slice_fill_default(body.blocks.len());
        let mut builder = CountingGraphBuilder {
            graph: self,
            body,
            entries,
            findings,
            facts,
        };
        builder.survey_blocks();
        builder.estimate_weights(arena);
        for (index, block) in body.live_blocks() {
            let tail = builder.add_stretches(index, block);
            builder.add_exits(index, block, tail);
        }
    }

    fn new_node(&mut self) -> u32 {
        self.node_count += 1;
        self.node_count - 1
    }
}

impl CountingGraphBuilder<'_> {
    /// Gives each block its first node, scans its stretches, and finds where the flags are dead.
    fn survey_blocks(&mut self) {
        let body = self.body;
        for (index, block) in body.live_blocks() {
            let head = if block.is_entry() {
                ELSEWHERE
            } else {
                self.graph.new_node()
            };
            self.facts[index] = BlockCountingFacts {
                first_stretch: self.graph.stretches.len() as u32,
                head,
                ..BlockCountingFacts::default()
            };
            self.graph
                .stretches
                .extend(stretches(body, block).map(|(bytes, address, _)| {
                    self.entries.input.isa.counters.find_spots(bytes, address)
                }));
        }
        // Flags count as live until shown dead, so stopping after two backward passes is safe, and
        // at worst makes a counter dearer.
        for _ in 0..2 {
            for (index, block) in body
                .blocks
                .iter()
                .enumerate()
                .rev()
                .filter(|(_, block)| block.is_live())
            {
                self.facts[index].flags_dead = match self.graph.stretches
                    [self.facts[index].first_stretch as usize]
                    .first_use
                {
                    FirstFlagUse::None => self.flags_dead_after(
                        block,
                        body.sites(block).iter().find(|site| site.is_call()),
                    ),
                    first_use => first_use == FirstFlagUse::Overwrites,
                };
            }
        }
    }

    /// Whether the flags are dead at the end of a stretch of `block`: the one that ends in `call`,
    /// or else the last.
    fn flags_dead_after(&self, block: &Block, call: Option<&Site>) -> bool {
        match (call, block.exit) {
            (Some(call), _) => {
                call.kind == SiteKind::Call
                    && self
                        .entries
                        .are_dead_at(call.target(self.body.part_of(block).code.address))
            }
            (None, Exit::Fall) => !self.ends_in_trap(block) && self.flags_dead_at(block.next),
            (None, Exit::Jump) => self.flags_dead_at(block.taken),
            (None, _) => false,
        }
    }

    fn flags_dead_at(&self, destination: Destination) -> bool {
        match destination.block() {
            Some(block) => self.facts[block].flags_dead,
            None => self
                .body
                .address_of(destination)
                .is_some_and(|it| self.entries.are_dead_at(it)),
        }
    }

    fn ends_in_trap(&self, block: &Block) -> bool {
        self.body
            .sites(block)
            .last()
            .is_some_and(|site| site.kind == SiteKind::Trap)
    }

    /// Guesses how often blocks run. A backward conditional branch closes a loop over all the
    /// blocks that it spans, and each level of nesting, up to four, makes a block four times as
    /// frequent.
    fn estimate_weights(&mut self, arena: &Bump) {
        let changes = arena.alloc_slice_fill_copy(self.facts.len() + 1, 0i32);
        for (index, block) in self.body.live_blocks() {
            if let Some(head) = block
                .taken
                .block()
                .filter(|&it| it <= index && block.exit != Exit::Jump)
            {
                changes[head] += 1;
                changes[index.index() + 1] -= 1;
            }
        }
        let mut depth = 0;
        for (facts, change) in self.facts.iter_mut().zip(changes) {
            depth += *change;
            facts.weight = 1 << (2 * depth.min(4));
        }
    }

    /// Adds an arc and the way to count it. `share` is the part of the block's runs, in eighths,
    /// that is expected to pass `place`.
    fn add_arc(
        &mut self,
        arc: FlowArc,
        block: BlockIndex,
        place: CounterPlace,
        method: CountingMethod,
        share: u32,
    ) {
        // Rough times in cycles, of which only the ratios matter.
        let price = match method {
            CountingMethod::Increment => 2,
            CountingMethod::Through(_) => 4,
            CountingMethod::Spill => 9,
        };
        // A counter on a taken edge lies out of line, and has to jump back.
        let jump_cost = if place == CounterPlace::Taken { 4 } else { 0 };
        let cost = self.facts[block].weight * share * (price + jump_cost);
        self.graph.flow.arcs.push(arc);
        self.graph.candidates.push(CounterCandidate {
            block,
            place,
            method,
            cost,
        });
    }

    /// Adds an arc for each stretch of a block. Returns the node at the block's end.
    fn add_stretches(&mut self, index: BlockIndex, block: &Block) -> u32 {
        let (facts, code) = (self.facts[index], self.body.part_of(block).code);
        // An arc runs from its tail to its head, so the block's first arc starts at the block's top.
        let mut tail = facts.head;
        for (number, (_, address, call)) in
            (facts.first_stretch as usize..).zip(stretches(self.body, block))
        {
            let stretch = self.graph.stretches[number];
            let (place, method) = match (stretch.flags_dead_at, stretch.register_dead_at) {
                (Some(place), _) => (place, CountingMethod::Increment),
                _ if self.flags_dead_after(block, call) => (stretch.end, CountingMethod::Increment),
                (_, Some((place, register))) => (place, CountingMethod::Through(register)),
                _ => (stretch.start, CountingMethod::Spill),
            };
            let closing = call.or(self
                .body
                .sites(block)
                .last()
                .filter(|_| block.exit == Exit::Indirect));
            let meaning = closing.map_or(ArcMeaning::StraightLine, |site| {
                self.meaning(site, code.address)
            });
            // Whether all that enters the stretch also leaves it by the edges of the block.
            let goes_on =
                call.is_none() && block.successors().next().is_some() && !self.ends_in_trap(block);
            // A jump out of the unit has no successor block, but it has an edge too.
            let goes_on =
                goes_on || (call.is_none() && matches!(block.exit, Exit::Jump | Exit::Branch(_)));
            let head = if goes_on {
                self.graph.new_node()
            } else {
                ELSEWHERE
            };
            let entry = (address == block.address && block.is_entry()).then_some(address);
            let is_callable =
                entry.is_some() && block.roles.intersects(Roles::START | Roles::CALLED);
            self.add_arc(
                FlowArc {
                    tail,
                    head,
                    is_counted: false,
                    entry,
                    is_callable,
                    meaning,
                },
                index,
                CounterPlace::Within(place),
                method,
                8,
            );
            tail = head;
        }
        tail
    }

    /// What the count of a stretch says, if it ends in `site`, a call or an indirect jump.
    /// `function` is the address of its function.
    fn meaning(&self, site: &Site, function: u64) -> ArcMeaning {
        let from = function + u64::from(site.offset);
        match (
            site.kind,
            self.findings.and_then(|findings| findings.group_of(from)),
        ) {
            (SiteKind::Call, _) => self.transfer(from, site.target(function)),
            (SiteKind::IndirectJump, Some(group)) => ArcMeaning::IndirectJump { from, group },
            _ => ArcMeaning::IndirectCall { from },
        }
    }

    /// A direct transfer of control. The counter file gives a target outside every function as
    /// zero.
    fn transfer(&self, from: u64, to: u64) -> ArcMeaning {
        ArcMeaning::Transfer {
            from,
            to: if self.entries.input.functions.containing(to).is_some() {
                to
            } else {
                0
            },
        }
    }

    /// Adds an arc for each edge that leaves a block, from `tail`, the node at its end.
    fn add_exits(&mut self, index: BlockIndex, block: &Block, tail: u32) {
        let code = &self.body.part_of(block).code;
        let last_instruction = || {
            (block.address..block.end())
                .rev()
                .find(|&it| code.starts_instruction(it))
                .unwrap_or(block.address)
        };
        let is_backward = block.taken.block().is_some_and(|target| target <= index);
        // For each edge: its destination, the address that a profile gives as its source, the place
        // for a counter, and its share in eighths. A backward branch is guessed to be taken, and a
        // forward one not.
        let exits = match block.exit {
            Exit::Fall => [
                Some((
                    block.next,
                    last_instruction(),
                    CounterPlace::Within(block.end()),
                    8,
                )),
                None,
            ],
            Exit::Jump => [
                Some((
                    block.taken,
                    block.end(),
                    CounterPlace::Within(block.end()),
                    8,
                )),
                None,
            ],
            Exit::Branch(_) => [
                Some((
                    block.taken,
                    block.end(),
                    CounterPlace::Taken,
                    if is_backward { 6 } else { 3 },
                )),
                Some((
                    block.next,
                    block.end(),
                    CounterPlace::NotTaken,
                    if is_backward { 2 } else { 5 },
                )),
            ],
            _ => [None; 2],
        };
        for (destination, from, place, share) in exits.into_iter().flatten() {
            let Some(to) = self.body.address_of(destination) else {
                continue;
            };
            let target = destination.block().map(|block| self.facts[block]);
            let first = target.map(|facts| self.graph.stretches[facts.first_stretch as usize]);
            let method = match first
                .and_then(|it| it.register_dead_at)
                .filter(|&(place, _)| place == to)
            {
                _ if self.flags_dead_at(destination) => CountingMethod::Increment,
                Some((_, register)) => CountingMethod::Through(register),
                None => CountingMethod::Spill,
            };
            let head = target.map_or(ELSEWHERE, |facts| facts.head);
            let arc = FlowArc {
                tail,
                head,
                is_counted: false,
                entry: None,
                is_callable: false,
                meaning: self.transfer(from, to),
            };
            self.add_arc(arc, index, place, method, share);
        }
    }
}
