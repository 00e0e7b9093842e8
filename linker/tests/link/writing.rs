use std::io;
use std::sync::Mutex;

use fastrand::Rng;
use relace_linker::*;

use crate::support::*;

const BLOCKS: u32 = 20_000;

/// About 2 MB of blocks that call and jump to each other. The `broken` ones have bad edges.
fn large_graph(broken: &[u32]) -> (LinkGraph<'static>, SectionId) {
    let mut random = Rng::with_seed(1);
    let mut graph = LinkGraph::new();
    let text = code(&mut graph, ".text");
    let mut batch = Batch::default();
    let first = batch.next_block();
    for index in 0..BLOCKS {
        batch.start_block(text, 1 << random.u8(..7));
        batch.limit_padding(random.u8(..32));
        let size = if index % 5000 == 7 {
            300_000
        } else {
            random.usize(4..80)
        };
        batch.extend(&vec![index as u8; size]);
        batch.push_field(
            EdgeKind::Delta32,
            first.offset(random.u32(..BLOCKS)).into(),
            -4,
        );
        tail_jump(
            &mut batch,
            first.offset((index + random.u32(..4)) % BLOCKS),
            0,
        );
        if broken.contains(&index) {
            for offset in [2, 1, 3] {
                batch.add_edge(Edge::new(offset, EdgeKind::Delta8, Target::Absolute(0), 0));
            }
        }
    }
    graph.append(batch);
    lay_out(&mut graph);
    (graph, text)
}

#[test]
fn pieces_tile_the_section_alike_at_any_thread_count() {
    let link = || write(&mut Linker::new(), &mut large_graph(&[]).0).unwrap();
    let pieces = with_threads(1, link);
    assert!(pieces.len() > 4);
    assert!(pieces == with_threads(2, link) && pieces == with_threads(8, link));

    let mut image = Vec::new();
    for (_, address, bytes) in pieces {
        assert_eq!(address, BASE + image.len() as u64);
        image.extend(bytes);
    }
    let (graph, text) = large_graph(&[]);
    assert!(image == graph.read_section(text).unwrap());
    for &block in graph.section_blocks(text) {
        let start = (graph.block_address(block).unwrap() - BASE) as usize;
        assert_eq!(image[start..start + 4], [block.index() as u8; 4]);
    }
}

#[test]
fn the_error_at_the_lowest_address_wins() {
    let (mut graph, text) = large_graph(&[5006, 5007, 5008, 19_000]);
    for threads in [1, 2, 8] {
        let written = with_threads(threads, || write(&mut Linker::new(), &mut graph).map(drop));
        let read = with_threads(threads, || graph.read_section(text).map(drop));
        for error in [written, read].map(edge_error) {
            assert_eq!((error.block.index(), error.offset), (5006, 1));
        }
    }
}

#[test]
fn a_link_only_section_is_resolved_but_takes_no_room_and_is_not_written() {
    let mut graph = LinkGraph::new();
    let notes = graph.add_section(Section::new("notes", Protection::Read).link_only());
    let text = code(&mut graph, ".text");
    let function = add_block(&mut graph, text, &[0xc3]);
    let mut batch = Batch::default();
    batch.zero_block(notes, 1, 1);
    batch.start_block(notes, 2);
    batch.push_field(EdgeKind::Pointer16, function.into(), 1);
    graph.append(batch);
    lay_out(&mut graph);
    assert_eq!(graph.section_range(notes), None);
    assert_eq!(graph.read_section(notes).unwrap(), [0, 0, 0x01, 0x10]);
    assert_eq!(
        write(&mut Linker::new(), &mut graph).unwrap(),
        [(text, BASE, vec![0xc3])]
    );

    let mut batch = Batch::default();
    batch.start_block(notes, 1);
    batch.push_field(EdgeKind::Delta32, function.into(), 0);
    graph.append(batch);
    assert_eq!(
        edge_error(graph.read_section(notes)).problem,
        EdgeProblem::LinkOnly
    );
}

#[test]
fn a_large_borrowed_block_reaches_the_output_uncopied() {
    struct Sources(Mutex<Vec<usize>>);
    impl Output for Sources {
        fn write(&self, _: SectionId, _: u64, bytes: &[u8]) -> io::Result<()> {
            self.0.lock().unwrap().push(bytes.as_ptr().addr());
            Ok(())
        }
    }
    let large = vec![1; (1 << 20) + 1];
    let mut graph = LinkGraph::new();
    let text = code(&mut graph, ".text");
    let mut batch = Batch::default();
    for bytes in [&[2][..], &large, &[3]] {
        batch.borrow_block(text, 16, bytes);
    }
    graph.append(batch);
    lay_out(&mut graph);
    let sources = Sources(Mutex::default());
    Linker::new().write(&mut graph, &sources).unwrap();
    assert!(sources.0.lock().unwrap().contains(&large.as_ptr().addr()));
}

#[test]
fn a_failing_output_names_the_section() {
    struct Full;
    impl Output for Full {
        fn write(&self, _: SectionId, _: u64, _: &[u8]) -> io::Result<()> {
            Err(io::ErrorKind::StorageFull.into())
        }
    }
    let result = Linker::new().write(&mut large_graph(&[]).0, &Full);
    assert!(matches!(result, Err(LinkError::Output { section, source })
        if section == ".text" && source.kind() == io::ErrorKind::StorageFull));
}
