//! GOT entries and stubs: making them, and bypassing those that prove needless.

use hashbrown::HashMap;

use super::outputs::Outputs;
use super::resolve::{Resolution, State};
use super::{Outside, ThreadLocal};
use crate::{Batch, BlockId, Edge, EdgeKind, LinkError, LinkGraph, SectionId, SymbolId, Target};

/// `jmp *FIELD(%rip)`
const JUMP_THROUGH: [u8; 2] = [0xff, 0x25];
/// `mov 8(%rax), %rax; ret`: a descriptor's function, for a variable at a fixed distance.
const DESCRIPTOR_FUNCTION: [u8; 5] = [0x48, 0x8b, 0x40, 0x08, 0xc3];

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
        for &Use {
            block,
            index,
            entry,
            referent,
        } in uses
        {
            let target = self.entry(entry, referent, resolution, graph);
            retarget(graph, block, index as usize, |edge| {
                edge.target = target.into()
            })?;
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
        use EdgeKind::{Delta32, Pointer64, SectionOffset64, ThreadOffset64};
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
        let (got, stubs, indirect) = (self.got, self.stubs, self.indirect);
        let mut other =
            |entry, referent| Target::from(self.entry(entry, referent, resolution, graph));
        let (section, code, fields): (_, &[u8], &[_]) = match entry {
            Entry::Base => return self.base(graph),
            Entry::Address => (got, &[], &[(Pointer64, target, offset)]),
            Entry::Stub => (
                stubs,
                &JUMP_THROUGH,
                &[(Delta32, other(Entry::Address, referent), -4)],
            ),
            Entry::IndirectSlot => (indirect, &[], &[(Pointer64, target, offset)]),
            Entry::IndirectStub => (
                stubs,
                &JUMP_THROUGH,
                &[(Delta32, other(Entry::IndirectSlot, referent), -4)],
            ),
            Entry::IndirectAddress => (
                got,
                &[],
                &[(Pointer64, other(Entry::IndirectStub, referent), 0)],
            ),
            Entry::ModuleAndOffset => (got, &[], &[(Pointer64, module, 0), in_module]),
            Entry::Module => (
                got,
                &[],
                &[(Pointer64, module, 0), (Pointer64, Target::Absolute(0), 0)],
            ),
            Entry::ThreadOffset => (got, &[], &[from_thread]),
            Entry::Descriptor => (
                got,
                &[],
                &[
                    (
                        Pointer64,
                        other(Entry::DescriptorFunction, Referent::NONE),
                        0,
                    ),
                    from_thread,
                ],
            ),
            Entry::DescriptorFunction => (stubs, &DESCRIPTOR_FUNCTION, &[]),
        };
        let local = self.batch.start_block(section, 8);
        self.batch.extend(code);
        for &(kind, target, addend) in fields {
            self.batch.push_field(kind, target, addend);
        }
        let block = BlockId(graph.blocks.len() as u32 + local.0);
        self.entries.insert((entry, referent), block);
        block
    }
}

fn outside_variable(resolution: &Resolution<'_>, target: Target) -> Option<ThreadLocal> {
    let global = resolution.globals[resolution.global_of(target)? as usize];
    match (global.state == State::Outside).then(|| resolution.outside[global.index as usize])? {
        Outside::ThreadLocal(variable) => Some(variable),
        _ => None,
    }
}

fn retarget(
    graph: &mut LinkGraph<'_>,
    block: BlockId,
    index: usize,
    change: impl FnOnce(&mut Edge),
) -> Result<(), LinkError> {
    let mut edge = graph
        .edge(block, index)
        .expect("a use names an edge of its block");
    change(&mut edge);
    graph.replace_edge(block, index, edge)
}

/// Aims calls of stubs and loads from the GOT straight at their targets, where those are in reach.
/// Returns how many edges changed.
pub(super) fn bypass(
    uses: &[Use],
    table: &Table,
    graph: &mut LinkGraph<'_>,
) -> Result<usize, LinkError> {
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
        // A jump's field moves by a byte.
        if (i64::from(i32::MIN)..i64::from(i32::MAX)).contains(&distance) {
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
