//! Batches: the blocks that one worker builds on its own thread, without touching the graph.

use super::block::{Alignment, Block, ContentKind};
use crate::edge::PackedEdge;
use crate::{BlockId, Edge, EdgeKind, LocalBlock, SectionId, Target};

/// Blocks under construction. The block started last is the *open* one.
///
/// No method fails. The first misuse, such as adding bytes when no block is open, is remembered
/// and fails the link. A batch holds up to 4 GiB of its own bytes.
#[derive(Default)]
pub struct Batch<'data> {
    pub(crate) blocks: Vec<Block>,
    pub(crate) storage: BatchStorage<'data>,
    /// The first misuse, which the graph takes over and reports.
    pub(crate) misuse: Option<&'static str>,
}

/// The bytes and edges of a batch, which the graph takes over without copying them.
#[derive(Default)]
pub(crate) struct BatchStorage<'data> {
    /// The bytes of all owned blocks, end to end.
    pub(crate) bytes: Vec<u8>,
    pub(crate) borrowed: Vec<&'data [u8]>,
    pub(crate) edges: Vec<PackedEdge>,
    /// The anchor and addend of each edge for which both do not fit in its packed form.
    pub(crate) wide_operands: Vec<(u32, i64)>,
    /// The block and index of each edge that may shrink, so that relaxation need not search for
    /// them.
    pub(crate) relaxable: Vec<(LocalBlock, u32)>,
    /// The graph's id for the batch's first block. It and the count are set by `LinkGraph::append`.
    pub(crate) first_block: u32,
    pub(crate) block_count: u32,
}

impl BatchStorage<'_> {
    /// Unpacks one of the batch's edges. A local target becomes a block of the graph, and stays
    /// local only if the batch has no such block.
    #[inline]
    pub(crate) fn edge(&self, packed: PackedEdge) -> Edge {
        let mut edge = packed.unpack(&self.wide_operands);
        if let Target::Local(local) = edge.target
            && local.0 < self.block_count
        {
            edge.target = Target::Block(BlockId(self.first_block + local.0));
        }
        edge
    }
}

impl<'data> Batch<'data> {
    /// Makes room for this many more bytes and edges.
    pub fn reserve(&mut self, bytes: usize, edges: usize) {
        self.storage.bytes.reserve(bytes);
        self.storage.edges.reserve(edges);
    }

    /// The id that the next block will get.
    #[inline]
    pub fn next_block(&self) -> LocalBlock {
        LocalBlock(self.blocks.len() as u32)
    }

    /// Opens an empty block. The alignment is a power of two; 0 means 1, as in ELF.
    #[inline]
    pub fn start_block(&mut self, section: SectionId, alignment: u32) -> LocalBlock {
        let start = self.storage.bytes.len();
        self.push_block(section, alignment, ContentKind::Owned, start, 0)
    }

    /// Opens a block whose bytes are not copied. It can take edges, but no more bytes.
    pub fn borrow_block(
        &mut self,
        section: SectionId,
        alignment: u32,
        bytes: &'data [u8],
    ) -> LocalBlock {
        let size = u32::try_from(bytes.len()).unwrap_or_else(|_| {
            self.fail("a block is larger than 4 GiB");
            0
        });
        let start = self.storage.borrowed.len();
        self.storage.borrowed.push(bytes);
        self.push_block(section, alignment, ContentKind::Borrowed, start, size)
    }

    /// Opens a block of zeros, which are not stored. It can take edges, but no more bytes.
    pub fn zero_block(&mut self, section: SectionId, alignment: u32, size: u32) -> LocalBlock {
        self.push_block(section, alignment, ContentKind::Zero, 0, size)
    }

    /// Aligns the open block as asked only if that takes at most `max_bytes` of padding, and
    /// otherwise to 2.
    pub fn limit_padding(&mut self, max_bytes: u8) {
        match self.blocks.last_mut() {
            Some(block) => block.alignment.limit(max_bytes),
            None => self.fail("padding was limited with no block open"),
        }
    }

