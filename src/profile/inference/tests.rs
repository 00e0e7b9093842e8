//! Tests inference on small hand-made graphs, and its invariants on random ones.

use super::{InferredCounts, SCALE, SampledBlock, infer};

/// Makes blocks from (instructions, samples). The first block is the entry and the last is the
/// exit.
fn function(blocks: &[(u32, u64)]) -> Vec<SampledBlock> {
    let block = |(index, &(instructions, samples))| SampledBlock {
        cost: f64::from(instructions),
        taken_odds: -0.1,
        samples,
        entry: index == 0,
        exit: index == blocks.len() - 1,
    };
    blocks.iter().enumerate().map(block).collect()
}

const DIAMOND: [(u32, u32); 4] = [(0, 1), (0, 2), (1, 3), (2, 3)];

/// Extends `reached` to every block that `edges` lead to from there.
fn reachable(mut reached: Vec<bool>, edges: &[(u32, u32)]) -> Vec<bool> {
    while let Some(&(_, to)) = edges
        .iter()
        .find(|&&(from, to)| reached[from as usize] && !reached[to as usize])
    {
        reached[to as usize] = true;
    }
    reached
}

/// Checks that each block's count equals both its inflow and its outflow. `is_end` says whether a
/// block may act as [an entry, an exit], where the inflow or the outflow may be less.
fn assert_conserved(
    blocks: &[SampledBlock],
    edges: &[(u32, u32)],
    inferred: &InferredCounts,
    is_end: impl Fn(usize) -> [bool; 2],
) {
    let mut sums = vec![[0; 2]; blocks.len()];
    for (&(from, to), count) in edges.iter().zip(&inferred.edges) {
        sums[to as usize][0] += count;
        sums[from as usize][1] += count;
    }
    for (index, &count) in inferred.blocks.iter().enumerate() {
        assert!(
            count > 0 || blocks[index].samples == 0,
            "block {index} has samples"
        );
        for (sum, is_end) in sums[index].into_iter().zip(is_end(index)) {
            assert!(
                sum == count || is_end && sum < count,
                "block {index}: {sum} against {count}"
            );
        }
    }
}

#[test]
fn flow_is_conserved_and_connected_in_any_graph() {
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..5000 {
        let length = random.usize(1..25);
        let most = [1, 5, 10_000, u64::MAX][random.usize(..4)];
        let blocks: Vec<_> = (0..length)
            .map(|index| SampledBlock {
                taken_odds: 10.0 * random.f64() - 5.0,
                cost: [0, 1, 5, 30, u32::MAX][random.usize(..5)].into(),
                samples: if random.u8(..3) == 0 {
                    random.u64(..=most)
                } else {
                    0
                },
                entry: index == 0 || random.u8(..20) == 0,
                exit: random.u8(..6) == 0,
            })
            .collect();
        let ids = ..length as u32;
        let edges: Vec<_> = (0..random.usize(..3 * length))
            .map(|_| (random.u32(ids), random.u32(ids)))
            .collect();
        let reversed: Vec<_> = edges.iter().map(|&(from, to)| (to, from)).collect();
        let entered = reachable(blocks.iter().map(|block| block.entry).collect(), &edges);
        let leaves = reachable(blocks.iter().map(|block| block.exit).collect(), &reversed);
        let is_end = |index: usize| {
            [
                blocks[index].entry || !entered[index],
                blocks[index].exit || !leaves[index],
            ]
        };

        let inferred = infer(&blocks, &edges);
        assert_conserved(&blocks, &edges, &inferred, is_end);
        for (side, edges) in [&edges, &reversed].into_iter().enumerate() {
            let used: Vec<_> = edges
                .iter()
                .zip(&inferred.edges)
                .filter(|&(_, &count)| count > 0)
                .map(|(&edge, _)| edge)
                .collect();
            let connected = reachable(
                (0..length).map(|index| is_end(index)[side]).collect(),
                &used,
            );
            assert!((0..length).all(|index| connected[index] || inferred.blocks[index] == 0));
        }
    }
}

