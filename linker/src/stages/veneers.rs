//! Adds veneers for the calls and branches that cannot reach their targets.
//!
//! A veneer is a few instructions that reach anywhere. The branch goes to the veneer instead, so
//! the veneer must lie near it. Each section of code is cut into groups of blocks, so small that
//! any branch of a group reaches past its end even if all its other branches need veneers too.
//! There lies the group's island, which holds one veneer for each distinct far target:
//!
//! ```text
//! | f | g | h | island | i | j | island | ...
//!   `-- call k --^  `---------------------------> k
//! ```
//!
//! Whether a branch reaches is judged on final addresses, after relaxation and placement. But a new
//! island moves what follows it, and may push other branches out of reach, so the linker relaxes,
//! places and asks again until nothing is added. A veneer is never taken back. After a few rounds,
//! branches that merely come close to the limit get veneers too, which ends any long chain.
//!
//! A section at a fixed address gets no islands, as its client has counted its bytes.

use hashbrown::HashMap;
use rayon::prelude::*;

use crate::{Batch, BlockId, Edge, EdgeKind, LinkError, LinkGraph, Protection, SectionId, Target};

/// For so many rounds, only the branches that are really out of reach get a veneer.
const EXACT_ROUNDS: u32 = 4;

/// A block that the linker added to carry branches to a far target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Veneer {
    /// The veneer.
    pub block: BlockId,
    /// Where it leads, with `anchor`. That is a block wherever the linker knew of one.
    pub target: Target,
    /// The emitted offset in the target.
    pub anchor: u32,
    /// Whether its users are calls. Otherwise they are jumps, and none has pushed a frame.
    pub is_for_calls: bool,
}

/// Branches of one group with the same key share a veneer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct VeneerKey {
    /// The last block of the group.
    island: BlockId,
    is_call: bool,
    target: Target,
    anchor: u32,
    addend: i64,
}

/// The islands of one layout.
pub(crate) struct Islands {
    reach: u32,
    /// Each block that has calls or branches, with the block that its island follows.
    users: Vec<(BlockId, BlockId)>,
    veneers: HashMap<VeneerKey, BlockId>,
    round: u32,
}

impl Islands {
    /// Chooses the places of islands in `sections`. `None` if the CPU never needs any.
    pub(crate) fn reserve(graph: &LinkGraph<'_>, sections: &[SectionId]) -> Option<Self> {
        let reach = graph.arch.branch_reach?;
        let mut users = Vec::new();
        for &id in sections {
            let section = graph.section(id);
            if section.protection() == Protection::ReadExecute && section.fixed_address.is_none() {
                form_groups(graph, graph.section_blocks(id), reach, &mut users);
            }
        }
        Some(Self {
            reach,
            users,
            veneers: HashMap::new(),
            round: 0,
        })
    }

    /// Gives a veneer to each branch that is out of reach now. Returns whether there was one.
    pub(crate) fn add_veneers(&mut self, graph: &mut LinkGraph<'_>) -> Result<bool, LinkError> {
        let mut far = self.branches_beyond(graph, self.reach);
        if far.is_empty() {
            return Ok(false);
        }
        self.round += 1;
        if let Some(halvings) = self.round.checked_sub(EXACT_ROUNDS) {
            far = self.branches_beyond(graph, self.reach.unbounded_shr(halvings));
        }
        let mut added: HashMap<BlockId, Vec<BlockId>> = HashMap::new();
        for (source, index, edge, island) in far {
            let key = VeneerKey {
                island,
                is_call: edge.kind == EdgeKind::Call,
                target: edge.target,
                anchor: edge.anchor,
                addend: edge.addend,
            };
            let veneer = *self.veneers.entry(key).or_insert_with(|| {
                let block = write_veneer(graph, source, edge);
                added.entry(island).or_default().push(block);
                block
            });
            let detour = Edge::new(edge.offset, edge.kind, veneer.into(), 0);
            graph.replace_edge(source, index, detour)?;
        }
        move_to_islands(graph, &added);
        Ok(true)
    }

