//! Passes that change blocks, and the edges that count from something other than zero.

use relace_linker::*;

use crate::support::*;

fn with_field(
    graph: &mut LinkGraph<'_>,
    section: SectionId,
    opcode: &[u8],
    kind: EdgeKind,
    target: Target,
    addend: i64,
) -> BlockId {
    let mut batch = Batch::default();
    let block = batch.start_block(section, 1);
    batch.extend(opcode);
    batch.push_field(kind, target, addend);
    graph.append(batch).block(block)
}

#[test]
fn a_block_can_be_resized_until_relaxation() {
    let mut graph = LinkGraph::new();
    let text = code(&mut graph, ".text");
    let first = add_block(&mut graph, text, &[1, 2, 3]);
    let second = add_block(&mut graph, text, &[4]);
    let more = code(&mut graph, ".more");
    let pointer = with_field(&mut graph, more, &[], EdgeKind::Pointer16, second.into(), 0);

    let mut linker = Linker::new();
    linker.after(Stage::Place, |graph| graph.set_content(first, &[9; 5]));
    linker
        .lay_out(&mut graph, &mut Sequential::new(BASE, 0x1000))
        .unwrap();
    assert_eq!(graph.read_section(text).unwrap(), [9, 9, 9, 9, 9, 4]);
    assert_eq!(graph.block_address(pointer), Some(BASE + 6));
    assert_eq!(graph.read_section(more).unwrap(), [5, 0x10]);

    assert!(matches!(
        graph.set_content(first, &[]),
        Err(LinkError::AlreadyPlaced(_))
    ));
    graph.set_content(second, &[7]).unwrap();
    assert_eq!(graph.read_section(text).unwrap()[5], 7);
}

#[test]
fn only_an_existing_edge_is_replaced_and_never_by_a_tail_jump() {
    let mut graph = LinkGraph::new();
    let text = code(&mut graph, ".text");
    let block = with_field(
        &mut graph,
        text,
        &[0xe9],
        EdgeKind::Pointer32,
        Target::Absolute(1),
        0,
    );
    let edge = |kind| Edge::new(1, kind, Target::Absolute(2), 0);
    assert!(
        graph
            .replace_edge(block, 1, edge(EdgeKind::Pointer32))
            .is_err()
    );
    assert!(
        graph
            .replace_edge(block, 0, edge(EdgeKind::TailJump))
            .is_err()
    );
    graph
        .replace_edge(block, 0, edge(EdgeKind::Pointer32))
        .unwrap();
    lay_out(&mut graph);
    assert_eq!(graph.read_section(text).unwrap(), [0xe9, 2, 0, 0, 0]);
}

#[test]
fn loads_from_the_got_become_direct() {
    for (opcode, expected) in [
        ([0x8b, 0x05], Some([0x8d, 0x05, 0x1a, 0, 0, 0])),
        ([0xff, 0x15], Some([0x67, 0xe8, 0x1a, 0, 0, 0])),
        ([0xff, 0x25], Some([0xe9, 0x1b, 0, 0, 0, 0x90])),
        ([0x3b, 0x05], None),
    ] {
        let mut graph = LinkGraph::new();
        let text = code(&mut graph, ".text");
        with_field(
            &mut graph,
            text,
            &opcode,
            EdgeKind::DirectLoad32,
            Target::Absolute(BASE + 0x20),
            -4,
        );
        lay_out(&mut graph);
        match expected {
            Some(bytes) => assert_eq!(graph.read_section(text).unwrap(), bytes),
            None => assert_eq!(
                edge_error(graph.read_section(text)).problem,
                EdgeProblem::NotAGotLoad
            ),
        }
    }
}

#[test]
fn offsets_count_from_their_origin_once_it_is_known() {
    for (kind, expected) in [
        (EdgeKind::SectionOffset32, 4),
        (EdgeKind::ThreadOffset32, 4 - 64),
        (EdgeKind::BaseOffset32, 4 - 0x100),
        (EdgeKind::NegativeDelta32, 1_i32),
    ] {
        let mut graph = LinkGraph::new();
        let (data, text) = (code(&mut graph, ".data"), code(&mut graph, ".text"));
        add_block(&mut graph, data, &[0; 3]);
        let variable = add_block(&mut graph, data, &[0; 2]);
        with_field(&mut graph, text, &[], kind, variable.into(), 1);
        lay_out(&mut graph);
        if expected < 0 {
            assert_eq!(
                edge_error(graph.read_section(text)).problem,
                EdgeProblem::NoOrigin
            );
        }
        graph.set_thread_offset(data, -64);
        graph.set_base(Target::Absolute(BASE + 0x100));
        assert_eq!(graph.read_section(text).unwrap(), expected.to_le_bytes());
    }
}
