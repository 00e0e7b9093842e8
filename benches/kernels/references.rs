//! What an address map costs at a million basic blocks: with section-relative references, and
//! with a named symbol for each basic block.

use std::fmt::Write;

use criterion::{Criterion, SamplingMode, Throughput};
use relace_linker::{
    AddressMap, Batch, LinkGraph, Linker, Protection, Section, Sequential, Target,
};

const FUNCTIONS: u32 = 100_000;
const BLOCKS_PER_FUNCTION: u32 = 10;
const BLOCK_SIZE: u32 = 24;

#[derive(Clone, Copy)]
enum References {
    SectionRelative,
    SymbolPerBlock,
}

/// Builds the graph, links it and reads the map back.
fn link(references: References) -> AddressMap {
    let mut graph = LinkGraph::new();
    let text = graph.add_section(Section::new(".text", Protection::ReadExecute));
    let map = Section::new(AddressMap::SECTION_NAME, Protection::Read).link_only();
    let map = graph.add_section(map);

    let mut code = Batch::default();
    let first = code.next_block();
    for _ in 0..FUNCTIONS {
        code.zero_block(text, 16, BLOCKS_PER_FUNCTION * BLOCK_SIZE);
    }
    let code = graph.append(code);

    let mut pairs = Batch::default();
    pairs.start_block(map, 8);
    let mut name = String::new();
    for block in 0..FUNCTIONS * BLOCKS_PER_FUNCTION {
        let function = code.block(first.offset(block / BLOCKS_PER_FUNCTION));
        let offset = block % BLOCKS_PER_FUNCTION * BLOCK_SIZE;
        let (target, offset) = match references {
            References::SectionRelative => (Target::Block(function), offset),
            References::SymbolPerBlock => {
                name.clear();
                write!(name, ".LBB{block}").unwrap();
                let symbol = graph.add_symbol(&name);
                graph.define(symbol, function, offset);
                (Target::Symbol(symbol), 0)
            }
        };
        let input = u64::from(block * BLOCK_SIZE);
        AddressMap::push_pair(&mut pairs, input, BLOCK_SIZE, target, offset);
    }
    graph.append(pairs);

    let mut placement = Sequential::new(0x40_0000, 0x1000);
    Linker::new().lay_out(&mut graph, &mut placement).unwrap();
    AddressMap::parse(&graph.read_section(map).unwrap()).unwrap()
}

fn main() {
    assert!(link(References::SectionRelative).runs() == link(References::SymbolPerBlock).runs());

    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let mut group = criterion.benchmark_group("references");
    group.sampling_mode(SamplingMode::Flat);
    group.throughput(Throughput::Elements(
        (FUNCTIONS * BLOCKS_PER_FUNCTION).into(),
    ));
    for (name, references) in [
        ("section_relative", References::SectionRelative),
        ("symbol_per_block", References::SymbolPerBlock),
    ] {
        group.bench_function(name, |bencher| bencher.iter(|| link(references)));
    }
    group.finish();
    criterion.final_summary();
}
