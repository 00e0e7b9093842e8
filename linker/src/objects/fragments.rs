//! `.init` and `.fini`: pieces of two functions whose ends a compiler's start files would supply.

use super::outputs::Outputs;
use crate::{Batch, Edge, EdgeKind, LinkGraph, SectionId};

/// Completes both functions, and lists them as a constructor and a destructor.
pub(super) fn join(outputs: &Outputs, graph: &mut LinkGraph<'_>) {
    let ([init, fini], [_, constructors, .., destructors]) = (outputs.fragments, outputs.tables);
    join_one(init, constructors, graph);
    join_one(fini, destructors, graph);
}

fn join_one(section: SectionId, table: SectionId, graph: &mut LinkGraph<'_>) {
    let pieces = graph.section_blocks(section);
    if pieces.is_empty() {
        return;
    }
    let [prologue_code, epilogue_code] = graph.arch.objects.init_prologue_and_epilogue();
    let mut batch = Batch::default();
    let epilogue = batch.start_block(section, 1);
    batch.extend(epilogue_code);
    let prologue = batch.start_block(section, 1);
    batch.extend(prologue_code);
    for piece in pieces.iter().map(|&it| it.into()).chain([epilogue.into()]) {
        batch.add_edge(Edge::new(0, EdgeKind::KeepAlive, piece, 0));
    }
    batch.start_block(table, 8);
    batch.push_field(EdgeKind::Pointer64, prologue.into(), 0);
    graph.append(batch);
    graph.sections[section.index()].blocks.rotate_right(1);
}
