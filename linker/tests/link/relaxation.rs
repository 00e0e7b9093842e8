use fastrand::Rng;
use relace_linker::*;

use crate::support::*;

const NOP: u8 = 0x90;

/// A block of nops, which may end with a jump to an offset in another one.
#[derive(Clone, Copy)]
struct Shape {
    nops: usize,
    alignment: u32,
    limit: Option<u8>,
    jump: Option<(usize, usize)>,
}

fn plain(nops: usize) -> Shape {
    Shape {
        nops,
        alignment: 1,
        limit: None,
        jump: None,
    }
}

fn jumping(nops: usize, target: usize) -> Shape {
    Shape {
        jump: Some((target, 0)),
        ..plain(nops)
    }
}

fn aligned(alignment: u32, shape: Shape) -> Shape {
    Shape { alignment, ..shape }
}

/// Links the blocks and checks the result by decoding it. Returns the length of each jump.
fn link_and_decode(shapes: &[Shape]) -> Vec<usize> {
    let mut graph = LinkGraph::new();
    let text = code(&mut graph, ".text");
    let symbols = graph.add_symbols(shapes.len() as u32);
    let mut blocks = Vec::new();
    for (index, shape) in shapes.iter().enumerate() {
        let mut batch = Batch::default();
        let block = batch.start_block(text, shape.alignment);
        shape.limit.inspect(|&limit| batch.limit_padding(limit));
        batch.extend(&vec![NOP; shape.nops]);
        if let Some((target, offset)) = shape.jump {
            tail_jump(&mut batch, symbols.offset(target as u32), offset as i64);
        }
        blocks.push(graph.append(batch).block(block));
        graph.define(symbols.offset(index as u32), blocks[index], 0);
    }
    lay_out(&mut graph);
    let bytes = graph.read_section(text).unwrap();
    let start_of = |index: usize| (graph.block_address(blocks[index]).unwrap() - BASE) as usize;

    let mut lengths = Vec::new();
    let mut end = 0_usize;
    for (index, shape) in shapes.iter().enumerate() {
        let mut start = end.next_multiple_of(shape.alignment as usize);
        if shape.limit.is_some_and(|limit| start - end > limit.into()) {
            start = end.next_multiple_of(2);
        }
        assert_eq!(start_of(index), start);
        assert!(bytes[end..start].iter().all(|&byte| byte == 0xcc));
        end = start + graph.block_size(blocks[index]) as usize;
        let (nops, jump) = bytes[start..end].split_at(shape.nops);
        assert!(nops.iter().all(|&byte| byte == NOP));
        let Some((target, offset)) = shape.jump else {
            assert!(jump.is_empty());
            continue;
        };
        let distance = match *jump {
            [] if shape.nops > 0 => 0,
            [0xeb, distance] => i32::from(distance as i8),
            [0xe9, a, b, c, d] => i32::from_le_bytes([a, b, c, d]),
            _ => panic!("block {index} ends with {jump:x?}"),
        };
        assert_eq!(
            end.strict_add_signed(distance as isize),
            start_of(target) + offset
        );
        lengths.push(jump.len());
    }
    assert_eq!(end, bytes.len());
    lengths
}

#[test]
fn a_jump_to_the_next_byte_goes_unless_it_is_the_whole_block() {
    assert_eq!(link_and_decode(&[jumping(1, 1), plain(1)]), [0]);
    assert_eq!(link_and_decode(&[jumping(0, 1), plain(1)]), [2]);
    assert_eq!(
        link_and_decode(&[jumping(16, 1), aligned(16, plain(1))]),
        [0]
    );
    assert_eq!(
        link_and_decode(&[jumping(15, 1), aligned(16, plain(1))]),
        [2]
    );
    assert_eq!(
        link_and_decode(&[jumping(1, 1), aligned(256, plain(1))]),
        [5]
    );
}

#[test]
fn short_jumps_reach_exactly_as_far_as_they_can() {
    assert_eq!(link_and_decode(&[jumping(1, 2), plain(127), plain(1)]), [2]);
    assert_eq!(link_and_decode(&[jumping(1, 2), plain(128), plain(1)]), [5]);
    assert_eq!(link_and_decode(&[jumping(126, 0)]), [2]);
    assert_eq!(link_and_decode(&[jumping(127, 0)]), [5]);
}

#[test]
fn shrinking_one_jump_can_push_another_out_of_reach() {
    // Unrelaxed, the second jump would be short: it would end 125 bytes before its target.
    let shapes = [
        jumping(1, 1),
        jumping(123, 3),
        plain(1),
        aligned(256, plain(1)),
    ];
    assert_eq!(link_and_decode(&shapes), [0, 5]);
}

#[test]
fn a_chain_of_jumps_that_push_each_other_does_not_take_a_round_each() {
    // Each jump spans the next one, and reaches only while that one is short.
    const LINKS: usize = 50_000;
    let mut shapes: Vec<_> = (0..LINKS).map(|index| jumping(125, index + 2)).collect();
    shapes.extend([plain(128), plain(1), jumping(1, LINKS + 2)]);
    let lengths = link_and_decode(&shapes);
    assert!(lengths[..LINKS].iter().all(|&length| length == 5));
    assert_eq!(lengths[LINKS], 2);
}

#[test]
fn a_jump_to_another_section_stays_long() {
    let mut graph = LinkGraph::new();
    let (hot, cold) = (code(&mut graph, "hot"), code(&mut graph, "cold"));
    let target = add_block(&mut graph, cold, &[NOP; 4]);
    let mut batch = Batch::default();
    batch.start_block(hot, 1);
    tail_jump(&mut batch, target, 3);
    graph.append(batch);
    lay_out(&mut graph);
    assert_eq!(graph.read_section(hot).unwrap(), [0xe9, 3, 0, 0, 0]);
}

#[test]
fn random_layouts_decode_to_the_jumps_that_were_asked_for() {
    let mut counts = [0; 6];
    for seed in 0..400 {
        let mut random = Rng::with_seed(seed);
        let count = random.usize(1..200);
        let largest = [4, 40, 130][random.usize(..3)];
        let sizes: Vec<_> = (0..count).map(|_| random.usize(..largest)).collect();
        let mut shapes = Vec::new();
        for (index, &nops) in sizes.iter().enumerate() {
            let step = [1, random.isize(-8..=8)][random.usize(..2)];
            let target = index.saturating_add_signed(step).min(count - 1);
            let offset = [0, 0, random.usize(..=sizes[target])][random.usize(..3)];
            shapes.push(Shape {
                nops,
                alignment: [1, 1, 1, 2, 16, 64, 256][random.usize(..7)],
                limit: random.bool().then(|| random.u8(..40)),
                jump: (random.u8(..5) > 0).then_some((target, offset)),
            });
        }
        // Half of the layouts end with a chain that uses up the exact rounds.
        if seed % 2 == 0 {
            shapes.extend((count..count + 20).map(|index| jumping(125, index + 2)));
            shapes.extend([plain(128), plain(1)]);
        }
        for length in link_and_decode(&shapes) {
            counts[length] += 1;
        }
    }
    assert!(
        [0, 2, 5].iter().all(|&length| counts[length] > 1000),
        "{counts:?}"
    );
}
