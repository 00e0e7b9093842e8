//! Random code with branches, padding and references anywhere in its blocks, checked by decoding.

use fastrand::Rng;
use relace_linker::*;

use crate::support::*;

/// A block, and an item in it.
type Place = (usize, usize);

#[derive(Clone, Copy)]
enum Item {
    /// So many copies of a byte that tells the item from its neighbours.
    Filler(usize),
    Call(Place),
    Jump(Place),
    Conditional(Place),
    /// A fixed-width distance, such as a jump table holds, with this addend.
    Distance(Place, i64),
    Padding(u32, u8),
}

impl Item {
    fn emitted_size(self) -> u32 {
        match self {
            Self::Filler(length) => length as u32,
            Self::Call(_) | Self::Jump(_) => 5,
            Self::Conditional(_) => 6,
            Self::Distance(..) => 4,
            Self::Padding(_, max_bytes) => max_bytes.into(),
        }
    }
}

fn filler(item: usize) -> u8 {
    0x40 + (item % 16) as u8
}

fn random_blocks(random: &mut Rng, spread: isize) -> Vec<Vec<Item>> {
    let lengths = Vec::from_iter((0..random.usize(1..150)).map(|_| random.usize(1..8)));
    let mut item = |block: usize| {
        let target = block.saturating_add_signed(random.isize(-spread..=spread));
        let target = target.min(lengths.len() - 1);
        let place = (target, random.usize(..lengths[target]));
        match random.u8(..8) {
            0 => Item::Call(place),
            1 | 2 => Item::Jump(place),
            3 => Item::Conditional(place),
            4 => Item::Distance(place, [0, -4, 1000][random.usize(..3)]),
            5 => Item::Padding(1 << random.u32(1..5), random.u8(1..16)),
            _ => Item::Filler(random.usize(1..20)),
        }
    };
    let blocks = lengths.iter().enumerate();
    (blocks.map(|(block, &length)| Vec::from_iter((0..length).map(|_| item(block))))).collect()
}

fn anchor(blocks: &[Vec<Item>], (block, item): Place) -> u32 {
    blocks[block][..item]
        .iter()
        .map(|it| it.emitted_size())
        .sum()
}

/// Each item gets a pair in the address map, whose input address is its place.
fn emit(blocks: &[Vec<Item>], text: SectionId, map: SectionId) -> Batch<'static> {
    let mut batch = Batch::default();
    let first = batch.next_block();
    let refer = |batch: &mut Batch, opcode: &[u8], kind, to: Place, addend| {
        batch.extend(opcode);
        let target = first.offset(to.0 as u32).into();
        batch.push_anchored_field(kind, target, anchor(blocks, to), addend);
    };
    for items in blocks {
        let has_padding = items.iter().any(|it| matches!(it, Item::Padding(..)));
        batch.start_block(text, if has_padding { 16 } else { 1 });
        for (index, &item) in items.iter().enumerate() {
            let batch = &mut batch;
            match item {
                Item::Filler(length) => batch.extend(&vec![filler(index); length]),
                Item::Call(to) => refer(batch, &[0xe8], EdgeKind::Call, to, 0),
                Item::Jump(to) => refer(batch, &[0xe9], EdgeKind::Branch, to, 0),
                Item::Conditional(to) => refer(batch, &[0x0f, 0x85], EdgeKind::Branch, to, 0),
                Item::Distance(to, addend) => refer(batch, &[], EdgeKind::Delta32, to, addend),
                Item::Padding(alignment, max_bytes) => batch.push_padding(alignment, max_bytes),
            }
        }
    }
    batch.start_block(map, 8);
    for (block, items) in blocks.iter().enumerate() {
        for item in 0..items.len() {
            let (target, offset) = (first.offset(block as u32), anchor(blocks, (block, item)));
            AddressMap::push_pair(&mut batch, input((block, item)), 0, target.into(), offset);
        }
    }
    batch
}

fn input((block, item): Place) -> u64 {
    (block << 8 | item) as u64
}

#[derive(Debug, Default)]
struct Seen {
    short: usize,
    long: usize,
    through_veneers: usize,
    veneers: usize,
}

