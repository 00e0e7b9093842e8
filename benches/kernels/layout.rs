//! Times ext-TSP and cdsort on graphs that are very large or very dense, or in which one node has a
//! huge number of edges.

#![allow(missing_docs)]

// The orderings are not part of the public API, so they are compiled in.
#[allow(dead_code, unused_imports)]
#[path = "../../src/rewrite/transform/ordering/mod.rs"]
mod ordering;

use criterion::{Criterion, criterion_group, criterion_main};
use fastrand::Rng;
use ordering::{CallArc, LayoutEdge, LayoutNode, cd_sort, ext_tsp};

/// Makes `length` nodes with random sizes below `largest`.
fn nodes(random: &mut Rng, length: u32, largest: u32) -> Vec<LayoutNode> {
    (0..length)
        .map(|_| LayoutNode {
            size: random.u32(2..largest),
            count: 1,
        })
        .collect()
}

/// Every block falls through, and branches to one nearby.
fn branchy(random: &mut Rng, length: u32) -> (Vec<LayoutNode>, Vec<LayoutEdge>) {
    let mut edges = Vec::new();
    for from in 0..length - 1 {
        let near = random.u32(from.saturating_sub(4)..length.min(from + 12));
        edges.extend([from + 1, near].map(|to| LayoutEdge {
            from,
            to,
            count: random.u64(1..1000),
        }));
    }
    (nodes(random, length, 40), edges)
}

/// An interpreter with computed goto: every case jumps to every other.
fn threaded(random: &mut Rng, cases: u32) -> (Vec<LayoutNode>, Vec<LayoutEdge>) {
    let edge = |pair| LayoutEdge {
        from: pair / cases,
        to: pair % cases,
        count: 1 << random.u32(..16),
    };
    let edges = (0..cases * cases).map(edge).collect();
    (nodes(random, cases, 200), edges)
}

/// An interpreter with one `switch`.
fn dispatch(random: &mut Rng, cases: u32) -> (Vec<LayoutNode>, Vec<LayoutEdge>) {
    let mut edges = vec![LayoutEdge {
        from: 0,
        to: 1,
        count: 1,
    }];
    for case in 2..cases {
        let count = 1 << random.u32(..16);
        edges.extend([(1, case), (case, 1)].map(|(from, to)| LayoutEdge { from, to, count }));
    }
    (nodes(random, cases, 200), edges)
}

fn blocks(criterion: &mut Criterion) {
    let random = &mut Rng::with_seed(1);
    let mut group = criterion.benchmark_group("ext-tsp");
    group.sample_size(10);
    for (name, (nodes, edges)) in [
        ("30 blocks", branchy(random, 30)),
        ("100,000 blocks", branchy(random, 100_000)),
        ("switch of 500", dispatch(random, 500)),
        ("switch of 100,000", dispatch(random, 100_000)),
        ("computed goto of 500", threaded(random, 500)),
    ] {
        group.bench_function(name, |bencher| {
            bencher.iter(|| ext_tsp::order(&nodes, &edges))
        });
    }
}

fn functions(criterion: &mut Criterion) {
    let random = &mut Rng::with_seed(2);
    let mut group = criterion.benchmark_group("cdsort");
    group.sample_size(10);
    for (length, number) in [(19_000, 70_000), (1000, 500_000)] {
        let nodes = nodes(random, length, 600);
        let calls: Vec<_> = (0..number)
            .map(|_| {
                let from = random.u32(..length);
                CallArc {
                    from,
                    // A few callees are popular.
                    to: (random.f64().powi(3) * f64::from(length)) as u32,
                    offset: random.u32(..nodes[from as usize].size),
                    count: 1 << random.u32(..16),
                }
            })
            .collect();
        group.bench_function(format!("{length} functions, {number} calls"), |bencher| {
            bencher.iter(|| cd_sort::order(&nodes, &calls));
        });
    }
}

criterion_group!(benches, blocks, functions);
criterion_main!(benches);
