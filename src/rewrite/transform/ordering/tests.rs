//! Judges the orders with scorers that share no code with the algorithms.

use super::{CallArc, LayoutEdge, LayoutNode, cd_sort, ext_tsp};

fn node(size: u32, count: u64) -> LayoutNode {
    LayoutNode { size, count }
}

fn edges(list: &[(u32, u32, u64)]) -> Vec<LayoutEdge> {
    list.iter()
        .map(|&(from, to, count)| LayoutEdge { from, to, count })
        .collect()
}

/// Returns the offset of each node when the nodes are laid out in `order`.
fn starts(nodes: &[LayoutNode], order: &[u32]) -> Vec<f64> {
    let mut starts = vec![0.0; nodes.len()];
    let mut position = 0.0;
    for &index in order {
        starts[index as usize] = position;
        position += f64::from(nodes[index as usize].size);
    }
    starts
}

/// The ext-TSP score of `order`.
fn block_score(nodes: &[LayoutNode], edges: &[LayoutEdge], order: &[u32]) -> f64 {
    let starts = starts(nodes, order);
    let score = |edge: &LayoutEdge| {
        let from = edge.from as usize;
        let distance = starts[edge.to as usize] - starts[from] - f64::from(nodes[from].size);
        let weight = if distance == 0.0 {
            let branches = edges
                .iter()
                .any(|other| other.from == edge.from && other.to != edge.to);
            if branches { 1.0 } else { 1.05 }
        } else if distance > 0.0 {
            0.1 * (1.0 - distance / 1024.0)
        } else {
            0.1 * (1.0 + distance / 640.0)
        };
        edge.count as f64 * f64::max(weight, 0.0)
    };
    edges.iter().map(score).sum()
}

/// The term of cdsort's score that rewards short calls.
fn call_score(nodes: &[LayoutNode], calls: &[CallArc], order: &[u32]) -> f64 {
    let starts = starts(nodes, order);
    let score = |call: &CallArc| {
        let site = starts[call.from as usize] + f64::from(call.offset);
        call.count as f64 * (starts[call.to as usize] - site).abs().max(1.0).powf(-0.25)
    };
    calls
        .iter()
        .filter(|call| call.from != call.to)
        .map(score)
        .sum()
}

/// Returns the best score of any order that leaves the first `fixed` entries alone, by trying them
/// all.
fn optimum(order: &mut [u32], fixed: usize, score: &impl Fn(&[u32]) -> f64) -> f64 {
    let mut best = if fixed == order.len() {
        score(order)
    } else {
        0.0
    };
    for next in fixed..order.len() {
        order.swap(fixed, next);
        best = best.max(optimum(order, fixed + 1, score));
        order.swap(fixed, next);
    }
    best
}

fn assert_permutation(order: &[u32], length: usize) {
    let mut sorted = order.to_vec();
    sorted.sort_unstable();
    assert!(sorted.into_iter().eq(0..length as u32), "{order:?}");
}

/// A function with two-way branches, and the counts of random walks through it.
fn walked_function(random: &mut fastrand::Rng, length: u32) -> (Vec<LayoutNode>, Vec<LayoutEdge>) {
    let mut nodes: Vec<_> = (0..length).map(|_| node(random.u32(2..80), 0)).collect();
    let mut edges = Vec::new();
    let mut biases = Vec::new();
    for from in 0..length - 1 {
        edges.extend([from + 1, random.u32(1..length)].map(|to| LayoutEdge { from, to, count: 0 }));
        biases.push(random.f64() * 0.8 + 0.1);
    }
    for _ in 0..200 {
        let mut block = 0;
        nodes[0].count += 1;
        while block < biases.len() {
            let edge = &mut edges[2 * block + usize::from(random.f64() < biases[block])];
            edge.count += 1;
            block = edge.to as usize;
            nodes[block].count += 1;
        }
    }
    (nodes, edges)
}

fn random_calls(random: &mut fastrand::Rng, nodes: &[LayoutNode], number: usize) -> Vec<CallArc> {
    let call = |_| {
        let from = random.usize(..nodes.len());
        CallArc {
            from: from as u32,
            to: random.u32(..nodes.len() as u32),
            offset: random.u32(..nodes[from].size.max(1)),
            count: random.u64(..1000),
        }
    };
    (0..number).map(call).collect()
}

#[test]
fn block_orders_come_close_to_the_optimum() {
    let mut random = fastrand::Rng::with_seed(1);
    let shares: Vec<f64> = (0..200)
        .map(|_| {
            let (nodes, edges) = walked_function(&mut random, 7);
            let score = |order: &[u32]| block_score(&nodes, &edges, order);
            score(&ext_tsp::order(&nodes, &edges)) / optimum(&mut [0, 1, 2, 3, 4, 5, 6], 1, &score)
        })
        .collect();
    let mean = shares.iter().sum::<f64>() / shares.len() as f64;
    let worst = shares.iter().copied().fold(1.0, f64::min);
    assert!(mean > 0.985 && worst > 0.8, "mean {mean}, worst {worst}");
}