fn link_and_decode(blocks: &[Vec<Item>], reach: Option<u32>, seen: &mut Seen) {
    let arch = reach.map_or(arch::X86_64, |it| arch::X86_64.with_branch_reach(it));
    let mut graph = LinkGraph::for_arch(arch);
    let text = code(&mut graph, ".text");
    let map = graph.add_section(Section::new("map", Protection::Read).link_only());
    graph.append(emit(blocks, text, map));
    lay_out(&mut graph);
    let bytes = graph.read_section(text).unwrap();
    let map = AddressMap::parse(&graph.read_section(map).unwrap()).unwrap();
    let position = |place| (map.output(input(place)).unwrap() - BASE) as usize;
    let veneers = graph.veneers().iter();
    let veneers = Vec::from_iter(veneers.map(|it| graph.block_address(it.block).unwrap() - BASE));
    seen.veneers += veneers.len();

    let word = |at: usize| i32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as isize;
    // The length of the branch at `at`, which must lead to `to`.
    let mut branch = |at: usize, short: Option<u8>, long: &[u8], to: Place| {
        let (length, distance) = if Some(bytes[at]) == short {
            seen.short += 1;
            (2, bytes[at + 1] as i8 as isize)
        } else {
            assert!(bytes[at..].starts_with(long));
            seen.long += 1;
            (long.len() + 4, word(at + long.len()))
        };
        let mut target = (at + length).strict_add_signed(distance);
        assert!(reach.is_none_or(|reach| target.abs_diff(at) <= reach as usize));
        if target != position(to) {
            assert!(veneers.contains(&(target as u64)) && bytes[target] == 0xe9);
            target = (target + 5).strict_add_signed(word(target + 1));
            seen.through_veneers += 1;
        }
        assert_eq!(target, position(to));
        length
    };
    for (block, items) in blocks.iter().enumerate() {
        let mut at = position((block, 0));
        for (index, &item) in items.iter().enumerate() {
            assert_eq!(at, position((block, index)));
            at += match item {
                Item::Filler(length) => {
                    assert_eq!(bytes[at..at + length], vec![filler(index); length]);
                    length
                }
                Item::Call(to) => branch(at, None, &[0xe8], to),
                Item::Jump(to) => branch(at, Some(0xeb), &[0xe9], to),
                Item::Conditional(to) => branch(at, Some(0x75), &[0x0f, 0x85], to),
                Item::Distance(to, addend) => {
                    assert_eq!(
                        at.strict_add_signed(word(at) - addend as isize),
                        position(to)
                    );
                    4
                }
                Item::Padding(alignment, max_bytes) => {
                    let needed = at.next_multiple_of(alignment as usize) - at;
                    let length = if needed <= max_bytes.into() {
                        needed
                    } else {
                        0
                    };
                    assert!(length == 0 || matches!(bytes[at], 0x90 | 0x66 | 0x0f));
                    length
                }
            };
        }
    }
}

#[test]
fn anchors_follow_their_bytes_when_branches_and_padding_shrink() {
    let mut seen = Seen::default();
    for seed in 0..300 {
        link_and_decode(
            &random_blocks(&mut Rng::with_seed(seed), 6),
            None,
            &mut seen,
        );
    }
    assert!(
        seen.short > 5000 && seen.long > 5000 && seen.veneers == 0,
        "{seen:?}"
    );
}

#[test]
fn far_branches_go_through_shared_veneers_that_they_reach() {
    let mut seen = Seen::default();
    for seed in 0..300 {
        let blocks = random_blocks(&mut Rng::with_seed(seed), 30);
        link_and_decode(&blocks, Some(600), &mut seen);
    }
    assert!(
        seen.veneers > 5000 && seen.through_veneers > seen.veneers,
        "{seen:?}"
    );
    assert!(seen.long > seen.through_veneers + 5000, "{seen:?}");
}

#[test]
fn a_branch_that_reaches_no_island_is_an_error() {
    let blocks = [
        vec![Item::Call((1, 0)), Item::Filler(300)],
        vec![Item::Filler(1)],
    ];
    let mut graph = LinkGraph::for_arch(arch::X86_64.with_branch_reach(200));
    let (text, map) = (code(&mut graph, ".text"), code(&mut graph, "map"));
    graph.append(emit(&blocks, text, map));
    lay_out(&mut graph);
    let error = edge_error(graph.read_section(text));
    assert_eq!(error.problem, EdgeProblem::Overflow(305));
}
