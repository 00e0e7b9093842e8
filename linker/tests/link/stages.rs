use std::cell::RefCell;

use relace_linker::*;

use crate::support::*;

#[test]
fn hooks_run_in_stage_order_and_see_each_stages_work() {
    let mut graph = LinkGraph::new();
    let text = code(&mut graph, ".text");
    let outside = graph.add_symbol("outside");
    let mut batch = Batch::default();
    let jumper = batch.start_block(text, 1);
    tail_jump(&mut batch, jumper, 0);
    let last = batch.start_block(text, 1);
    let last = graph.append(batch).block(last);

    let (placed, relaxed) = (Some(BASE + 5), Some(BASE + 2));
    let expected = [
        (Stage::Prune, None, None),
        (Stage::Place, placed, None),
        (Stage::Relax, relaxed, None),
        (Stage::Resolve, relaxed, Some(7)),
        (Stage::FixUp, relaxed, Some(7)),
        (Stage::Finish, relaxed, Some(7)),
    ];
    let seen = &RefCell::new(Vec::new());
    let mut linker = Linker::new();
    linker.resolve_with(|name| (name == "outside").then_some(7));
    for (stage, ..) in expected.into_iter().rev() {
        linker.after(stage, move |graph| {
            let state = (stage, graph.block_address(last), graph.address_of(outside));
            seen.borrow_mut().push(state);
            Ok(())
        });
    }
    let mut placement = Sequential::new(BASE, 0x1000);
    linker.lay_out(&mut graph, &mut placement).unwrap();
    assert_eq!(seen.borrow().len(), 4);
    write(&mut linker, &mut graph).unwrap();
    assert_eq!(*seen.borrow(), expected);
}

#[test]
fn a_failing_hook_stops_the_link() {
    let mut graph = LinkGraph::new();
    let text = code(&mut graph, ".text");
    let error = Linker::new()
        .after(Stage::Prune, |_| Err(LinkError::other("first")))
        .after(Stage::Prune, |_| Err(LinkError::other("second")))
        .lay_out(&mut graph, &mut Sequential::new(BASE, 0x1000));
    assert_eq!(error.unwrap_err().to_string(), "first");
    assert_eq!(graph.section_range(text), None);
}

#[test]
fn pruning_keeps_exactly_what_roots_and_fixed_sections_reach() {
    const FAN_OUT: u32 = 3000;
    let mut graph = LinkGraph::new();
    let text = code(&mut graph, ".text");
    let patch = graph.add_section(Section::new("patch", Protection::Read).at(0x10));
    let patched = add_block(&mut graph, text, &[1]);
    let (main, missing) = (graph.add_symbol("main"), graph.add_symbol("missing"));

    let mut batch = Batch::default();
    batch.start_block(patch, 1);
    batch.push_field(EdgeKind::Pointer32, patched.into(), 0);
    let dead = batch.start_block(text, 1);
    batch.push_field(EdgeKind::Pointer64, missing.into(), 0);
    tail_jump(&mut batch, dead, 0);
    let root = batch.start_block(text, 1);
    for child in 0..FAN_OUT {
        batch.push_field(EdgeKind::KeepAlive, root.offset(1 + 3 * child).into(), 0);
    }
    for _ in 0..FAN_OUT {
        for (byte, target) in [(2, batch.next_block().offset(1)), (3, root), (4, root)] {
            batch.start_block(text, 1);
            batch.extend(&[byte]);
            batch.push_field(EdgeKind::KeepAlive, target.into(), 0);
        }
    }
    let appended = graph.append(batch);
    graph.define(main, appended.block(root), 0);

    let mut linker = Linker::new();
    let mut placement = Sequential::new(BASE, 0x1000);
    linker
        .dead_strip([main])
        .lay_out(&mut graph, &mut placement)
        .unwrap();
    let expected = [vec![1], [2, 3].repeat(FAN_OUT as usize)].concat();
    assert_eq!(graph.read_section(text).unwrap(), expected);
    assert_eq!(graph.block_address(appended.block(dead)), None);

    let late = graph.add_section(Section::new("late", Protection::Read).link_only());
    let mut batch = Batch::default();
    batch.start_block(late, 1);
    batch.push_field(EdgeKind::Pointer64, appended.block(dead).into(), 0);
    graph.append(batch);
    assert_eq!(
        edge_error(graph.read_section(late)).problem,
        EdgeProblem::Pruned
    );
}

#[test]
fn a_name_has_one_symbol() {
    let mut graph = LinkGraph::new();
    graph.add_symbols(3);
    let symbol = graph.add_symbol("name");
    assert_eq!(symbol.index(), 3);
    assert_eq!(graph.add_symbol("name"), symbol);
    assert_eq!(graph.find_symbol("name"), Some(symbol));
    assert_eq!(graph.find_symbol("other"), None);
}