#[test]
fn any_graph_gives_the_same_permutation_with_cold_blocks_last() {
    let mut random = fastrand::Rng::with_seed(2);
    let counts = [0, 0, 0, 1, 7, 1000, u64::MAX];
    for _ in 0..2000 {
        let length = random.u32(1..40);
        let nodes: Vec<_> = (0..length)
            .map(|_| {
                node(
                    [0, 5, 300, u32::MAX][random.usize(..4)],
                    counts[random.usize(..7)],
                )
            })
            .collect();
        let edges: Vec<_> = (0..random.u32(..3 * length))
            .map(|_| LayoutEdge {
                from: random.u32(..length),
                to: random.u32(..length),
                count: counts[random.usize(..7)],
            })
            .collect();
        let order = ext_tsp::order(&nodes, &edges);
        assert_permutation(&order, nodes.len());
        assert_eq!(order[0], 0);
        assert_eq!(order, ext_tsp::order(&nodes, &edges));
        let cold: Vec<u32> = (1..length)
            .filter(|&block| nodes[block as usize].count == 0)
            .filter(|&block| {
                edges
                    .iter()
                    .all(|edge| edge.count == 0 || (edge.from != block && edge.to != block))
            })
            .collect();
        assert!(order.ends_with(&cold), "{order:?} should end with {cold:?}");
    }
    assert!(ext_tsp::order(&[], &[]).is_empty());
}

#[test]
fn a_loop_tested_at_the_top_is_rotated() {
    let nodes = [
        node(10, 1),
        node(10, 1),
        node(10, 51),
        node(10, 50),
        node(10, 1),
    ];
    let edges = edges(&[(0, 1, 1), (1, 2, 1), (2, 3, 50), (2, 4, 1), (3, 2, 50)]);
    assert_eq!(ext_tsp::order(&nodes, &edges), [0, 1, 3, 2, 4]);
}

#[test]
fn edges_that_never_ran_join_hot_blocks_in_the_order_listed() {
    let nodes = [node(10, 1), node(10, 9), node(10, 5), node(10, 1)];
    assert_eq!(
        ext_tsp::order(&nodes, &edges(&[(0, 3, 0), (0, 2, 0)])),
        [0, 3, 1, 2]
    );
}

#[test]
fn a_huge_dispatch_puts_its_hottest_case_next() {
    let cases = 50_000;
    let mut nodes = vec![node(10, 1), node(10, 1000)];
    let mut list = vec![(0, 1, 1)];
    for case in 2..cases {
        let count = if case == 777 {
            900
        } else {
            u64::from(case % 90 + 10)
        };
        nodes.push(node(20, count));
        list.extend([(1, case, count), (case, 1, count)]);
    }
    let order = ext_tsp::order(&nodes, &edges(&list));
    assert_permutation(&order, nodes.len());
    let place = |block| order.iter().position(|&other| other == block).unwrap();
    assert_eq!(place(1).abs_diff(place(777)), 1);
}

#[test]
fn function_orders_come_close_to_the_optimum() {
    let mut random = fastrand::Rng::with_seed(3);
    let (mut reached, mut possible) = (0.0, 0.0);
    for _ in 0..100 {
        let nodes: Vec<_> = (0..6).map(|_| node(random.u32(16..900), 1000)).collect();
        let calls = random_calls(&mut random, &nodes, 8);
        let score = |order: &[u32]| call_score(&nodes, &calls, order);
        reached += score(&cd_sort::order(&nodes, &calls));
        possible += optimum(&mut [0, 1, 2, 3, 4, 5], 0, &score);
    }
    assert!(reached > 0.93 * possible, "{reached} of {possible}");
}

#[test]
fn any_call_graph_gives_the_same_permutation() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..100 {
        let nodes: Vec<_> = (0..random.usize(1..600))
            .map(|_| node(random.u32(..500), [0, 3, 900, u64::MAX][random.usize(..4)]))
            .collect();
        let number = random.usize(..10 * nodes.len());
        let calls = random_calls(&mut random, &nodes, number);
        let order = cd_sort::order(&nodes, &calls);
        assert_permutation(&order, nodes.len());
        assert_eq!(order, cd_sort::order(&nodes, &calls));
    }
    assert!(cd_sort::order(&[], &[]).is_empty());
}

#[test]
fn callees_follow_their_call_sites_and_cold_functions_come_last() {
    let nodes = [
        node(50, 0),
        node(100, 900),
        node(100, 5),
        node(100, 900),
        node(50, 0),
    ];
    let calls = [CallArc {
        from: 3,
        to: 1,
        offset: 90,
        count: 900,
    }];
    assert_eq!(cd_sort::order(&nodes, &calls), [3, 1, 2, 0, 4]);
}
