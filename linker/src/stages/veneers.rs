//! Adds veneers for the calls and branches that cannot reach their targets.
//!
//! A veneer is a few instructions that reach anywhere. The branch goes to the veneer instead, so
//! the veneer must lie near it. Each section of code is cut into groups of blocks, and after each
//! group lies its *island*, which holds one veneer for each distinct far target. A group is so
//! small that each of its branches reaches the end of the island, even if all of them need a
//! veneer:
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

/// For this many rounds, only the branches that are really out of reach get a veneer. Each later
/// round halves the distance that counts as far.
const EXACT_ROUNDS: u32 = 4;

/// A block that the linker added to carry branches to a far target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Veneer {
    /// The veneer.
    pub block: BlockId,
    /// Where it leads. A symbol that was defined when the veneer was added is given as its block.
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

/// A block that has calls or branches.
#[derive(Clone, Copy)]
struct IslandUser {
    block: BlockId,
    /// The last block of its group, which the island follows.
    island: BlockId,
}

/// A call or branch that needs a veneer.
struct FarBranch {
    user: IslandUser,
    /// The position of the edge among those of its block.
    index: usize,
    edge: Edge,
}

/// The islands of one layout.
pub(crate) struct Islands {
    /// How far a branch reaches, in bytes either way.
    reach: u32,
    users: Vec<IslandUser>,
    veneers: HashMap<VeneerKey, BlockId>,
    /// How many rounds have added veneers.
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
        for FarBranch { user, index, edge } in far {
            let IslandUser {
                block: source,
                island,
            } = user;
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

    /// Each branch that has no veneer yet, and whose target is further away than `reach` or has no
    /// address yet.
    fn branches_beyond(&self, graph: &LinkGraph<'_>, reach: u32) -> Vec<FarBranch> {
        let of_block = |&user: &IslandUser| {
            let block = user.block;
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
                .map(move |(index, edge)| FarBranch { user, index, edge })
        };
        self.users.par_iter().flat_map_iter(of_block).collect()
    }
}

/// Cuts a section's `blocks` into groups, and adds each block that has branches to `users`.
fn form_groups(graph: &LinkGraph<'_>, blocks: &[BlockId], reach: u32, users: &mut Vec<IslandUser>) {
    let (mut group_start, mut group_size) = (users.len(), 0);
    let mut previous = None;
    for &id in blocks {
        let block = &graph.blocks[id.index()];
        let branches = graph.edges(id).filter(|it| it.kind.is_branch()).count() as u64;
        let worst_size = block.alignment.worst_padding()
            + u64::from(block.emitted_size)
            + branches * u64::from(graph.arch.veneer_size);
        if let Some(last) = previous.filter(|_| group_size + worst_size > reach.into()) {
            users[group_start..]
                .iter_mut()
                .for_each(|it| it.island = last);
            (group_start, group_size) = (users.len(), 0);
        }
        group_size += worst_size;
        // The island is filled in when the group is complete.
        users.extend((branches > 0).then_some(IslandUser {
            block: id,
            island: id,
        }));
        previous = Some(id);
    }
    if let Some(last) = previous {
        users[group_start..]
            .iter_mut()
            .for_each(|it| it.island = last);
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
    // edge would not. Without an addend the veneer keeps the branch's symbol, which a hook may
    // still redefine.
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

/// Moves new veneers from the ends of their sections to their islands. `added` has the new veneers
/// of each island, by the block that the island follows.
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
