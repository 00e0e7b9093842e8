use relace_linker::EdgeKind::*;
use relace_linker::*;

use crate::support::*;

/// Links one field at `BASE`, aimed at a block of 7 bytes at `BASE + 16`.
fn field(kind: EdgeKind, addend: i64) -> Result<Vec<u8>, LinkError> {
    let mut graph = LinkGraph::new();
    let text = code(&mut graph, ".text");
    let mut batch = Batch::default();
    let block = batch.start_block(text, 1);
    batch.push_field(kind, block.offset(1).into(), addend);
    batch.zero_block(text, 16, 7);
    graph.append(batch);
    lay_out(&mut graph);
    Ok(graph.read_section(text)?[..kind.width() as usize].to_vec())
}

#[test]
fn each_kind_holds_its_whole_range_and_no_more() {
    let (pointer, delta, size) = (BASE as i64 + 16, 16, 7);
    let cases: [(EdgeKind, i64, i64, i64); 10] = [
        (Pointer64, pointer, i64::MIN, i64::MAX),
        (Pointer32, pointer, 0, 0xffff_ffff),
        (Pointer32Signed, pointer, -0x8000_0000, 0x7fff_ffff),
        (Pointer16, pointer, 0, 0xffff),
        (Delta64, delta, i64::MIN, i64::MAX),
        (Delta32, delta, -0x8000_0000, 0x7fff_ffff),
        (Delta16, delta, -0x8000, 0x7fff),
        (Delta8, delta, -128, 127),
        (Size32, size, 0, 0xffff_ffff),
        (Size64, size, 0, i64::MAX),
    ];
    for (kind, plain, least, most) in cases {
        for value in [plain, least, most] {
            let expected = &value.to_le_bytes()[..kind.width() as usize];
            let bytes = field(kind, value.wrapping_sub(plain)).unwrap();
            assert_eq!(bytes, expected, "{kind:?}");
        }
        for value in [least.checked_sub(1), most.checked_add(1)]
            .into_iter()
            .flatten()
        {
            let error = edge_error(field(kind, value - plain));
            assert_eq!(error.problem, EdgeProblem::Overflow(value), "{kind:?}");
        }
    }
}

#[test]
fn every_form_of_target_resolves() {
    let borrowed = [0xaa; 9];
    let mut graph = LinkGraph::new();
    let data = graph.add_section(Section::new(".data", Protection::ReadWrite));
    let earlier = add_block(&mut graph, data, &[1; 8]);
    let symbols = graph.add_symbols(2);
    let mut batch = Batch::default();
    let own = batch.start_block(data, 1);
    batch.push_field(Pointer64, earlier.into(), 1);
    batch.push_field(Pointer64, own.into(), 1 << 40);
    batch.push_field(Pointer64, symbols.into(), -1);
    batch.push_field(Pointer64, symbols.offset(1).into(), 0);
    batch.push_field(Pointer64, Target::Absolute(0xffff_8000_0000_0000), -1);
    batch.borrow_block(data, 1, &borrowed);
    batch.add_edge(Edge::new(0, Pointer64, earlier.into(), 0));
    let own = graph.append(batch).block(own);
    graph.define(symbols, own, 4);
    graph.define_absolute(symbols.offset(1), 0x1234_5678_9abc);
    lay_out(&mut graph);

    let bytes = graph.read_section(data).unwrap();
    let (words, rest) = bytes[8..].as_chunks();
    let words: Vec<_> = words.iter().copied().map(u64::from_le_bytes).collect();
    let (wide, high) = (BASE + 8 + (1 << 40), 0xffff_7fff_ffff_ffff);
    assert_eq!(
        words,
        [BASE + 1, wide, BASE + 11, 0x1234_5678_9abc, high, BASE]
    );
    assert_eq!(rest, [0xaa]);
    assert_eq!(graph.address_of(symbols), Some(BASE + 12));
}

