//! A relaxation pass of one's own, and the address map following it.
//!
//!     cargo run --example relaxation -- OBJECT... [-- ARGUMENT...]
//!
//! Compilers end a function that makes a tail call with a five-byte `jmp`. Once the linker has
//! placed everything, this pass shortens the ones that reach with two bytes. Then it lists the
//! functions that moved, according to an address map that was written beforehand, and runs `main`.
//! Compile with `-O2 -ffunction-sections -fno-align-functions -fno-asynchronous-unwind-tables`:
//! the pass does not mend unwind entries.

use std::cell::RefCell;
use std::ffi::CString;

use anyhow::{Context, Result};
use relace::linker::{
    AddressMap, Batch, BlockId, Edge, EdgeKind, InputFile, Keep, LinkError, LinkGraph, Linker,
    Loader, Main, Protection, Section, Session, Stage,
};

const JMP_REL32: u8 = 0xe9;
const JMP_REL8: u8 = 0xeb;
/// Less than a byte's range, as padding may take up what the pass saves.
const REACH: u64 = 100;

/// The jump that ends a block, if its target is near: the edge's index, and the edge.
fn near_jump(graph: &LinkGraph<'_>, block: BlockId) -> Option<(usize, Edge)> {
    let (opcode, _) = graph.block_content(block)?.split_last_chunk::<4>()?;
    let is_last =
        |edge: &Edge| edge.kind == EdgeKind::Delta32 && edge.offset as usize == opcode.len();
    let (index, edge) = graph
        .edges(block)
        .enumerate()
        .find(|(_, edge)| is_last(edge))?;
    let (target, _) = graph.locate(edge.target)?;
    let field = graph.block_address(block)? + u64::from(edge.offset);
    let distance = graph
        .address_of(edge.target)?
        .wrapping_add_signed(edge.addend)
        .abs_diff(field);
    let is_near = graph.block_section(target) == graph.block_section(block) && distance < REACH;
    (opcode.last() == Some(&JMP_REL32) && is_near).then_some((index, edge))
}

/// Returns how many jumps it shortened.
fn shorten_tail_calls(graph: &mut LinkGraph<'_>) -> Result<usize, LinkError> {
    let is_code = |&block: &BlockId| {
        graph.section(graph.block_section(block)).protection() == Protection::ReadExecute
    };
    let jumps = graph
        .live_blocks()
        .filter(is_code)
        .filter_map(|block| Some((block, near_jump(graph, block)?)));
    let jumps = Vec::from_iter(jumps);
    for &(block, (index, edge)) in &jumps {
        let body = &graph.block_content(block).unwrap_or_default()[..edge.offset as usize - 1];
        graph.set_content(block, &[body, &[JMP_REL8, 0]].concat())?;
        // A displacement counts from the end of its field, which is three bytes nearer now.
        let short = Edge::new(edge.offset, EdgeKind::Delta8, edge.target, edge.addend + 3);
        graph.replace_edge(block, index, short)?;
    }
    Ok(jumps.len())
}

#[allow(unsafe_code)]
fn main() -> Result<()> {
    let words = Vec::from_iter(std::env::args());
    let mut parts = words[1..].splitn(2, |word| word == "--");
    let (paths, arguments) = (
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default(),
    );
    let files = paths
        .iter()
        .map(InputFile::open)
        .collect::<Result<Vec<_>, _>>()?;
    let mut loader = Loader::new();
    loader.require("main").keep(Keep::Required);
    for file in &files {
        loader.add(file.input());
    }
    let (mut session, mut graph) = (Session::new(), LinkGraph::new());
    let pending = session.load(&loader, &mut graph)?;
    let names = pending.loaded.names(&graph);

    // The map leads from the provisional addresses to the final ones.
    let map =
        graph.add_section(Section::new(AddressMap::SECTION_NAME, Protection::Read).link_only());
    let text = graph.find_section(".text").context("there is no code")?;
    let (before, mut linker) = (RefCell::new(Vec::new()), Linker::new());
    linker.after(Stage::Place, |graph| {
        let start = graph.section_range(text).unwrap_or_default().start;
        let mut pairs = Batch::default();
        pairs.start_block(map, 8);
        for label in graph
            .section_blocks(text)
            .iter()
            .flat_map(|&block| names.labels_in(block))
        {
            let offset =
                graph.block_address(label.block).unwrap_or(start) - start + u64::from(label.offset);
            AddressMap::push_pair(&mut pairs, offset, 0, label.block.into(), label.offset);
            before.borrow_mut().push((&label.name, offset));
        }
        graph.append(pairs);
        println!("shortened {} jumps", shorten_tail_calls(graph)?);
        Ok(())
    });
    let link = session.link(&pending, &mut graph, &mut linker)?;

    let map = AddressMap::parse(&graph.read_section(map)?)?;
    let start = graph.section_range(text).unwrap_or_default().start;
    for (name, old) in before.take() {
        let new = map.output(old).context("the map lacks a function")? - start;
        if new != old {
            println!("{name} moved from .text+{old} to .text+{new}");
        }
    }

    let entry = session.address(link, "main").context("there is no main")?;
    let arguments = words[..1]
        .iter()
        .chain(arguments)
        .map(|word| CString::new(word.as_str()));
    let main = Main::new(arguments.collect::<Result<Vec<_>, _>>()?);
    // SAFETY: the user asked for these objects to run, and the session outlives the call.
    std::process::exit(unsafe {
        session.start(link, main);
        main.call(entry)
    })
}
