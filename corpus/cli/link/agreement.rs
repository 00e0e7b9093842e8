//! At the same addresses, the linked bytes equal lld's.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use object::{Object, ObjectSection};
use relace::linker::{
    EdgeKind, InputFile, LinkGraph, Linker, Loader, Outside, Sequential, Target, ThreadLocal,
};

use super::{archives, compile, compile_both};
use crate::support::at_empty_desk;

const OUTSIDE: u64 = 0x10_0000;
/// Each of our sections, and the input sections that lld must put there.
const SECTIONS: [(&str, &str); 8] = [
    (".text", ".text .text.*"),
    (
        ".rodata",
        ".rodata .rodata.* .gcc_except_table .gcc_except_table.*",
    ),
    (".eh_frame", ".eh_frame"),
    (".tdata", ".tdata .tdata.* .tbss .tbss.*"),
    (".got", ".got"),
    (".init_array", ".init_array"),
    (".data", ".data .data.*"),
    (".bss", ".bss .bss.*"),
];

fn word(bytes: &[u8], at: usize) -> i32 {
    i32::from_le_bytes(bytes[at..at + 4].try_into().unwrap())
}

/// The start and size of the code that each FDE describes. lld merges CIEs, which moves the rest.
fn described_code(bytes: &[u8], address: u64) -> BTreeSet<(u64, i32)> {
    let mut found = BTreeSet::new();
    let mut at = 0;
    while at < bytes.len() && word(bytes, at) != 0 {
        if word(bytes, at + 4) != 0 {
            let start = (address + at as u64 + 8).wrapping_add_signed(word(bytes, at + 8).into());
            found.insert((start, word(bytes, at + 12)));
        }
        at += 4 + word(bytes, at) as usize;
    }
    found
}

#[test]
fn section_bytes_equal_those_of_lld() -> Result<()> {
    at_empty_desk(&["g++", "ld.lld"], |desk| {
        compile(desk, "main.c", include_str!("archives.c"), "-O2 -fno-pic")?;
        compile_both(
            desk,
            "cpp",
            include_str!("threads.cpp"),
            "-fPIE -Dmain=other_main -w",
        )?;
        let objects =
            ["main.o", "first.o", "second.o"].map(|name| desk.path(name).display().to_string());
        let paths = [objects, archives()].concat();
        let files = paths
            .iter()
            .map(InputFile::open)
            .collect::<Result<Vec<_>, _>>()?;
        let (mut loader, mut graph) = (Loader::new(), LinkGraph::new());
        for file in &files {
            loader.add(file.input().whole());
        }

        let mut script = format!("SECTIONS {{\n.outside {OUTSIDE} : {{\n");
        let mut next = OUTSIDE;
        let loaded = loader.load(&mut graph, |request, _| {
            if request.has_fallback || request.name == "_GLOBAL_OFFSET_TABLE_" {
                return Ok(None);
            }
            script += &format!("{} = .; . += 16;\n", request.name);
            next += 16;
            let target = Target::Absolute(next - 16);
            let variable = ThreadLocal {
                module: target,
                offset: target,
                thread_offset: target,
            };
            Ok(Some(if request.is_thread_local {
                Outside::ThreadLocal(variable)
            } else {
                Outside::Near(target)
            }))
        })?;
        Linker::new().lay_out(&mut graph, &mut Sequential::new(0x40_0000, 0x1000))?;
        let section = |graph: &LinkGraph<'_>, name| {
            let id = graph.find_section(name).unwrap();
            (id, graph.section_range(id).unwrap())
        };
        let (storage, range) = section(&graph, ".tdata");
        let size = (range.end - range.start).next_multiple_of(graph.section_alignment(storage));
        graph.set_thread_offset(storage, -(size as i64));

        script += "}\n";
        for (name, inputs) in SECTIONS {
            script += &format!(
                "{name} {} : {{ *({inputs}) }}\n",
                section(&graph, name).1.start
            );
        }
        desk.write("script", script + "}")?;
        // Without -O0, it would merge equal strings.
        desk.run(&format!("ld.lld -O0 -z norelro --no-check-sections -T script -e main --whole-archive {} -o theirs", paths.join(" ")))?;
        let theirs = fs::read(desk.path("theirs"))?;
        let theirs = object::File::parse(&*theirs)?;
        let bytes_of = |name| anyhow::Ok(theirs.section_by_name(name).context(name)?.data()?);

        let (got, _) = section(&graph, ".got");
        let (mut compared, mut set_aside) = (0, 0);
        for name in [".text", ".rodata", ".tdata", ".init_array", ".data"] {
            let (id, range) = section(&graph, name);
            let (mut ours, theirs) = (graph.read_section(id)?, bytes_of(name)?);
            assert_eq!(ours.len(), theirs.len(), "{name}");
            for &block in graph.section_blocks(id) {
                for edge in graph
                    .edges(block)
                    .filter(|it| it.kind != EdgeKind::KeepAlive)
                {
                    let field = (graph.block_address(block).unwrap() - range.start) as usize
                        + edge.offset as usize;
                    // lld orders the GOT otherwise, and rewrites thread-local loads from it.
                    if graph
                        .locate(edge.target)
                        .is_some_and(|(it, _)| graph.block_section(it) == got)
                    {
                        ours[field - 3..field + 4].copy_from_slice(&theirs[field - 3..field + 4]);
                        set_aside += 1;
                    } else {
                        compared += 1;
                    }
                }
            }
            let difference = ours
                .iter()
                .zip(theirs)
                .position(|(ours, theirs)| ours != theirs);
            assert_eq!(difference.map(|at| range.start + at as u64), None, "{name}");
        }
        assert!(
            compared > 25_000 && set_aside < 50,
            "{compared} and {set_aside}"
        );

        let (id, range) = section(&graph, ".eh_frame");
        let ours = described_code(&graph.read_section(id)?, range.start);
        assert!(ours == described_code(bytes_of(".eh_frame")?, range.start));
        assert_eq!(ours.len(), loaded.frames(&graph).len());
        eprintln!(
            "{compared} fields and {} unwind entries agree; {set_aside} were set aside",
            ours.len()
        );
        Ok(())
    })
}