/// The error of a block in `.text` that `build` fills.
fn failure(build: impl FnOnce(&mut LinkGraph<'_>, &mut Batch<'_>)) -> EdgeError {
    let mut graph = LinkGraph::new();
    let text = code(&mut graph, ".text");
    let mut batch = Batch::default();
    batch.start_block(text, 1);
    build(&mut graph, &mut batch);
    graph.append(batch);
    add_block(&mut graph, text, &[0xc3]);
    lay_out(&mut graph);
    edge_error(write(&mut Linker::new(), &mut graph))
}

#[test]
fn an_unresolved_target_is_named() {
    let error = failure(|graph, batch| {
        batch.extend(&[0xe8]);
        batch.push_field(Delta32, graph.add_symbol("missing").into(), -4);
    });
    assert_eq!(
        error.to_string(),
        "section .text, block 0, offset 0x1: Delta32 edge to symbol `missing` - 0x4: \
         the target is not defined"
    );
}

#[test]
fn a_local_target_never_reaches_into_the_next_batch() {
    let error = failure(|_, batch| batch.push_field(Pointer64, batch.next_block().into(), 0));
    assert_eq!(error.problem, EdgeProblem::Unresolved);
}

#[test]
fn a_field_must_lie_in_its_block() {
    for offset in [5, 8, 9, u32::MAX] {
        let error = failure(|_, batch| {
            batch.extend(&[0; 8]);
            batch.add_edge(Edge::new(offset, Pointer32, Target::Absolute(0), 0));
        });
        assert_eq!(
            (error.problem, error.offset),
            (EdgeProblem::OutsideBlock, offset)
        );
    }
    let error = failure(|_, batch| {
        tail_jump(batch, Target::Absolute(BASE), 0);
        batch.add_edge(Edge::new(1, Pointer32, Target::Absolute(0), 0));
    });
    assert_eq!(error.problem, EdgeProblem::OutsideBlock);
}

#[test]
fn a_tail_jump_must_be_one_and_reach() {
    for (before, after) in [(&[0xe8][..], &[][..]), (&[0xe9], &[0x90]), (&[], &[])] {
        let error = failure(|_, batch| {
            batch.extend(before);
            batch.push_field(TailJump, Target::Absolute(BASE), 0);
            batch.extend(after);
        });
        assert_eq!(error.problem, EdgeProblem::NotATailJump);
    }
    let error = failure(|_, batch| tail_jump(batch, Target::Absolute(BASE + 5), 1 << 31));
    assert_eq!(error.problem, EdgeProblem::Overflow(1 << 31));
}

#[test]
fn a_link_only_block_has_no_address_and_an_address_has_no_size() {
    let error = failure(|graph, batch| {
        let notes = graph.add_section(Section::new("notes", Protection::Read).link_only());
        batch.push_field(Pointer64, add_block(graph, notes, &[1]).into(), 0);
    });
    assert_eq!(error.problem, EdgeProblem::LinkOnly);
    assert_eq!(error.target, "block 0 of notes");

    let error = failure(|_, batch| batch.push_field(Size32, Target::Absolute(BASE), 0));
    assert_eq!(error.problem, EdgeProblem::NoSize);
}

#[test]
fn misuse_of_a_batch_fails_the_link() {
    let misuses: [fn(&mut Batch<'_>, SectionId); 6] = [
        |batch, _| batch.extend(&[1]),
        |batch, _| batch.add_edge(Edge::new(0, KeepAlive, Target::Absolute(0), 0)),
        |batch, text| _ = batch.start_block(text, 3),
        |batch, text| {
            batch.borrow_block(text, 1, &[1]);
            batch.extend(&[1]);
        },
        |batch, text| {
            let block = batch.start_block(text, 1);
            tail_jump(batch, block, 0);
            tail_jump(batch, block, 0);
        },
        |batch, text| {
            let block = batch.start_block(text, 1);
            AddressMap::push_pair(batch, (1 << 48) - 1, 2, block.into(), 0);
        },
    ];
    for misuse in misuses {
        let mut graph = LinkGraph::new();
        let mut batch = Batch::default();
        misuse(&mut batch, code(&mut graph, ".text"));
        graph.append(batch);
        assert!(matches!(
            try_lay_out(&mut graph),
            Err(LinkError::Malformed(_))
        ));
    }
}
