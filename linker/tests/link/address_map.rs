use std::cmp::Reverse;

use fastrand::Rng;
use relace_linker::*;

use crate::support::*;

fn map_section(graph: &mut LinkGraph<'_>) -> SectionId {
    graph.add_section(Section::new(AddressMap::SECTION_NAME, Protection::Read).link_only())
}

fn map_of(runs: &[Run]) -> AddressMap {
    let mut graph = LinkGraph::new();
    let section = map_section(&mut graph);
    let mut batch = Batch::default();
    batch.start_block(section, 8);
    for run in runs {
        AddressMap::push_pair(
            &mut batch,
            run.input,
            run.length,
            Target::Absolute(run.output),
            0,
        );
    }
    graph.append(batch);
    AddressMap::parse(&graph.read_section(section).unwrap()).unwrap()
}

#[test]
fn addresses_taken_before_linking_are_wrong_and_the_maps_are_right() {
    const INPUT: u64 = 0x40_0000;
    // Each fragment is `mov eax, N` and a jump to the next, which the linker will delete.
    let instruction = |number: u8| [0xb8, number, 0, 0, 0];
    let mut graph = LinkGraph::new();
    let (text, pairs) = (code(&mut graph, ".text"), map_section(&mut graph));
    let mut batch = Batch::default();
    let mut emitted_at = Vec::new();
    let mut emitted = 0;
    for number in 0..10 {
        let fragment = batch.start_block(text, 1);
        emitted_at.push(emitted);
        batch.extend(&instruction(number));
        if number < 9 {
            tail_jump(&mut batch, fragment.offset(2), 0);
        }
        emitted += batch.offset() as usize;
        batch.start_block(pairs, 8);
        AddressMap::push_pair(
            &mut batch,
            INPUT + 32 * u64::from(number),
            5,
            fragment.into(),
            0,
        );
    }
    graph.append(batch);
    lay_out(&mut graph);
    let map = AddressMap::parse(&graph.read_section(pairs).unwrap()).unwrap();
    let [(_, BASE, image)] = &write(&mut Linker::new(), &mut graph).unwrap()[..] else {
        panic!("only the code is written");
    };
    assert_eq!((emitted, image.len()), (95, 50));

    for number in 1..10 {
        let holds_it = |at: usize| image.get(at..at + 5) == Some(&instruction(number));
        let input = INPUT + 32 * u64::from(number);
        let output = map.output(input).unwrap();
        assert!(!holds_it(emitted_at[usize::from(number)]));
        assert!(holds_it((output - BASE) as usize));
        assert_eq!(map.output(input + 4), Some(output + 4));
        assert_eq!(map.output(input + 5), None);
        assert_eq!(map.input(output + 1), Some(input + 1));
    }
}

#[test]
fn a_pair_is_two_little_endian_words() {
    let bytes = [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 0, 0, 0, 0, 0, 1];
    let run = Run {
        input: 0x0605_0403_0201,
        output: 0x0100_0000_0000_0009,
        length: 0x0807,
    };
    assert_eq!(AddressMap::parse(&bytes).unwrap().runs(), [run]);
    for bad in [&bytes[..15], &[0xff; 16]] {
        assert!(matches!(
            AddressMap::parse(bad),
            Err(LinkError::AddressMap(_))
        ));
    }
}

#[test]
fn a_long_run_becomes_several_pairs() {
    let map = map_of(&[Run {
        input: 100,
        output: 1100,
        length: 2 * 65_535 + 1,
    }]);
    assert_eq!(map.len(), 3);
    for offset in [0, 65_534, 65_535, 131_070] {
        assert_eq!(
            map.outputs(100 + offset).collect::<Vec<_>>(),
            [1100 + offset]
        );
        assert_eq!(map.input(1100 + offset), Some(100 + offset));
    }
    for outside in [99, 100 + 131_071, u64::MAX] {
        assert_eq!(map.output(outside), None);
    }
}

#[test]
fn lookups_agree_with_a_linear_search() {
    let covers = |start: u64, run: &Run, address: u64| {
        address == start || (start..start + u64::from(run.length)).contains(&address)
    };
    for seed in 0..100 {
        let mut random = Rng::with_seed(seed);
        let mut runs: Vec<_> = (0..random.u8(..40))
            .map(|_| Run {
                input: random.u64(..150),
                output: random.u64(..150),
                length: [0, random.u32(..8), random.u32(..50)][random.usize(..3)],
            })
            .collect();
        let map = map_of(&runs);
        runs.sort_by_key(|run| run.input);
        for address in 0..200 {
            let matching = runs.iter().filter(|run| covers(run.input, run, address));
            let forward = |run: &Run| run.output + address - run.input;
            assert!(map.outputs(address).eq(matching.clone().map(forward)));
            let nearest = matching.min_by_key(|run| Reverse(run.input));
            assert_eq!(map.output(address), nearest.map(forward));

            let matching = runs.iter().filter(|run| covers(run.output, run, address));
            let nearest = matching.min_by_key(|run| (Reverse(run.output), run.length == 0));
            assert_eq!(
                map.input(address),
                nearest.map(|run| run.input + address - run.output)
            );

            let range = address..address + random.u64(..20);
            let clipped = runs.iter().filter_map(|run| {
                let mut inside = range.clone().filter(|&at| covers(run.input, run, at));
                let input = inside.next()?;
                Some(Run {
                    input,
                    output: run.output + input - run.input,
                    length: run.length.min(1 + inside.count() as u32),
                })
            });
            assert!(map.runs_in(range.clone()).eq(clipped));
        }
    }
}
