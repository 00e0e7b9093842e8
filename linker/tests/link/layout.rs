use relace_linker::*;

use crate::support::*;

#[test]
fn a_change_of_protection_opens_a_page_unless_the_section_is_empty() {
    let mut graph = LinkGraph::new();
    let first = code(&mut graph, "first");
    graph.add_section(Section::new("empty", Protection::Read).aligned(256));
    let second = graph.add_section(Section::new("second", Protection::ReadExecute).aligned(8));
    let data = graph.add_section(Section::new("data", Protection::ReadWrite));
    let block = add_block(&mut graph, first, &[1; 3]);
    add_block(&mut graph, second, &[2; 3]);
    add_block(&mut graph, data, &[3; 3]);
    assert_eq!(graph.block_address(block), None);
    lay_out(&mut graph);
    assert_eq!(graph.section_range(first), Some(0x1000..0x1003));
    assert_eq!(graph.section_range(second), Some(0x1008..0x100b));
    assert_eq!(graph.section_range(data), Some(0x2000..0x2003));
}

#[test]
fn padding_follows_alignment_limits_and_protection() {
    for (protection, pad) in [(Protection::ReadExecute, 0xcc), (Protection::Read, 0)] {
        let mut graph = LinkGraph::new();
        let section = graph.add_section(Section::new("fixed", protection).at(0x501));
        let mut batch = Batch::default();
        for (byte, limit) in [(1, None), (2, Some(2)), (3, Some(1))] {
            batch.start_block(section, 4);
            limit.inspect(|&limit| batch.limit_padding(limit));
            batch.extend(&[byte]);
        }
        batch.zero_block(section, 1, 1);
        graph.append(batch);
        lay_out(&mut graph);
        let bytes = vec![pad, pad, pad, 1, pad, 2, pad, 3, 0];
        let pieces = write(&mut Linker::new(), &mut graph).unwrap();
        assert_eq!(pieces, [(section, 0x501, bytes)]);
    }
}

#[test]
fn only_a_permutation_reorders_a_section() {
    let mut graph = LinkGraph::new();
    let (text, other) = (code(&mut graph, ".text"), code(&mut graph, "other"));
    let [a, b, c] = [1, 2, 3].map(|byte| add_block(&mut graph, text, &[byte]));
    let foreign = add_block(&mut graph, other, &[4]);
    for order in [vec![a, b], vec![a, b, b], vec![a, b, foreign]] {
        let result = graph.reorder(text, order);
        assert!(matches!(result, Err(LinkError::NotAPermutation(_))));
    }
    graph.reorder(text, vec![c, a, b]).unwrap();
    lay_out(&mut graph);
    assert_eq!(graph.read_section(text).unwrap(), [3, 1, 2]);
    let result = graph.reorder(text, vec![a, b, c]);
    assert!(matches!(result, Err(LinkError::AlreadyPlaced(_))));
}

#[test]
fn a_second_layout_adds_sections_and_moves_nothing() {
    let mut graph = LinkGraph::new();
    let (mut linker, mut placement) = (Linker::new(), Sequential::new(BASE, 0x1000));
    let text = code(&mut graph, ".text");
    let table_start = graph.add_symbols(1);
    let mut batch = Batch::default();
    let block = batch.start_block(text, 1);
    batch.push_field(EdgeKind::Pointer16, table_start.into(), 0);
    tail_jump(&mut batch, block, 0);
    let block = graph.append(batch).block(block);
    linker.lay_out(&mut graph, &mut placement).unwrap();

    let table = graph.add_section(Section::new("table", Protection::Read));
    let mut batch = Batch::default();
    let entry = batch.start_block(table, 1);
    batch.push_field(EdgeKind::Size32, block.into(), 0);
    let entry = graph.append(batch).block(entry);
    graph.define(table_start, entry, 0);
    assert_eq!(
        edge_error(graph.read_section(text)).problem,
        EdgeProblem::NotPlaced
    );
    assert!(matches!(
        write(&mut linker, &mut graph),
        Err(LinkError::NotPlaced(_))
    ));

    linker.lay_out(&mut graph, &mut placement).unwrap();
    let expected = [
        (text, BASE, vec![0x00, 0x20, 0xeb, 0xfc]),
        (table, 0x2000, vec![4, 0, 0, 0]),
    ];
    assert_eq!(write(&mut linker, &mut graph).unwrap(), expected);

    add_block(&mut graph, text, &[0x90]);
    let result = linker.lay_out(&mut graph, &mut placement);
    assert!(matches!(result, Err(LinkError::AlreadyPlaced(name)) if name == ".text"));
}

#[test]
fn a_bad_placement_is_refused() {
    struct Given(Vec<u64>);
    impl Placement for Given {
        fn place(&mut self, _: &[SectionRequest]) -> Result<Vec<u64>, LinkError> {
            Ok(self.0.clone())
        }
    }
    for (addresses, message) in [
        (vec![0], "1 addresses for 2 sections"),
        (vec![0, 18], "b at 0x12 is not aligned to 4"),
        (vec![4, 0], "b and a overlap"),
        (vec![0, u64::MAX - 3], "b does not fit"),
    ] {
        let mut graph = LinkGraph::new();
        for name in ["a", "b"] {
            let section = graph.add_section(Section::new(name, Protection::Read).aligned(4));
            add_block(&mut graph, section, &[0; 8]);
        }
        let result = Linker::new().lay_out(&mut graph, &mut Given(addresses));
        let error = result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_fixed_section_cannot_wrap_around() {
    let mut graph = LinkGraph::new();
    let section = graph.add_section(Section::new("top", Protection::Read).at(u64::MAX - 4));
    add_block(&mut graph, section, &[0; 8]);
    assert!(matches!(
        try_lay_out(&mut graph),
        Err(LinkError::AddressSpace(_))
    ));
}
