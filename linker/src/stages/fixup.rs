//! Computes the fields of a block. Every fixup of every link goes through `apply`.

use crate::graph::block::{Block, LONG_JUMP, SHORT_JUMP, Tail};
use crate::{BlockId, Edge, EdgeError, EdgeKind, EdgeProblem, LinkError, LinkGraph, Target};

const JMP_REL32: u8 = 0xe9;
const JMP_REL8: u8 = 0xeb;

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
    match (graph.target_block(target), graph.target_address(target)) {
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
