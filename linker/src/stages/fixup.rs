//! Computes the fields of a block. Every fixup of every link goes through `apply`.

use crate::graph::SectionRecord;
use crate::graph::block::{Block, LONG_JUMP, SHORT_JUMP, Tail};
use crate::{BlockId, Edge, EdgeError, EdgeKind, EdgeProblem, LinkError, LinkGraph, Target};

const JMP_REL32: u8 = 0xe9;
const JMP_REL8: u8 = 0xeb;
const MOV: u8 = 0x8b;
const LEA: u8 = 0x8d;
const NOP: u8 = 0x90;
const CALL_INDIRECT: [u8; 2] = [0xff, 0x15];
const JMP_INDIRECT: [u8; 2] = [0xff, 0x25];
/// `addr32 call rel32`, which is as long as the indirect call.
const PREFIXED_CALL: [u8; 2] = [0x67, 0xe8];

/// Fixes up `bytes`, a copy of the block cut to its relaxed size.
#[inline]
pub(super) fn fix_up_block(
    graph: &LinkGraph<'_>,
    id: BlockId,
    bytes: &mut [u8],
) -> Result<(), LinkError> {
    let block = &graph.blocks[id.index()];
    let address = graph.block_address(id);
    let mut first: Option<(Edge, EdgeProblem)> = None;
    for edge in graph.edges(id) {
        if let Err(problem) = apply(graph, block, address, edge, bytes)
            && first.is_none_or(|(earlier, _)| edge.offset < earlier.offset)
        {
            first = Some((edge, problem));
        }
    }
    match first {
        None => Ok(()),
        Some((edge, problem)) => Err(edge_error(graph, id, edge, problem)),
    }
}

/// Every live edge that cannot be fixed up, for a message that lists them all.
#[cold]
pub(crate) fn failures(graph: &LinkGraph<'_>) -> Vec<(BlockId, Edge, EdgeProblem)> {
    let mut failures = Vec::new();
    for id in graph.live_blocks().filter(|&id| graph.edges(id).len() != 0) {
        let block = &graph.blocks[id.index()];
        let mut bytes = graph.content(block).unwrap_or_default().to_vec();
        bytes.resize(block.size() as usize, 0);
        for edge in graph.edges(id) {
            let result = apply(graph, block, graph.block_address(id), edge, &mut bytes);
            failures.extend(result.err().map(|problem| (id, edge, problem)));
        }
    }
    failures
}

#[inline]
fn apply(
    graph: &LinkGraph<'_>,
    block: &Block,
    block_address: Option<u64>,
    edge: Edge,
    bytes: &mut [u8],
) -> Result<(), EdgeProblem> {
    let pointer = || {
        let address = graph.target_address(edge.target)?;
        Ok(address.wrapping_add_signed(edge.addend) as i64)
    };
    let delta_from = |offset: u32| {
        let origin = block_address.ok_or(EdgeProblem::LinkOnly)?;
        Ok(pointer()?.wrapping_sub(origin.wrapping_add(offset.into()) as i64))
    };
    let delta = || delta_from(edge.offset);
    let size = || Ok(i64::from(target_size(graph, edge.target)?).wrapping_add(edge.addend));
    let from_base = || {
        let base = graph.target_address(graph.base.ok_or(EdgeProblem::NoOrigin)?)?;
        Ok(pointer()?.wrapping_sub(base as i64))
    };
    let from_section = || Ok(pointer()?.wrapping_sub(section_of(graph, edge.target)?.start as i64));
    let from_thread = || {
        let copy = section_of(graph, edge.target)?.thread_offset;
        Ok(from_section()?.wrapping_add(copy.ok_or(EdgeProblem::NoOrigin)?))
    };

    let (body, jump) = bytes.split_at_mut(block.body_size() as usize);
    let field = body.get_mut(edge.offset as usize..);
    match edge.kind {
        EdgeKind::Pointer64 => store(field, pointer()?, i64::to_le_bytes),
        EdgeKind::Pointer32 => store(field, pointer()?, u32::to_le_bytes),
        EdgeKind::Pointer32Signed => store(field, pointer()?, i32::to_le_bytes),
        EdgeKind::Pointer16 => store(field, pointer()?, u16::to_le_bytes),
        EdgeKind::Delta64 => store(field, delta()?, i64::to_le_bytes),
        EdgeKind::Delta32 => store(field, delta()?, i32::to_le_bytes),
        EdgeKind::Delta16 => store(field, delta()?, i16::to_le_bytes),
        EdgeKind::Delta8 => store(field, delta()?, i8::to_le_bytes),
        EdgeKind::NegativeDelta32 => store(field, delta()?.wrapping_neg(), i32::to_le_bytes),
        EdgeKind::GotLoad32 => store(field, delta()?, i32::to_le_bytes),
        EdgeKind::DirectLoad32 => load_directly(body, edge.offset as usize, delta()?),
        EdgeKind::BaseOffset32 => store(field, from_base()?, i32::to_le_bytes),
        EdgeKind::BaseOffset64 => store(field, from_base()?, i64::to_le_bytes),
        EdgeKind::SectionOffset32 => store(field, from_section()?, i32::to_le_bytes),
        EdgeKind::SectionOffset64 => store(field, from_section()?, i64::to_le_bytes),
        EdgeKind::ThreadOffset32 => store(field, from_thread()?, i32::to_le_bytes),
        EdgeKind::ThreadOffset64 => store(field, from_thread()?, i64::to_le_bytes),
        EdgeKind::Size32 => store(field, size()?, u32::to_le_bytes),
        EdgeKind::Size64 => store(field, size()?, u64::to_le_bytes),
        EdgeKind::KeepAlive if edge.offset > block.emitted_size => Err(EdgeProblem::OutsideBlock),
        EdgeKind::KeepAlive => Ok(()),
        EdgeKind::TailJump if !is_tail_jump(graph, block, edge.offset) => {
            Err(EdgeProblem::NotATailJump)
        }
        EdgeKind::TailJump => {
            let distance = delta_from(block.size())?;
            match block.tail {
                Tail::None | Tail::Long => store(jump.get_mut(1..), distance, i32::to_le_bytes),
                Tail::Short | Tail::ShortToNext => store(Some(jump), distance, short_jump),
                Tail::Deleted if distance == 0 => Ok(()),
                // The target is a symbol that was redefined after relaxation.
                Tail::Deleted => Err(EdgeProblem::Overflow(distance)),
            }
        }
    }
}

