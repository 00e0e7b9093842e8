//! Works out every arc of a flow graph from the few that were counted.

use hashbrown::HashMap;

use crate::formats::counter_file::{ELSEWHERE, Meaning, UnitFlow};
use crate::profile::{BoundBranch, OUTSIDE};

/// What the counters of some units say, in input addresses.
#[derive(Default)]
pub(super) struct Solved {
    pub(super) branches: Vec<BoundBranch>,
    /// Indirect calls, and how often each ran.
    pub(super) recorded: Vec<(u64, u64)>,
    /// Entries, and how often each was reached from outside its unit's graph.
    pub(super) entered: Vec<(u64, u64)>,
}

/// `counters` has one element for each counted arc.
fn arc_counts(flow: &UnitFlow, counters: &[u64]) -> Vec<u64> {
    /// What flows in less what flows out so far, and the arcs that are still unknown.
    #[derive(Clone, Copy, Default)]
    struct Node {
        surplus: i128,
        unknown: u32,
        /// Their indices, exclusive-ored: the index itself once only one is left.
        which: usize,
    }
    let mut nodes = vec![Node::default(); 2 * flow.arcs.len() + 1];
    let mut counts = vec![0; flow.arcs.len()];
    let mut counters = counters.iter();
    for (index, arc) in flow.arcs.iter().enumerate() {
        if arc.is_counted {
            counts[index] = counters.next().copied().unwrap_or_default();
            nodes[arc.head as usize].surplus += i128::from(counts[index]);
            nodes[arc.tail as usize].surplus -= i128::from(counts[index]);
        } else {
            for node in [arc.tail, arc.head] {
                nodes[node as usize].unknown += 1;
                nodes[node as usize].which ^= index;
            }
        }
    }
    for leaf in 0..nodes.len() as u32 {
        let mut node = leaf;
        while node != ELSEWHERE && nodes[node as usize].unknown == 1 {
            let Node { surplus, which, .. } = std::mem::take(&mut nodes[node as usize]);
            let arc = &flow.arcs[which];
            let (count, other) = if arc.tail == node {
                (surplus, arc.head)
            } else {
                (-surplus, arc.tail)
            };
            // Races between threads, and a kill in mid-block, can leave less than nothing.
            counts[which] = count.clamp(0, i64::MAX.into()) as u64;
            let next = &mut nodes[other as usize];
            (next.surplus, next.unknown, next.which) =
                (next.surplus + surplus, next.unknown - 1, next.which ^ which);
            node = other;
        }
    }
    counts
}

impl Solved {
    pub(super) fn add(&mut self, flow: &UnitFlow, counters: &[u64]) {
        let counts = arc_counts(flow, counters);
        let mut unexplained: HashMap<u64, u64> = HashMap::new();
        if !flow.groups.is_empty() {
            unexplained.extend(
                flow.arcs
                    .iter()
                    .zip(&counts)
                    .filter_map(|(arc, &count)| Some((arc.entry?, count))),
            );
        }
        let mut jumps = vec![Vec::new(); flow.groups.len()];
        for (arc, count) in flow.arcs.iter().zip(counts).filter(|&(_, count)| count > 0) {
            self.entered.extend(
                arc.entry
                    .filter(|_| arc.is_callable)
                    .map(|entry| (entry, count)),
            );
            match arc.meaning {
                Meaning::Runs => {}
                Meaning::Transfer { from, to } => {
                    unexplained
                        .entry(to)
                        .and_modify(|left| *left = left.saturating_sub(count));
                    self.branches.push(BoundBranch::new(
                        from,
                        if to == 0 { OUTSIDE } else { to },
                        count,
                    ));
                }
                Meaning::Recorded { from } => self.recorded.push((from, count)),
                Meaning::Dispatch { from, group } => jumps[group as usize].push((from, count)),
            }
        }
        self.dispatch(&flow.groups, &mut jumps, unexplained);
    }

    /// Shares out what reached each block by its address among the jumps that can lead there.
    /// Blocks that only one group leads to go first, so the others get what is really left.
    fn dispatch(
        &mut self,
        groups: &[Vec<u64>],
        jumps: &mut [Vec<(u64, u64)>],
        mut unexplained: HashMap<u64, u64>,
    ) {
        let mut claims: HashMap<u64, u32> = HashMap::new();
        let active = groups
            .iter()
            .zip(jumps.iter())
            .filter(|(_, jumps)| !jumps.is_empty());
        active
            .flat_map(|(targets, _)| targets)
            .for_each(|&target| *claims.entry(target).or_default() += 1);
        for shared in [false, true] {
            for (targets, jumps) in groups
                .iter()
                .zip(jumps.iter_mut())
                .filter(|(_, jumps)| !jumps.is_empty())
            {
                for &to in targets
                    .iter()
                    .filter(|&target| (claims[target] > 1) == shared)
                {
                    let Some(arrivals) = unexplained.get_mut(&to).filter(|arrivals| **arrivals > 0)
                    else {
                        continue;
                    };
                    let mut pool: u128 = jumps.iter().map(|jump| u128::from(jump.1)).sum();
                    for (from, left) in jumps.iter_mut().filter(|jump| jump.1 > 0) {
                        let share = u128::from(*arrivals) * u128::from(*left) / pool;
                        let count = share.min((*left).into()) as u64;
                        pool -= u128::from(*left);
                        (*left, *arrivals) = (*left - count, *arrivals - count);
                        self.branches
                            .extend((count > 0).then_some(BoundBranch::new(*from, to, count)));
                    }
                }
            }
        }
    }
}