    /// Appends bytes to the open block.
    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) {
        match self.blocks.last_mut() {
            Some(block) if block.content == ContentKind::Owned => {
                if self.storage.bytes.len() + bytes.len() > u32::MAX as usize {
                    return self.fail("a batch is larger than 4 GiB");
                }
                block.emitted_size += bytes.len() as u32;
                self.storage.bytes.extend_from_slice(bytes);
            }
            _ => self.fail("bytes were added outside a block that `start_block` opened"),
        }
    }

    /// How many bytes the open block has.
    #[inline]
    pub fn offset(&self) -> u32 {
        self.blocks.last().map_or(0, |block| block.emitted_size)
    }

    /// The bytes of the open block. Empty unless [`start_block`](Self::start_block) opened it.
    #[inline]
    pub fn content_mut(&mut self) -> &mut [u8] {
        match self.blocks.last() {
            Some(block) if block.content == ContentKind::Owned => {
                &mut self.storage.bytes[block.start as usize..]
            }
            _ => &mut [],
        }
    }

    /// Adds an edge to the open block. Edges may come in any order, and before their bytes.
    #[inline]
    pub fn add_edge(&mut self, edge: Edge) {
        let index = self.storage.edges.len();
        if index >= u32::MAX as usize {
            return self.fail("a batch has too many edges");
        }
        let Some(open) = self.blocks.len().checked_sub(1) else {
            return self.fail("an edge was added with no block open");
        };
        if edge.kind == EdgeKind::TailJump && self.has_tail_jump(open) {
            return self.fail("a block has two tail jumps");
        }
        if edge.kind.is_relaxable() {
            (self.storage.relaxable).push((LocalBlock(open as u32), index as u32));
        }
        let packed = PackedEdge::pack(edge, &mut self.storage.wide_operands);
        self.storage.edges.push(packed);
    }

    /// Appends a zeroed field of the kind's width to the open block, with its edge.
    #[inline]
    pub fn push_field(&mut self, kind: EdgeKind, target: Target, addend: i64) {
        self.push_anchored_field(kind, target, 0, addend);
    }

    /// As [`push_field`](Self::push_field), for the place that was emitted `anchor` bytes into the
    /// target. See [`Edge::anchor`].
    #[inline]
    pub fn push_anchored_field(
        &mut self,
        kind: EdgeKind,
        target: Target,
        anchor: u32,
        addend: i64,
    ) {
        self.add_edge(Edge::new(self.offset(), kind, target, addend).anchored(anchor));
        self.extend(&[0; 8][..kind.width() as usize]);
    }

    /// Appends `max_bytes` of padding to the open block of code. The linker keeps as many of them,
    /// as no-operations, as bring the next byte to a multiple of `alignment`, and keeps none if
    /// that would take more. The block must be at least as aligned.
    pub fn push_padding(&mut self, alignment: u32, max_bytes: u8) {
        if max_bytes == 0 {
            return;
        }
        let (start, open) = (self.offset(), self.blocks.len().saturating_sub(1));
        self.extend(&[0; u8::MAX as usize][..max_bytes.into()]);
        let own = LocalBlock(open as u32).into();
        let edge = Edge::new(start, EdgeKind::Align, own, alignment.into());
        self.add_edge(edge.anchored(self.offset()));
    }

    /// Whether the open block, whose index is `open`, already has a `TailJump` edge.
    fn has_tail_jump(&self, open: usize) -> bool {
        let own = self.storage.relaxable.iter().rev();
        own.take_while(|(block, _)| block.index() == open)
            .any(|&(_, edge)| self.storage.edges[edge as usize].kind == EdgeKind::TailJump)
    }

    #[inline]
    fn push_block(
        &mut self,
        section: SectionId,
        alignment: u32,
        content: ContentKind,
        start: usize,
        size: u32,
    ) -> LocalBlock {
        let alignment = alignment.max(1);
        if !alignment.is_power_of_two() {
            self.fail("a block's alignment is not a power of two");
        }
        let id = self.next_block();
        self.blocks.push(Block {
            section,
            batch: 0,
            start: start as u32,
            emitted_size: size,
            first_edge: self.storage.edges.len() as u32,
            alignment: Alignment::new(alignment),
            content,
        });
        id
    }

    #[cold]
    pub(crate) fn fail(&mut self, misuse: &'static str) {
        self.misuse.get_or_insert(misuse);
    }
}