/// Writes `value` at the start of `field`, if it fits a `T` and the `T` fits the field.
#[inline]
fn store<T: TryFrom<i64>, const WIDTH: usize>(
    field: Option<&mut [u8]>,
    value: i64,
    encode: impl FnOnce(T) -> [u8; WIDTH],
) -> Result<(), EdgeProblem> {
    let field = field.and_then(|rest| rest.first_chunk_mut());
    let field = field.ok_or(EdgeProblem::OutsideBlock)?;
    *field = encode(T::try_from(value).map_err(|_| EdgeProblem::Overflow(value))?);
    Ok(())
}

/// Whether the field at `offset` is that of an instruction that `DirectLoad32` can rewrite.
pub(crate) fn is_got_load(bytes: &[u8], offset: usize) -> bool {
    let opcode = bytes.get(..offset).and_then(<[u8]>::last_chunk);
    matches!(opcode, Some(&([MOV, _] | CALL_INDIRECT | JMP_INDIRECT)))
}

/// The rewritings are those of the psABI's section on linker optimisation.
fn load_directly(bytes: &mut [u8], offset: usize, delta: i64) -> Result<(), EdgeProblem> {
    let start = offset.checked_sub(2).ok_or(EdgeProblem::NotAGotLoad)?;
    let instruction = bytes.get_mut(start..).and_then(<[u8]>::first_chunk_mut);
    let instruction: &mut [u8; 6] = instruction.ok_or(EdgeProblem::OutsideBlock)?;
    match [instruction[0], instruction[1]] {
        [MOV, _] => instruction[0] = LEA,
        CALL_INDIRECT => instruction[..2].copy_from_slice(&PREFIXED_CALL),
        JMP_INDIRECT => {
            (instruction[0], instruction[5]) = (JMP_REL32, NOP);
            let field = instruction.get_mut(1..);
            return store(field, delta.wrapping_add(1), i32::to_le_bytes);
        }
        _ => return Err(EdgeProblem::NotAGotLoad),
    }
    store(instruction.get_mut(2..), delta, i32::to_le_bytes)
}

fn section_of<'graph>(
    graph: &'graph LinkGraph<'_>,
    target: Target,
) -> Result<&'graph SectionRecord, EdgeProblem> {
    let (block, _) = graph.locate(target).ok_or(EdgeProblem::NoOrigin)?;
    Ok(&graph.sections[graph.block_section(block).index()])
}

fn short_jump(distance: i8) -> [u8; SHORT_JUMP as usize] {
    [JMP_REL8, distance as u8]
}

/// Whether `offset` is the field of a `jmp rel32` that ends the block.
pub(super) fn is_tail_jump(graph: &LinkGraph<'_>, block: &Block, offset: u32) -> bool {
    let Some(jump) = block.emitted_size.checked_sub(LONG_JUMP) else {
        return false;
    };
    let content = graph.content(block);
    offset == jump + 1 && content.is_some_and(|bytes| bytes[jump as usize] == JMP_REL32)
}

fn target_size(graph: &LinkGraph<'_>, target: Target) -> Result<u32, EdgeProblem> {
    match (graph.locate(target), graph.target_address(target)) {
        // The size of a block that is not laid out may still change.
        (Some((block, _)), Ok(_) | Err(EdgeProblem::LinkOnly)) => Ok(graph.block_size(block)),
        (None, Ok(_)) => Err(EdgeProblem::NoSize),
        (_, Err(problem)) => Err(problem),
    }
}

#[cold]
fn edge_error(graph: &LinkGraph<'_>, id: BlockId, edge: Edge, problem: EdgeProblem) -> LinkError {
    let mut target = match edge.target {
        Target::Block(block) => match graph.blocks.get(block.index()) {
            Some(record) => {
                let section = graph.section(record.section).name();
                format!("block {} of {section}", block.index())
            }
            None => format!("block {}", block.index()),
        },
        Target::Local(block) => format!("block {} of its batch", block.index()),
        Target::Symbol(symbol) => match graph.symbol_name(symbol) {
            Some(name) => format!("symbol `{name}`"),
            None => format!("symbol {}", symbol.index()),
        },
        Target::Absolute(address) => format!("address {address:#x}"),
    };
    if edge.addend != 0 {
        let sign = if edge.addend < 0 { '-' } else { '+' };
        target += &format!(" {sign} {:#x}", edge.addend.unsigned_abs());
    }
    LinkError::Edge(Box::new(EdgeError {
        section: graph.section_name(graph.blocks[id.index()].section),
        block: id,
        offset: edge.offset,
        kind: edge.kind,
        target,
        problem,
    }))
}
