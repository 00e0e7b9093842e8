//! Function order by cache-directed sort: chains of functions are concatenated greedily, for short
//! calls and for dense pages, and then ordered by density.
//!
//! As in block layout, a gain is refreshed only when it reaches the top of the heap.

use std::collections::BinaryHeap;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::{CallArc, LayoutNode, NONE, Priority};

/// In functions.
const LONGEST_CHAIN: u32 = 128;
const PAGE_SIZE: f64 = 2048.0;
const CACHED_PAGES: i32 = 16;
/// The worth of fewer misses against shorter calls.
const MISS_WEIGHT: f64 = 0.25;

/// Orders functions. Those that never ran come last, in input order.
pub(crate) fn order(nodes: &[LayoutNode], calls: &[CallArc]) -> Vec<u32> {
    let mut sorter = Sorter::new(nodes, calls);
    sorter.merge_by_gain();
    sorter.by_density()
}

struct Function {
    chain: u32,
    next: u32,
    /// Bytes from the start of its chain.
    start: f64,
}

struct Chain {
    head: u32,
    tail: u32,
    /// Zero once the chain has been merged into another.
    length: u32,
    size: f64,
    count: f64,
    misses: f64,
    changed_at: u32,
    /// May hold links that have died since.
    links: Vec<u32>,
}

/// The calls between one pair of chains, as a list threaded through `Sorter::next_call`.
struct Link {
    chains: [u32; 2],
    /// [`NONE`] once the link is dead.
    first_call: u32,
    last_call: u32,
    /// The key of its one valid heap entry; the default if it has none.
    priority: Priority,
    appraised_at: u32,
    /// Whether `chains[1]` had better go first.
    swapped: bool,
}

struct Sorter<'a> {
    calls: &'a [CallArc],
    next_call: Vec<u32>,
    functions: Vec<Function>,
    chains: Vec<Chain>,
    links: Vec<Link>,
    link_of_pair: HashMap<u64, u32>,
    heap: BinaryHeap<Priority>,
    total_count: f64,
    /// The nearness of two functions that are placed with no care.
    baseline: f64,
    clock: u32,
}

fn pair_key(a: u32, b: u32) -> u64 {
    u64::from(a.min(b)) << 32 | u64::from(a.max(b))
}

fn nearness(distance: f64) -> f64 {
    f64::from(1.0 / (distance.abs() as f32).max(0.1).sqrt().sqrt())
}

/// How many of `count` entries to a chain find their page evicted.
fn misses(count: f64, size: f64, total_count: f64) -> f64 {
    let page_share = count / size * PAGE_SIZE / total_count;
    count * (1.0 - page_share).max(0.0).powi(CACHED_PAGES)
}

/// How often control enters each function: by a call, or by a return if that is more.
fn heat(nodes: &[LayoutNode], calls: &[CallArc]) -> Vec<f64> {
    let mut traffic = vec![(0.0, 0.0); nodes.len()];
    for call in calls.iter().filter(|call| call.from != call.to) {
        traffic[call.to as usize].0 += call.count as f64;
        traffic[call.from as usize].1 += call.count as f64;
    }
    let heat =
        |(node, (calls, returns)): (&LayoutNode, _)| (node.count as f64).max(calls).max(returns);
    nodes.iter().zip(traffic).map(heat).collect()
}

impl<'a> Sorter<'a> {
    fn new(nodes: &[LayoutNode], calls: &'a [CallArc]) -> Self {
        let counts = heat(nodes, calls);
        let total_count = counts.iter().sum::<f64>().max(1.0);
        let chains: Vec<_> = (0..)
            .zip(nodes.iter().zip(counts))
            .map(|(index, (node, count))| {
                let size = f64::from(node.size.max(1));
                Chain {
                    head: index,
                    tail: index,
                    length: 1,
                    size,
                    count,
                    misses: misses(count, size, total_count),
                    changed_at: 1,
                    links: Vec::new(),
                }
            })
            .collect();
        let hot = chains.iter().filter(|chain| chain.count > 0.0);
        let mut sorter = Self {
            calls,
            next_call: vec![NONE; calls.len()],
            functions: (0..nodes.len() as u32)
                .map(|chain| Function {
                    chain,
                    next: NONE,
                    start: 0.0,
                })
                .collect(),
            baseline: nearness(hot.map(|chain| chain.size).sum()),
            chains,
            links: Vec::with_capacity(calls.len()),
            link_of_pair: HashMap::with_capacity(calls.len()),
            heap: BinaryHeap::with_capacity(calls.len()),
            total_count,
            clock: 1,
        };
        for (index, call) in (0..).zip(calls) {
            if call.count > 0 && call.from != call.to {
                sorter.add_call(index, call);
            }
        }
        sorter
    }

    fn add_call(&mut self, index: u32, call: &CallArc) {
        match self.link_of_pair.entry(pair_key(call.from, call.to)) {
            Entry::Occupied(entry) => {
                let link = &mut self.links[*entry.get() as usize];
                self.next_call[link.last_call as usize] = index;
                link.last_call = index;
            }
            Entry::Vacant(entry) => {
                let link = *entry.insert(self.links.len() as u32);
                self.chains[call.from as usize].links.push(link);
                self.chains[call.to as usize].links.push(link);
                self.links.push(Link {
                    chains: [call.from.min(call.to), call.from.max(call.to)],
                    first_call: index,
                    last_call: index,
                    priority: Priority::default(),
                    appraised_at: 0,
                    swapped: false,
                });
            }
        }
    }

