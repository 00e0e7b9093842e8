//! Gives each global its symbol in the graph, and makes what no object holds: common variables,
//! the bounds of sections, and the start of the GOT.

use object::LittleEndian as LE;
use object::read::elf::Sym;

use super::blocks::alignment;
use super::file::{Place, text};
use super::indirection::{Entry, Referent, Table};
use super::layout::Layout;
use super::outputs::Outputs;
use super::resolve::{Resolution, State};
use super::{Outside, ThreadLocal};
use crate::{Batch, BlockId, Edge, EdgeKind, LinkError, LinkGraph, SectionId, Target};

const GOT: &[u8] = b"_GLOBAL_OFFSET_TABLE_";
/// What descriptors of the local-dynamic model name: the start of the module's storage.
const MODULE_BASE: &[u8] = b"_TLS_MODULE_BASE_";

/// A symbol that the linker defines.
#[derive(Clone, Copy)]
pub(super) enum Made {
    Start(SectionId),
    Stop(SectionId),
    Got,
}

/// Settles the globals that are still undefined. Returns those that `define` must make.
pub(super) fn settle(
    resolution: &mut Resolution<'_>,
    outputs: &Outputs,
    graph: &mut LinkGraph<'_>,
) -> Vec<(u32, Made)> {
    resolution.first_symbol = graph.add_symbols(resolution.globals.len() as u32);
    let mut all_made = Vec::new();
    for id in 0..resolution.globals.len() as u32 {
        if !resolution.is_undefined(id) {
            continue;
        }
        let name = resolution.name(id);
        let section = |prefix: &[u8]| outputs.enumerable.get(name.strip_prefix(prefix)?).copied();
        let made = match name {
            GOT => Some(Made::Got),
            MODULE_BASE => Some(Made::Start(outputs.thread_local)),
            _ => section(b"__start_")
                .map(Made::Start)
                .or(section(b"__stop_").map(Made::Stop)),
        };
        let global = &mut resolution.globals[id as usize];
        if let Some(made) = made {
            (global.state, global.is_thread_local) = (State::Made, name == MODULE_BASE);
            all_made.push((id, made));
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
    all_made
}

/// Defines the symbols of the globals that objects or the outside define.
pub(super) fn define(
    resolution: &Resolution<'_>,
    layouts: &[Layout<'_>],
    table: &mut Table,
    graph: &mut LinkGraph<'_>,
) -> Result<(), LinkError> {
    for (global, id) in resolution.globals.iter().zip(0..) {
        let (symbol, index) = (resolution.symbol(id), global.index as usize);
        match global.state {
            State::Weak | State::Strong => {
                let object = &resolution.objects[global.object as usize];
                let value = object.symbol(index)?.st_value(LE);
                let Place::Section(section) = object.place(index)? else {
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
                if global.is_indirect {
                    let resolver = Referent {
                        target: block.into(),
                        offset: offset.into(),
                    };
                    let stub = table.entry(Entry::IndirectStub, resolver, resolution, graph);
                    graph.define(symbol, stub, 0);
                } else {
                    graph.define(symbol, block, offset);
                }
            }
            State::Outside => match resolution.outside[index] {
                Outside::Near(Target::Absolute(address))
                | Outside::Far(Target::Absolute(address)) => graph.define_absolute(symbol, address),
                Outside::Near(Target::Block(block)) | Outside::Far(Target::Block(block)) => {
                    graph.define(symbol, block, 0)
                }
                // Edges go elsewhere, but a root or a `KeepAlive` may name the symbol.
                _ => graph.define_absolute(symbol, 0),
            },
            State::Undefined | State::Common | State::Made => {}
        }
    }
    Ok(())
}

/// A common variable takes the greatest size and alignment that any object asks for.
pub(super) fn define_commons(
    resolution: &mut Resolution<'_>,
    outputs: &Outputs,
    graph: &mut LinkGraph<'_>,
) -> Result<(), LinkError> {
    resolution.commons.sort_unstable();
    let mut batch = Batch::default();
    let mut symbols = Vec::new();
    for wishes in resolution
        .commons
        .chunk_by(|first, second| first.0 == second.0)
    {
        let (id, size, _) = wishes[wishes.len() - 1];
        let global = &resolution.globals[id as usize];
        if global.state == State::Common {
            let alignment = wishes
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
                outputs.zeros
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

/// A bound is an empty block at one end of its section, which keeps the whole section live.
pub(super) fn define_made(
    made: &[(u32, Made)],
    resolution: &Resolution<'_>,
    table: &mut Table,
    graph: &mut LinkGraph<'_>,
) {
    for &(id, made) in made {
        let block = match made {
            Made::Got => table.base(graph),
            Made::Stop(section) => add_bound(section, graph),
            Made::Start(section) => {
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
