//! Edges: fields of a block whose value depends on where something is.

use crate::{BlockId, LocalBlock, SymbolId};

/// What an edge refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// The start of a block that is in the graph.
    Block(BlockId),
    /// The start of a block of the same batch, which may be started later.
    Local(LocalBlock),
    /// A symbol, which may be defined later.
    Symbol(SymbolId),
    /// An address that is known already.
    Absolute(u64),
}

impl From<BlockId> for Target {
    fn from(block: BlockId) -> Self {
        Self::Block(block)
    }
}

impl From<LocalBlock> for Target {
    fn from(block: LocalBlock) -> Self {
        Self::Local(block)
    }
}

impl From<SymbolId> for Target {
    fn from(symbol: SymbolId) -> Self {
        Self::Symbol(symbol)
    }
}

/// How a field is computed. Arithmetic wraps at 64 bits, as the processor's does; a result
/// that does not fit a narrower field is an error. The field's earlier content is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EdgeKind {
    /// `target + addend`, as `u64`.
    Pointer64,
    /// `target + addend`, as `u32`.
    Pointer32,
    /// `target + addend`, as `i32`.
    Pointer32Signed,
    /// `target + addend`, as `u16`.
    Pointer16,
    /// `target + addend - field`, as `i64`.
    Delta64,
    /// `target + addend - field`, as `i32`.
    Delta32,
    /// `target + addend - field`, as `i16`.
    Delta16,
    /// `target + addend - field`, as `i8`.
    Delta8,
    /// `field - (target + addend)`, as `i32`.
    NegativeDelta32,
    /// As `Delta32`, in a `mov`, `call` or `jmp` that reads a pointer from the target. It tells
    /// a pass that the edge may become a `DirectLoad32` to what that pointer names.
    GotLoad32,
    /// As `Delta32`, and the instruction of a `GotLoad32` is rewritten to read no memory: `mov`
    /// becomes `lea`, and `call` and `jmp` become direct.
    DirectLoad32,
    /// `target + addend - base`, as `i32`. See [`LinkGraph::set_base`](crate::LinkGraph::set_base).
    BaseOffset32,
    /// `target + addend - base`, as `i64`.
    BaseOffset64,
    /// `target + addend - start of the target's section`, as `i32`.
    SectionOffset32,
    /// `target + addend - start of the target's section`, as `i64`.
    SectionOffset64,
    /// The section offset, plus the distance from the thread pointer to a thread's copy of that
    /// section, as `i32`. See [`LinkGraph::set_thread_offset`](crate::LinkGraph::set_thread_offset).
    ThreadOffset32,
    /// The same as `i64`.
    ThreadOffset64,
    /// The size of the target's block after relaxation, plus the addend, as `u32`.
    Size32,
    /// The size of the target's block after relaxation, plus the addend, as `u64`.
    Size64,
    /// The field of a `jmp rel32` that ends its block. The addend is an offset into the target,
    /// with no -4. Within a section, relaxation may shrink the jump to `jmp rel8`, or delete it
    /// if the target is the next byte and the block holds more than the jump.
    TailJump,
    /// No field. The target is live if the edge's block is.
    KeepAlive,
}

impl EdgeKind {
    /// The size of the field in bytes.
    #[inline]
    pub fn width(self) -> u32 {
        match self {
            Self::Pointer64 | Self::Delta64 | Self::Size64 => 8,
            Self::BaseOffset64 | Self::SectionOffset64 | Self::ThreadOffset64 => 8,
            Self::NegativeDelta32 | Self::GotLoad32 | Self::DirectLoad32 => 4,
            Self::BaseOffset32 | Self::SectionOffset32 | Self::ThreadOffset32 => 4,
            Self::Pointer32
            | Self::Pointer32Signed
            | Self::Delta32
            | Self::Size32
            | Self::TailJump => 4,
            Self::Pointer16 | Self::Delta16 => 2,
            Self::Delta8 => 1,
            Self::KeepAlive => 0,
        }
    }
}

/// A reference from a field of a block to a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edge {
    /// Where the field starts in its block.
    pub offset: u32,
    /// How the field is computed.
    pub kind: EdgeKind,
    /// What it refers to.
    pub target: Target,
    /// A constant that is added to the target.
    pub addend: i64,
}

impl Edge {
    /// An edge whose field starts at `offset` in its block.
    #[inline]
    pub fn new(offset: u32, kind: EdgeKind, target: Target, addend: i64) -> Self {
        Self {
            offset,
            kind,
            target,
            addend,
        }
    }
}

/// An edge as it is stored.
#[derive(Clone, Copy)]
pub(crate) struct PackedEdge {
    offset: u32,
    /// An id, or the high half of an absolute address.
    target: u32,
    /// An `i32`, an index of a wide addend, or the low half of an absolute address.
    addend: u32,
    kind: EdgeKind,
    tag: Tag,
    wide: bool,
}

#[derive(Clone, Copy)]
enum Tag {
    Block,
    Local,
    Symbol,
    Absolute,
}

impl PackedEdge {
    #[inline]
    pub(crate) fn pack(edge: Edge, wide_addends: &mut Vec<i64>) -> Self {
        let packed = |tag, target, addend, wide| Self {
            offset: edge.offset,
            target,
            addend,
            kind: edge.kind,
            tag,
            wide,
        };
        let (tag, id) = match edge.target {
            Target::Block(block) => (Tag::Block, block.0),
            Target::Local(block) => (Tag::Local, block.0),
            Target::Symbol(symbol) => (Tag::Symbol, symbol.0),
            Target::Absolute(address) => {
                let sum = address.wrapping_add_signed(edge.addend);
                return packed(Tag::Absolute, (sum >> 32) as u32, sum as u32, false);
            }
        };
        if let Ok(addend) = i32::try_from(edge.addend) {
            return packed(tag, id, addend as u32, false);
        }
        wide_addends.push(edge.addend);
        packed(tag, id, (wide_addends.len() - 1) as u32, true)
    }

    #[inline]
    pub(crate) fn unpack(self, wide_addends: &[i64]) -> Edge {
        let target = match self.tag {
            Tag::Block => Target::Block(BlockId(self.target)),
            Tag::Local => Target::Local(LocalBlock(self.target)),
            Tag::Symbol => Target::Symbol(SymbolId(self.target)),
            Tag::Absolute => {
                let address = u64::from(self.target) << 32 | u64::from(self.addend);
                return Edge::new(self.offset, self.kind, Target::Absolute(address), 0);
            }
        };
        let addend = if self.wide {
            wide_addends[self.addend as usize]
        } else {
            i64::from(self.addend as i32)
        };
        Edge::new(self.offset, self.kind, target, addend)
    }
}
