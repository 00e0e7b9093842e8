//! Enters the results of symbol resolution in the graph. It also creates what no object holds:
//! common variables, `__start_NAME` and `__stop_NAME`, and `_GLOBAL_OFFSET_TABLE_`.

use object::LittleEndian as LE;
use object::read::elf::Sym;

use super::blocks::alignment;
use super::file::{SymbolPlace, text};
use super::indirection::{IndirectionKind, IndirectionTable, Referent};
use super::layout::ObjectLayout;
use super::outputs::OutputSections;
use super::resolve::{Resolution, SymbolState};
use super::{Outside, ThreadLocal};
use crate::{Batch, BlockId, Edge, EdgeKind, LinkError, LinkGraph, SectionId, Target};

const GOT: &[u8] = b"_GLOBAL_OFFSET_TABLE_";
/// The start of the module's thread-local storage, which TLS descriptors name in the local-dynamic
/// model.
const MODULE_BASE: &[u8] = b"_TLS_MODULE_BASE_";

/// A symbol that the linker defines.
#[derive(Clone, Copy)]
pub(super) enum LinkerSymbol {
    Start(SectionId),
    Stop(SectionId),
    Got,
}

/// Gives every global a symbol in the graph, and binds those that are undefined and only weakly
/// referred to, to address zero. Returns the undefined ones that `define_linker_symbols` must
/// create.
pub(super) fn settle_undefined(
    resolution: &mut Resolution<'_>,
    outputs: &OutputSections,
    graph: &mut LinkGraph<'_>,
) -> Vec<(u32, LinkerSymbol)> {
    resolution.first_symbol = graph.add_symbols(resolution.globals.len() as u32);
    let mut linker_symbols = Vec::new();
    for id in 0..resolution.globals.len() as u32 {
        if !resolution.is_undefined(id) {
            continue;
        }
        let name = resolution.name(id);
        let section = |prefix: &[u8]| outputs.enumerable.get(name.strip_prefix(prefix)?).copied();
        let linker_symbol = match name {
            GOT => Some(LinkerSymbol::Got),
            MODULE_BASE => Some(LinkerSymbol::Start(outputs.thread_local)),
            _ => section(b"__start_")
                .map(LinkerSymbol::Start)
                .or(section(b"__stop_").map(LinkerSymbol::Stop)),
        };
        let global = &mut resolution.globals[id as usize];
        if let Some(linker_symbol) = linker_symbol {
            (global.state, global.is_thread_local) =
                (SymbolState::LinkerDefined, name == MODULE_BASE);
            linker_symbols.push((id, linker_symbol));
        } else if !global.is_needed {
            let zero = Target::Absolute(0);
            let nothing = match global.is_thread_local {
                true => Outside::ThreadLocal(ThreadLocal {
                    module: zero,
                    offset: zero,
                    thread_offset: zero,
                }),
                false => Outside::Far(zero),
            };
            resolution.bind_outside(id, nothing);
        }
    }
    linker_symbols
}

