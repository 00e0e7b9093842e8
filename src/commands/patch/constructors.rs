//! Runs the objects' constructors after the binary's last.

use anyhow::{Context, Result, ensure};
use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use relace_linker::{BlockId, EdgeKind, LinkGraph, Loaded, Target};

use super::bindings::Bindings;
use super::dynamic::Relocation;
use super::graft::{Place, Sections, anchor};
use crate::binary::Elf;
use crate::isa::RelocationKind;
use crate::rewrite::emit::Patch;
use crate::rewrite::emit::placed_address;
use crate::rewrite::place::Graft;

/// A routine that takes the last slot of the binary's `.init_array`.
pub(super) struct StartUp {
    slot: u64,
    routine: BlockId,
}

/// The objects' constructors, in order. Refuses what else would need the loader's help.
pub(super) fn list(loaded: &Loaded, graph: &LinkGraph) -> Result<Vec<Place>> {
    let blocks = |name| {
        graph
            .find_section(name)
            .map_or(&[][..], |it| graph.section_blocks(it))
    };
    let is_empty = |section| graph.section_blocks(section).is_empty();
    ensure!(
        is_empty(loaded.thread_storage().section),
        "a patch cannot define thread-local variables"
    );
    ensure!(
        is_empty(loaded.indirect_slots()),
        "a patch cannot define indirect functions"
    );
    for name in [".preinit_array", ".ctors", ".dtors", ".fini_array"] {
        ensure!(blocks(name).is_empty(), "a patch cannot add to {name}");
    }
    ensure!(
        !loaded.has_constructor_priorities(),
        "a constructor of the patch has a priority, but can only run after the binary's last"
    );
    let edges = blocks(".init_array").iter().flat_map(|&it| graph.edges(it));
    let places = edges.map(|edge| {
        let (block, offset) = graph.locate(edge.target)?;
        Some((
            block,
            offset.checked_add_signed(edge.addend.try_into().ok()?)?,
        ))
    });
    (places.collect::<Option<_>>()).context("a constructor of the patch lies outside it")
}

pub(super) fn add(
    constructors: &[Place],
    bindings: &mut Bindings,
    sections: &Sections,
    graft: &mut Graft,
    graph: &mut LinkGraph,
) -> Result<Option<StartUp>> {
    if constructors.is_empty() {
        return Ok(None);
    }
    let (slot, last) = last_constructor(&bindings.input.file)
        .context("it has no constructor of its own that those of the patch could follow")?;
    let mut all: Vec<Target> = vec![bindings.own(last, graph)];
    all.extend(constructors.iter().map(|&place| anchor(place, graph)));
    let routine = graft.add_routine("patch.constructors".into(), sections, graph, |batch| {
        bindings.input.isa.patching.call_each(&all, batch)
    })?;
    Ok(Some(StartUp { slot, routine }))
}

/// Its slot, and its address.
fn last_constructor(file: &Elf) -> Option<(u64, u64)> {
    let array = file.section_of_kind(elf::SHT_INIT_ARRAY)?;
    let slot = array.address + array.size.checked_sub(8)?;
    let tables = file
        .sections
        .iter()
        .filter(|it| it.kind == elf::SHT_RELA && it.is_loaded());
    let mut entries = tables.flat_map(|it| it.records::<Rela64<LE>>());
    match entries.find(|entry| entry.r_offset.get(LE) == slot) {
        Some(entry) => (file.relocation_kind(entry) == RelocationKind::Relative)
            .then(|| (slot, entry.r_addend.get(LE) as u64)),
        None => Some((slot, file.read_u64(slot)?)),
    }
}

impl StartUp {
    pub(super) fn install(
        self,
        file: &Elf,
        graph: &LinkGraph,
        relocations: &mut Vec<Relocation>,
        graft: &mut Graft,
    ) -> Result<()> {
        let value = placed_address(graph, self.routine, 0)?;
        if file.is_position_independent() {
            // It is applied after the binary's own for that slot.
            relocations.push(Relocation {
                place: self.slot,
                symbol: None,
                addend: value,
            });
        } else {
            (graft.patches).push(Patch::field(self.slot, EdgeKind::Pointer64, value));
        }
        Ok(())
    }
}