    /// Each branch that has no veneer yet and whose target is further away than `reach`, or not
    /// known: its block, its index there, its edge and its island.
    fn branches_beyond(
        &self,
        graph: &LinkGraph<'_>,
        reach: u32,
    ) -> Vec<(BlockId, usize, Edge, BlockId)> {
        let of_block = |&(block, island): &(BlockId, BlockId)| {
            let is_far = move |edge: Edge| {
                let Ok(branch) = graph.find_branch(block, edge) else {
                    return false;
                };
                let distance = graph.branch_distance(block, branch.extent.start, edge);
                !distance.is_ok_and(|it| it.unsigned_abs() <= reach.into())
            };
            let edges = graph.edges(block).enumerate();
            edges
                .filter(move |&(_, it)| it.kind.is_branch() && !leads_to_veneer(graph, it))
                .filter(move |&(_, edge)| is_far(edge))
                .map(move |(index, edge)| (block, index, edge, island))
        };
        self.users.par_iter().flat_map_iter(of_block).collect()
    }
}

/// Cuts `blocks` into groups, and adds those of each that have branches to `users`.
fn form_groups(
    graph: &LinkGraph<'_>,
    blocks: &[BlockId],
    reach: u32,
    users: &mut Vec<(BlockId, BlockId)>,
) {
    let (mut group_start, mut group_size) = (users.len(), 0);
    let mut previous = None;
    for &id in blocks {
        let block = &graph.blocks[id.index()];
        let branches = graph.edges(id).filter(|it| it.kind.is_branch()).count() as u64;
        let worst_size = block.alignment.worst_padding()
            + u64::from(block.emitted_size)
            + branches * u64::from(graph.arch.veneer_size);
        if let Some(last) = previous.filter(|_| group_size + worst_size > reach.into()) {
            users[group_start..].iter_mut().for_each(|it| it.1 = last);
            (group_start, group_size) = (users.len(), 0);
        }
        group_size += worst_size;
        users.extend((branches > 0).then_some((id, id)));
        previous = Some(id);
    }
    if let Some(last) = previous {
        users[group_start..].iter_mut().for_each(|it| it.1 = last);
    }
}

fn leads_to_veneer(graph: &LinkGraph<'_>, edge: Edge) -> bool {
    let is_veneer = |block| graph.veneers.binary_search_by_key(&block, |it| it.block);
    matches!(edge.target, Target::Block(block) if is_veneer(block).is_ok())
}

/// Adds a veneer for `branch` at the end of the section of `source`.
fn write_veneer(graph: &mut LinkGraph<'_>, source: BlockId, branch: Edge) -> BlockId {
    let resolved = graph
        .branch_target(branch)
        .map_or(branch, |(target, anchor)| {
            Edge::new(branch.offset, branch.kind, target.into(), 0).anchored(anchor)
        });
    // A branch's addend follows relaxation as an anchor does, but the addend of the veneer's own
    // edge would not. Without an addend the veneer keeps the branch's symbol, which a hook may still
    // redefine.
    let onward = if branch.addend == 0 { branch } else { resolved };
    let (section, mut batch) = (graph.block_section(source), Batch::default());
    let local = batch.next_block();
    (graph.arch.instructions).write_veneer(onward, section, &mut batch);
    // Only the linker may add to a placed section. The mark is restored at once, so that clients
    // cannot reorder or resize relaxed blocks even if this layout fails.
    graph.sections[section.index()].placed = false;
    let block = graph.append(batch).block(local);
    graph.sections[section.index()].placed = true;
    graph.veneers.push(Veneer {
        block,
        target: resolved.target,
        anchor: resolved.anchor,
        is_for_calls: branch.kind == EdgeKind::Call,
    });
    block
}

/// Takes new veneers from the ends of their sections, and puts each after the block that keys it.
fn move_to_islands(graph: &mut LinkGraph<'_>, added: &HashMap<BlockId, Vec<BlockId>>) {
    let Some(&first_new) = added.values().flatten().min() else {
        return;
    };
    for record in &mut graph.sections {
        if record.blocks.last().is_some_and(|&last| last >= first_new) {
            let older = record.blocks.iter().filter(|&&block| block < first_new);
            let with_island =
                |block| std::iter::once(block).chain(added.get(block).into_iter().flatten());
            record.blocks = older.flat_map(with_island).copied().collect();
        }
    }
}

impl LinkGraph<'_> {
    /// The veneers that the linker has added, in order of their blocks' ids.
    pub fn veneers(&self) -> &[Veneer] {
        &self.veneers
    }
}
