//! Finds `errno`, which a hook must leave as it found it.

use anyhow::{Result, ensure};
use object::elf;
use relace_linker::{Batch, EdgeKind, LinkGraph, Outside, Target};

use super::bindings::Bindings;
use super::diversions::Diversions;
use super::graft::Sections;
use crate::binary::{Segment, SymbolFacts};

/// The C library's function that gives the address of this thread's `errno`.
const LOCATOR: &str = "__errno_location";

/// Adds a word that holds the address of the locator, if there are hooks and a C library.
pub(super) fn add_locator(
    diversions: &Diversions,
    bindings: &mut Bindings,
    sections: &Sections,
    graph: &mut LinkGraph,
) -> Result<Option<Target>> {
    let hooked = Vec::from_iter(diversions.all.values().filter(|it| !it.hooks.is_empty()));
    if hooked.is_empty() {
        return Ok(None);
    }
    ensure!(
        hooked.iter().all(|it| it.name != LOCATOR),
        "cannot hook `{LOCATOR}`, which every hook calls to keep `errno`"
    );
    let uses_binary = bindings.is_used();
    let locator = match bindings.find(LOCATOR, false, graph)? {
        Some(Outside::Near(locator) | Outside::Far(locator)) => locator,
        _ => {
            let mut segments = bindings.input.file.segments.iter();
            let Some(storage) = segments.find(|it| it.kind == elf::PT_TLS) else {
                return Ok(None);
            };
            let Some(offset) = thread_offset(bindings, storage) else {
                ensure!(
                    !uses_binary,
                    "cannot find `errno`, to keep it around a hook; patch a build that has its \
                     symbols, or name the folder of its C library with -L"
                );
                return Ok(None);
            };
            let mut batch = Batch::default();
            let routine = batch.start_block(sections.code, 16);
            bindings
                .input
                .isa
                .patching
                .locate_in_thread(offset, &mut batch)?;
            graph.append(batch).block(routine).into()
        }
    };
    let mut batch = Batch::default();
    let word = batch.start_block(sections.data, 8);
    batch.push_field(EdgeKind::Pointer64, locator, 0);
    Ok(Some(graph.append(batch).block(word).into()))
}

/// A static program may have the variable without the locator. A program's thread-local `storage`
/// ends at the thread pointer, but for its alignment.
fn thread_offset(bindings: &Bindings, storage: &Segment) -> Option<i32> {
    let symbol = bindings.lookup.definition("errno").ok()??;
    let is_own = symbol.st_info.st_type() == elf::STT_TLS && bindings.input.file.is_program();
    let end = storage.address.checked_add(storage.memory_size)?;
    let size = end.checked_next_multiple_of(storage.alignment.max(1))? - storage.address;
    let offset = symbol.value().wrapping_sub(size).cast_signed();
    offset.try_into().ok().filter(|_| is_own)
}