/// Defines the symbols of the globals that are defined in an object or outside the inputs.
pub(super) fn define(
    resolution: &Resolution<'_>,
    layouts: &[ObjectLayout<'_>],
    table: &mut IndirectionTable,
    graph: &mut LinkGraph<'_>,
) -> Result<(), LinkError> {
    for (global, id) in resolution.globals.iter().zip(0..) {
        let (symbol, index) = (resolution.symbol(id), global.index as usize);
        match global.state {
            SymbolState::Weak | SymbolState::Strong => {
                let object = &resolution.objects[global.object as usize];
                let value = object.symbol(index)?.st_value(LE);
                let SymbolPlace::Section(section) = object.place(index)? else {
                    graph.define_absolute(symbol, value);
                    continue;
                };
                let Some(block) = layouts[global.object as usize].block(section) else {
                    continue;
                };
                let offset = u32::try_from(value)
                    .ok()
                    .filter(|&it| it <= graph.block_size(block));
                let offset =
                    offset.ok_or_else(|| object.damaged("a symbol lies outside its section"))?;
                if global.is_ifunc {
                    let resolver = Referent {
                        target: block.into(),
                        offset: offset.into(),
                    };
                    let stub = table.entry(IndirectionKind::IfuncStub, resolver, resolution, graph);
                    graph.define(symbol, stub, 0);
                } else {
                    graph.define(symbol, block, offset);
                }
            }
            SymbolState::Outside => match resolution.outside[index] {
                Outside::Near(Target::Absolute(address))
                | Outside::Far(Target::Absolute(address)) => graph.define_absolute(symbol, address),
                Outside::Near(Target::Block(block)) | Outside::Far(Target::Block(block)) => {
                    graph.define(symbol, block, 0)
                }
                // No field is computed from this symbol: edges go to the client's symbol, or to the
                // parts of a thread-local variable's location. It needs some definition only
                // because a root or a `KeepAlive` edge may name it.
                _ => graph.define_absolute(symbol, 0),
            },
            SymbolState::Undefined | SymbolState::Common | SymbolState::LinkerDefined => {}
        }
    }
    Ok(())
}

/// A common variable takes the greatest size and alignment that any object asks for.
pub(super) fn define_commons(
    resolution: &mut Resolution<'_>,
    outputs: &OutputSections,
    graph: &mut LinkGraph<'_>,
) -> Result<(), LinkError> {
    resolution.commons.sort_unstable();
    let mut batch = Batch::default();
    let mut symbols = Vec::new();
    for declarations in resolution
        .commons
        .chunk_by(|first, second| first.0 == second.0)
    {
        let (id, size, _) = declarations[declarations.len() - 1];
        let global = &resolution.globals[id as usize];
        if global.state == SymbolState::Common {
            let alignment = declarations
                .iter()
                .map(|&(_, _, it)| it)
                .max()
                .and_then(alignment);
            let Some((size, alignment)) = u32::try_from(size).ok().zip(alignment) else {
                let name = text(resolution.name(id));
                let problem =
                    format!("`{name}` is larger than 4 GiB, or has an impossible alignment");
                return Err(resolution.objects[global.object as usize].error(problem));
            };
            let section = if global.is_thread_local {
                outputs.thread_local
            } else {
                outputs.bss
            };
            symbols.push((
                resolution.symbol(id),
                batch.zero_block(section, alignment, size),
            ));
        }
    }
    let appended = graph.append(batch);
    for (symbol, block) in symbols {
        graph.define(symbol, appended.block(block), 0);
    }
    Ok(())
}

/// Creates the symbols that `settle_undefined` returned. `__start_NAME` and `__stop_NAME` are empty
/// blocks at the ends of their section. Each keeps the whole section live, since a program that
/// names one will walk over everything in between.
pub(super) fn define_linker_symbols(
    linker_symbols: &[(u32, LinkerSymbol)],
    resolution: &Resolution<'_>,
    table: &mut IndirectionTable,
    graph: &mut LinkGraph<'_>,
) {
    for &(id, linker_symbol) in linker_symbols {
        let block = match linker_symbol {
            LinkerSymbol::Got => table.base(graph),
            LinkerSymbol::Stop(section) => add_bound(section, graph),
            LinkerSymbol::Start(section) => {
                let block = add_bound(section, graph);
                graph.sections[section.index()].blocks.rotate_right(1);
                block
            }
        };
        graph.define(resolution.symbol(id), block, 0);
    }
}

fn add_bound(section: SectionId, graph: &mut LinkGraph<'_>) -> BlockId {
    let mut batch = Batch::default();
    let block = batch.start_block(section, 1);
    for &member in graph.section_blocks(section) {
        batch.add_edge(Edge::new(0, EdgeKind::KeepAlive, member.into(), 0));
    }
    graph.append(batch).block(block)
}
