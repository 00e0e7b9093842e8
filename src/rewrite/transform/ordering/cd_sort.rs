//! Orders functions by cache-directed sort (cdsort), the algorithm that LLVM's BOLT and lld offer
//! under that name.
//!
//! Each function starts as a chain of its own. Two chains with calls between them can be
//! concatenated, in either order, and the *gain* of doing so has two terms:
//!
//! - Shorter calls. A call scores its count times `distance ^ -0.25`, measured from the call
//!   instruction to the start of the callee.
//! - Fewer misses in a model of a small LRU cache of pages, such as the instruction TLB. The more
//!   often the code in a page is entered, the less likely the page is to have been evicted, so this
//!   term opposes diluting a hot chain with a colder one.
//!
//! The pair with the highest gain per byte of its smaller chain is merged until no pair gains. The
//! chains are then sorted by count per byte.
//!
//! A merge changes the gain of every pair that includes one of its chains, and a popular callee is
//! in thousands of pairs. So gains are not recomputed at once. Each chain notes when it last
//! changed, and a pair is evaluated again only when it reaches the top of the heap with an older
//! gain.

use std::collections::BinaryHeap;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::{CallArc, GainPriority, LayoutNode, NONE};

/// The most functions in one chain, which bounds the work of a merge.
const LONGEST_CHAIN: u32 = 128;
/// The size of a page in the cache model, in bytes. It is a tuning value, and not the machine's
/// page size.
const PAGE_SIZE: f64 = 2048.0;
/// How many pages the modelled cache holds.
const CACHED_PAGES: i32 = 16;
/// The weight of the saved misses in a gain, where that of the shorter calls is one.
const MISS_WEIGHT: f64 = 0.25;

/// Returns the indices of the functions in their new order. Those that never ran come last, in
/// input order.
pub(crate) fn order(nodes: &[LayoutNode], calls: &[CallArc]) -> Vec<u32> {
    let mut sorter = CacheDirectedSorter::new(nodes, calls);
    sorter.merge_by_gain();
    sorter.order_by_density()
}

/// Where a function is at present.
struct ChainedFunction {
    chain: u32,
    /// The function after it in its chain, or [`NONE`].
    next: u32,
    /// Its offset in bytes from the start of its chain.
    start: f64,
}

/// Functions that will be placed one after another, as a linked list from `head` to `tail`.
struct FunctionChain {
    head: u32,
    tail: u32,
    /// The number of functions, or zero once the chain has been merged into another.
    length: u32,
    size: f64,
    count: f64,
    /// The cached result of [`misses`] for this chain.
    misses: f64,
    /// The sorter's clock when the chain last changed.
    changed_at: u32,
    /// The indices of its links to other chains. Some of them may be dead by now.
    links: Vec<u32>,
}

/// A *link*: all the calls between one pair of chains, in either direction. It dies when the two
/// are merged, when it is joined with another link, or when the two have grown too long to merge.
struct CallsBetweenChains {
    chains: [u32; 2],
    /// The head of the list of calls, which is threaded through [`CacheDirectedSorter::next_call`].
    /// It is [`NONE`] once the link is dead.
    first_call: u32,
    last_call: u32,
    /// The key of the link's one valid entry in the heap, or the default if it has none. Entries
    /// with any other key are out of date, and are skipped.
    priority: GainPriority,
    /// The sorter's clock when the gain was last computed, or zero if it never was.
    evaluated_at: u32,
    /// Whether the better order puts `chains[1]` first.
    swapped: bool,
}

struct CacheDirectedSorter<'a> {
    calls: &'a [CallArc],
    /// For each call, the next call of the same link, or [`NONE`].
    next_call: Vec<u32>,
    functions: Vec<ChainedFunction>,
    chains: Vec<FunctionChain>,
    links: Vec<CallsBetweenChains>,
    /// The link between two chains, by their [`pair_key`].
    link_of_pair: HashMap<u64, u32>,
    heap: BinaryHeap<GainPriority>,
    total_count: f64,
    /// The [`nearness`] of a call that spans all the hot code, which is what a call between two
    /// chains is assumed to score if they are not merged.
    baseline: f64,
    /// Advances with each merge.
    clock: u32,
}

/// Packs two chain indices into a key that does not depend on their order.
fn pair_key(a: u32, b: u32) -> u64 {
    u64::from(a.min(b)) << 32 | u64::from(a.max(b))
}

/// Returns the score of one call over `distance` bytes, which is `distance ^ -0.25`.
fn nearness(distance: f64) -> f64 {
    f64::from(1.0 / (distance.abs() as f32).max(0.1).sqrt().sqrt())
}

/// Returns how many of the `count` entries into a chain of `size` bytes are expected to miss the
/// cache. An entry misses if none of the last [`CACHED_PAGES`] entries into any code touched its
/// page.
fn misses(count: f64, size: f64, total_count: f64) -> f64 {
    let page_share = count / size * PAGE_SIZE / total_count;
    count * (1.0 - page_share).max(0.0).powi(CACHED_PAGES)
}