#[test]
fn samples_measure_time_and_not_executions() {
    let inferred = infer(
        &function(&[(10, 100), (40, 80), (5, 40), (10, 100)]),
        &DIAMOND,
    );
    for (count, executions) in inferred.blocks.into_iter().zip([10.0, 2.0, 8.0, 10.0]) {
        let ratio = count as f64 / SCALE / executions;
        // The prior keeps some pull towards an even split, however many samples there are.
        assert!((0.7..1.4).contains(&ratio), "{ratio}");
    }
}

#[test]
fn without_evidence_the_likelier_edge_wins_and_nothing_is_cold() {
    let inferred = infer(&function(&[(10, 1), (3, 0), (3, 0), (10, 1)]), &DIAMOND);
    assert!(
        inferred.edges[0] > inferred.edges[1] && inferred.edges[1] > 0,
        "{inferred:?}"
    );
}

#[test]
fn one_sample_outweighs_the_likelier_edge() {
    let inferred = infer(&function(&[(10, 0), (3, 0), (3, 1), (10, 0)]), &DIAMOND);
    assert!(inferred.edges[1] > 2 * inferred.edges[0], "{inferred:?}");
}

#[test]
fn a_long_stretch_without_samples_is_cold_only_beside_many() {
    let edges = [(0, 1), (0, 5), (1, 2), (2, 3), (3, 4), (4, 5)];
    let stretch = |length, samples| {
        let blocks = [
            (60, samples),
            (length, 0),
            (length, 0),
            (length, 0),
            (length, 0),
            (60, samples),
        ];
        infer(&function(&blocks), &edges).blocks[1]
    };
    assert_eq!(stretch(100, 50), 0);
    assert!(stretch(2, 1) > 0);
}

#[test]
fn a_call_that_never_returns_is_cold_unless_sampled() {
    let dead_end = |samples| {
        infer(
            &function(&[(5, 1), (2, samples), (5, 1)]),
            &[(0, 1), (0, 2)],
        )
        .blocks[1]
    };
    assert_eq!(dead_end(0), 0);
    assert!(dead_end(1) > 0);
}

#[test]
fn a_hot_loop_runs_many_times_for_each_entry() {
    let edges = [(0, 1), (1, 2), (2, 3), (2, 1)];
    let inferred = infer(&function(&[(10, 1), (5, 500), (5, 500), (10, 0)]), &edges);
    assert!(inferred.edges[3] > 20 * inferred.edges[0], "{inferred:?}");
    assert!(
        (90.0..110.0).contains(&(inferred.blocks[1] as f64 / SCALE)),
        "{inferred:?}"
    );
}

#[test]
fn a_huge_function_keeps_its_precision() {
    let diamonds = 30_000;
    let mut shape = [(4, 4), (4, 0), (4, 4)].repeat(diamonds);
    shape.push((4, 4));
    let edges: Vec<_> = (0..diamonds as u32)
        .flat_map(|diamond| DIAMOND.map(|(from, to)| (3 * diamond + from, 3 * diamond + to)))
        .collect();
    let blocks = function(&shape);
    let inferred = infer(&blocks, &edges);
    assert_conserved(&blocks, &edges, &inferred, |index| {
        [blocks[index].entry, blocks[index].exit]
    });
    assert!(
        inferred
            .edges
            .chunks(4)
            .all(|diamond| diamond[1] > 2 * diamond[0])
    );
}

#[test]
fn thousands_of_samples_in_a_loop_make_its_unsampled_ways_out_cold() {
    let mut blocks = function(&[(5, 0), (5, 5322), (1, 0), (2, 1124), (1, 0), (8, 0)]);
    (blocks[4].exit, blocks[5].exit) = (true, false);
    let inferred = infer(&blocks, &[(0, 3), (1, 2), (1, 5), (2, 3), (3, 4), (3, 1)]);
    assert!(inferred.blocks[1] > 10 * inferred.blocks[0], "{inferred:?}");
    assert_eq!(inferred.blocks[5], 0, "{inferred:?}");
}
