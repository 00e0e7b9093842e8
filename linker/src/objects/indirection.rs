//! GOT entries and stubs: making them, and bypassing those that prove needless.

use hashbrown::HashMap;

use super::outputs::Outputs;
use super::resolve::Resolution;
use super::{Outside, ThreadLocal};
use crate::{
    Batch, BlockId, Edge, EdgeKind, LinkError, LinkGraph, LocalBlock, SectionId, SymbolId, Target,
};

/// What an entry is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Referent {
    pub(super) target: Target,
    pub(super) offset: i64,
}

impl Referent {
    /// For entries of which a link has only one.
    const NONE: Self = Self {
        target: Target::Absolute(0),
        offset: 0,
    };
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Entry {
    /// The empty block that stands for `_GLOBAL_OFFSET_TABLE_`.
    Base,
    Address,
    Stub,
    /// The slot that holds a resolver's address at first, and then its answer.
    IndirectSlot,
    /// The stub that jumps through that slot. It is the indirect function's address.
    IndirectStub,
    /// A GOT entry that holds the stub's address.
    IndirectAddress,
    /// The argument of `__tls_get_addr` for a variable.
    ModuleAndOffset,
    /// The same for the start of this link's storage.
    Module,
    ThreadOffset,
    Descriptor,
    DescriptorFunction,
}

#[cfg(feature = "inspect")]
impl Entry {
    pub(super) fn suffix(self) -> &'static str {
        match self {
            Self::Base => "_GLOBAL_OFFSET_TABLE_",
            Self::Address | Self::IndirectAddress => "@got",
            Self::Stub | Self::IndirectStub => "@plt",
            Self::IndirectSlot => "@igot",
            Self::ModuleAndOffset => "@tlsgd",
            Self::Module => "@tlsld",
            Self::ThreadOffset => "@gottpoff",
            Self::Descriptor | Self::DescriptorFunction => "@tlsdesc",
        }
    }
}

/// An edge that must go to an entry in place of its symbol.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub(super) block: BlockId,
    pub(super) index: u32,
    pub(super) entry: Entry,
    pub(super) referent: Referent,
}

/// The entries of a link. They are gathered in one batch, so no other block may join the graph
/// between the first of them and `flush`.
pub(super) struct Table {
    pub(super) entries: HashMap<(Entry, Referent), BlockId>,
    batch: Batch<'static>,
    got: SectionId,
    stubs: SectionId,
    indirect: SectionId,
    module: SymbolId,
}

impl Table {
    pub(super) fn new(outputs: &Outputs) -> Self {
        Self {
            entries: HashMap::new(),
            batch: Batch::default(),
            got: outputs.got,
            stubs: outputs.stubs,
            indirect: outputs.indirect,
            module: outputs.module,
        }
    }

    pub(super) fn flush(&mut self, graph: &mut LinkGraph<'_>) {
        graph.append(std::mem::take(&mut self.batch));
    }

    /// Points each use at its entry.
    pub(super) fn serve(
        &mut self,
        uses: &[Use],
        resolution: &Resolution<'_>,
        graph: &mut LinkGraph<'_>,
    ) -> Result<(), LinkError> {
        for it in uses {
            let target = self.entry(it.entry, it.referent, resolution, graph).into();
            let index = it.index as usize;
            let edge = graph
                .edge(it.block, index)
                .expect("a use names an edge of its block");
            graph.replace_edge(it.block, index, Edge { target, ..edge })?;
        }
        Ok(())
    }

    /// Any block will do, as long as all offsets count from the same one.
    pub(super) fn base(&mut self, graph: &mut LinkGraph<'_>) -> BlockId {
        if let Some((block, 0)) = graph.base.and_then(|base| graph.locate(base)) {
            return block;
        }
        self.flush(graph);
        let mut batch = Batch::default();
        let block = batch.start_block(self.got, 8);
        let block = graph.append(batch).block(block);
        graph.set_base(block);
        self.entries.insert((Entry::Base, Referent::NONE), block);
        block
    }