    fn merge_by_gain(&mut self) {
        // A pair that was turned down may gain after other merges, so the survivors are asked again.
        for _ in 0..3 {
            for index in 0..self.links.len() as u32 {
                if self.links[index as usize].first_call != NONE && self.is_stale(index) {
                    let priority = self.appraise(index);
                    self.heap.extend(priority);
                }
            }
            while let Some(top) = self.heap.pop() {
                let index = top.index();
                if self.links[index as usize].priority != top {
                    continue;
                }
                if self.is_stale(index) {
                    let Some(priority) = self.appraise(index) else {
                        continue;
                    };
                    if self.heap.peek().is_some_and(|&next| next > priority) {
                        self.heap.push(priority);
                        continue;
                    }
                }
                self.merge(index);
            }
        }
    }

    fn is_stale(&self, link: u32) -> bool {
        let link = &self.links[link as usize];
        let changed = |&chain: &u32| self.chains[chain as usize].changed_at > link.appraised_at;
        link.chains.iter().any(changed)
    }

    /// Finds the better order of a link's chains, and its gain if there is one.
    fn appraise(&mut self, index: u32) -> Option<Priority> {
        let link = &mut self.links[index as usize];
        link.appraised_at = self.clock;
        link.priority = Priority::default();
        let [a, b] = link.chains.map(|chain| &self.chains[chain as usize]);
        if a.length + b.length > LONGEST_CHAIN {
            return None;
        }
        let (mut a_first, mut b_first) = (0.0, 0.0);
        let mut next = link.first_call;
        while let Some(call) = self.calls.get(next as usize) {
            let caller = &self.functions[call.from as usize];
            let forward =
                self.functions[call.to as usize].start - caller.start - f64::from(call.offset);
            let a_to_b = if caller.chain == link.chains[0] {
                forward
            } else {
                -forward
            };
            a_first += call.count as f64 * (nearness(a_to_b + a.size) - self.baseline);
            b_first += call.count as f64 * (nearness(a_to_b - b.size) - self.baseline);
            next = self.next_call[next as usize];
        }
        link.swapped = b_first > a_first;
        let merged = misses(a.count + b.count, a.size + b.size, self.total_count);
        let gain = f64::max(a_first, b_first) + MISS_WEIGHT * (a.misses + b.misses - merged);
        (gain > 0.0).then(|| {
            link.priority = Priority::new(gain / a.size.min(b.size), index);
            link.priority
        })
    }

    fn merge(&mut self, index: u32) {
        let link = &mut self.links[index as usize];
        let [mut first, mut second] = link.chains;
        if link.swapped {
            (first, second) = (second, first);
        }
        link.kill();
        let (front, back) = (&self.chains[first as usize], &self.chains[second as usize]);
        let (kept, gone) = if front.links.len() >= back.links.len() {
            (first, second)
        } else {
            (second, first)
        };
        self.functions[front.tail as usize].next = back.head;
        let mut next = if kept == first { back.head } else { front.head };
        while let Some(function) = self.functions.get_mut(next as usize) {
            if function.chain == second {
                function.start += front.size;
            }
            function.chain = kept;
            next = function.next;
        }
        self.clock += 1;
        let (size, count) = (front.size + back.size, front.count + back.count);
        self.chains[kept as usize] = Chain {
            head: front.head,
            tail: back.tail,
            length: front.length + back.length,
            size,
            count,
            misses: misses(count, size, self.total_count),
            changed_at: self.clock,
            links: std::mem::take(&mut self.chains[kept as usize].links),
        };
        self.chains[gone as usize].length = 0;
        for link in std::mem::take(&mut self.chains[gone as usize].links) {
            if self.links[link as usize].first_call != NONE {
                self.move_link(link, gone, kept);
            }
        }
    }

    /// Hands a link of chain `gone` to `kept`, joining it with the one `kept` may have already.
    fn move_link(&mut self, index: u32, gone: u32, kept: u32) {
        let link = &mut self.links[index as usize];
        let side = usize::from(link.chains[1] == gone);
        let other = link.chains[1 - side];
        if self.chains[kept as usize].length + self.chains[other as usize].length > LONGEST_CHAIN {
            link.kill();
            return;
        }
        self.link_of_pair.remove(&pair_key(gone, other));
        match self.link_of_pair.entry(pair_key(kept, other)) {
            Entry::Vacant(entry) => {
                entry.insert(index);
                link.chains[side] = kept;
                self.chains[kept as usize].links.push(index);
            }
            Entry::Occupied(entry) => {
                let (first_call, last_call, gain) =
                    (link.first_call, link.last_call, link.priority.gain());
                link.kill();
                let twin = &mut self.links[*entry.get() as usize];
                self.next_call[twin.last_call as usize] = first_call;
                twin.last_call = last_call;
                if gain > 0.0 {
                    // Only an estimate, to have the pair looked at early enough.
                    twin.priority = Priority::new(twin.priority.gain() + gain, *entry.get());
                    self.heap.push(twin.priority);
                }
            }
        }
    }

    fn by_density(&self) -> Vec<u32> {
        let mut live: Vec<_> = self
            .chains
            .iter()
            .filter(|chain| chain.length > 0)
            .map(|chain| Priority::new(chain.count / chain.size, chain.head))
            .collect();
        live.sort_unstable_by(|a, b| b.cmp(a));
        let next = |&function: &u32| {
            Some(self.functions[function as usize].next).filter(|&next| next != NONE)
        };
        live.iter()
            .flat_map(|chain| std::iter::successors(Some(chain.index()), next))
            .collect()
    }
}

impl Link {
    fn kill(&mut self) {
        self.first_call = NONE;
        self.priority = Priority::default();
    }
}