/// Returns how often control enters each function. That is the largest of its own count, the calls
/// to it, and the calls that it makes, since each of those returns into it.
fn entry_counts(nodes: &[LayoutNode], calls: &[CallArc]) -> Vec<f64> {
    let mut traffic = vec![(0.0, 0.0); nodes.len()];
    for call in calls.iter().filter(|call| call.from != call.to) {
        traffic[call.to as usize].0 += call.count as f64;
        traffic[call.from as usize].1 += call.count as f64;
    }
    let largest =
        |(node, (calls, returns)): (&LayoutNode, _)| (node.count as f64).max(calls).max(returns);
    nodes.iter().zip(traffic).map(largest).collect()
}

impl<'a> CacheDirectedSorter<'a> {
    fn new(nodes: &[LayoutNode], calls: &'a [CallArc]) -> Self {
        let counts = entry_counts(nodes, calls);
        let total_count = counts.iter().sum::<f64>().max(1.0);
        let chains: Vec<_> = (0..)
            .zip(nodes.iter().zip(counts))
            .map(|(index, (node, count))| {
                let size = f64::from(node.size.max(1));
                FunctionChain {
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
                .map(|chain| ChainedFunction {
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

    /// Adds a call to the link between its two functions, each of which is still a chain of its
    /// own.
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
                self.links.push(CallsBetweenChains {
                    chains: [call.from.min(call.to), call.from.max(call.to)],
                    first_call: index,
                    last_call: index,
                    priority: GainPriority::default(),
                    evaluated_at: 0,
                    swapped: false,
                });
            }
        }
    }

    fn merge_by_gain(&mut self) {
        // A pair that had no gain may have one after other merges, so the remaining pairs are
        // evaluated again in further rounds.
        for _ in 0..3 {
            for index in 0..self.links.len() as u32 {
                if self.links[index as usize].first_call != NONE && self.is_stale(index) {
                    let priority = self.evaluate(index);
                    self.heap.extend(priority);
                }
            }
            while let Some(top) = self.heap.pop() {
                let index = top.index();
                if self.links[index as usize].priority != top {
                    continue;
                }
                if self.is_stale(index) {
                    let Some(priority) = self.evaluate(index) else {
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

    /// Whether either chain of a link has changed since its gain was computed.
    fn is_stale(&self, link: u32) -> bool {
        let link = &self.links[link as usize];
        let changed = |&chain: &u32| self.chains[chain as usize].changed_at > link.evaluated_at;
        link.chains.iter().any(changed)
    }

    /// Finds the better order of a link's two chains. Returns the link's new key for the heap, or
    /// `None` if merging them gains nothing or is not allowed.
    fn evaluate(&mut self, index: u32) -> Option<GainPriority> {
        let link = &mut self.links[index as usize];
        link.evaluated_at = self.clock;
        link.priority = GainPriority::default();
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
            // The distance from the call's end in `a` to its end in `b`, if both chains started at
            // the same address.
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
            link.priority = GainPriority::new(gain / a.size.min(b.size), index);
            link.priority
        })
    }

    /// Concatenates the two chains of a link, in the order that its last evaluation chose.
    fn merge(&mut self, index: u32) {
        let link = &mut self.links[index as usize];
        let [mut first, mut second] = link.chains;
        if link.swapped {
            (first, second) = (second, first);
        }
        link.kill();
        let (front, back) = (&self.chains[first as usize], &self.chains[second as usize]);
        // The chain with more links keeps its index, so that fewer links have to be moved.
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
        self.chains[kept as usize] = FunctionChain {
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

    /// Transfers a link from the chain `gone` to the chain `kept`. If `kept` already has a link to
    /// the same neighbour, the two links are joined.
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
                let existing = &mut self.links[*entry.get() as usize];
                self.next_call[existing.last_call as usize] = first_call;
                existing.last_call = last_call;
                if gain > 0.0 {
                    // The sum is only an estimate, which makes the pair reach the top of the heap
                    // early enough. It is evaluated again then.
                    existing.priority =
                        GainPriority::new(existing.priority.gain() + gain, *entry.get());
                    self.heap.push(existing.priority);
                }
            }
        }
    }

    /// Lists the functions of all chains, from the chain with the highest count per byte down.
    fn order_by_density(&self) -> Vec<u32> {
        let mut live: Vec<_> = self
            .chains
            .iter()
            .filter(|chain| chain.length > 0)
            .map(|chain| GainPriority::new(chain.count / chain.size, chain.head))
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

impl CallsBetweenChains {
    fn kill(&mut self) {
        self.first_call = NONE;
        self.priority = GainPriority::default();
    }
}