    pub(super) fn entry(
        &mut self,
        entry: Entry,
        referent: Referent,
        resolution: &Resolution<'_>,
        graph: &mut LinkGraph<'_>,
    ) -> BlockId {
        use EdgeKind::{Pointer64, SectionOffset64, ThreadOffset64};
        let referent = if entry == Entry::Module {
            Referent::NONE
        } else {
            referent
        };
        if let Some(&block) = self.entries.get(&(entry, referent)) {
            return block;
        }
        let Referent { target, offset } = referent;
        let (module, in_module, from_thread) = match outside_variable(resolution, target) {
            Some(it) => (
                it.module,
                (Pointer64, it.offset, 0),
                (Pointer64, it.thread_offset, 0),
            ),
            None => (
                self.module.into(),
                (SectionOffset64, target, offset),
                (ThreadOffset64, target, offset),
            ),
        };

        let cpu = graph.arch.objects;
        // An entry that this one refers to is added first, while no block is open.
        let mut other =
            |entry, referent| Target::from(self.entry(entry, referent, resolution, graph));
        let local = match entry {
            Entry::Base => return self.base(graph),
            Entry::Address => self.add_words(self.got, &[(Pointer64, target, offset)]),
            Entry::IndirectSlot => self.add_words(self.indirect, &[(Pointer64, target, offset)]),
            Entry::IndirectAddress => {
                let stub = other(Entry::IndirectStub, referent);
                self.add_words(self.got, &[(Pointer64, stub, 0)])
            }
            Entry::Stub | Entry::IndirectStub => {
                let slot = match entry {
                    Entry::Stub => other(Entry::Address, referent),
                    _ => other(Entry::IndirectSlot, referent),
                };
                let stub = self.batch.start_block(self.stubs, 8);
                cpu.write_plt_stub(slot, &mut self.batch);
                stub
            }
            Entry::ModuleAndOffset => {
                self.add_words(self.got, &[(Pointer64, module, 0), in_module])
            }
            Entry::Module => {
                let zero = (Pointer64, Target::Absolute(0), 0);
                self.add_words(self.got, &[(Pointer64, module, 0), zero])
            }
            Entry::ThreadOffset => self.add_words(self.got, &[from_thread]),
            Entry::Descriptor => {
                let function = other(Entry::DescriptorFunction, Referent::NONE);
                self.add_words(self.got, &[(Pointer64, function, 0), from_thread])
            }
            Entry::DescriptorFunction => {
                let function = self.batch.start_block(self.stubs, 8);
                self.batch.extend(cpu.tls_descriptor_function());
                function
            }
        };
        let block = BlockId(graph.blocks.len() as u32 + local.0);
        self.entries.insert((entry, referent), block);
        block
    }

    /// Adds a block of 8-byte words, each given as the kind, target and addend of its edge.
    fn add_words(&mut self, section: SectionId, words: &[(EdgeKind, Target, i64)]) -> LocalBlock {
        let block = self.batch.start_block(section, 8);
        for &(kind, target, addend) in words {
            self.batch.push_field(kind, target, addend);
        }
        block
    }
}

/// Where `target` is, if it is a thread-local variable of another module.
fn outside_variable(resolution: &Resolution<'_>, target: Target) -> Option<ThreadLocal> {
    match resolution.outside_binding(resolution.global_of(target)?)? {
        Outside::ThreadLocal(variable) => Some(variable),
        _ => None,
    }
}

/// Aims calls of stubs and loads from the GOT straight at their targets, where those are in reach.
/// Returns how many edges changed.
pub(super) fn bypass(
    uses: &[Use],
    table: &Table,
    graph: &mut LinkGraph<'_>,
) -> Result<usize, LinkError> {
    let reach = graph.arch.objects.direct_reach();
    let mut count = 0;
    for &Use {
        block,
        index,
        entry,
        referent,
    } in uses
    {
        let index = index as usize;
        let (Some(start), Some(edge)) = (graph.block_address(block), graph.edge(block, index))
        else {
            continue;
        };
        let kind = match (entry, edge.kind) {
            (Entry::Stub, EdgeKind::Delta32) => EdgeKind::Delta32,
            (Entry::Address, EdgeKind::GotLoad32) => EdgeKind::DirectLoad32,
            _ => continue,
        };
        // A pass may have aimed the edge or the GOT entry elsewhere.
        let slot = table.entries.get(&(Entry::Address, referent));
        let Some(pointer) = slot.and_then(|&slot| graph.edge(slot, 0)) else {
            continue;
        };
        let is_untouched =
            table.entries.get(&(entry, referent)).map(|&it| it.into()) == Some(edge.target);
        let addend = edge.addend.wrapping_add(pointer.addend);
        let Some(address) = graph
            .address_of(pointer.target)
            .filter(|&it| it != 0 && is_untouched)
        else {
            continue;
        };
        let distance = address
            .wrapping_add_signed(addend)
            .wrapping_sub(start + u64::from(edge.offset)) as i64;
        if reach.contains(&distance) {
            graph.replace_edge(
                block,
                index,
                Edge::new(edge.offset, kind, pointer.target, addend),
            )?;
            count += 1;
        }
    }
    Ok(count)
}
