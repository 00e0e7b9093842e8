//! Thread-local variables of a link: those that it defines, and those that it takes from others.

use hashbrown::HashSet;
use rayon::prelude::*;

use super::carrier::{self, Location, Subject};
use super::host::Library;
use crate::{
    BlockId, EdgeKind, LinkError, LinkGraph, Outside, SymbolId, Target, ThreadLocal, ThreadStorage,
};

/// Variables whose distance from the thread pointer is not known. Asking for it spends the
/// process's small reserve of static storage, so that waits until live code proves to need it.
#[derive(Default)]
pub(super) struct ThreadImports(Vec<(String, SymbolId)>);

impl ThreadImports {
    /// A variable of an earlier link.
    pub(super) fn at(location: Location, graph: &mut LinkGraph<'_>) -> Outside {
        let unknown = || graph.add_symbols(1).into();
        describe(
            location,
            location
                .thread_offset
                .map_or_else(unknown, Target::Absolute),
        )
    }

    /// A variable of the process. `dlsym` would find it too, but rule out static storage for good.
    pub(super) fn find(&mut self, name: &str, graph: &mut LinkGraph<'_>) -> Option<Outside> {
        let (_, location) = carrier::load(Subject::Variable(name), false).ok()?;
        let thread_offset = graph.add_symbols(1);
        self.0.push((name.to_owned(), thread_offset));
        Some(describe(location, thread_offset.into()))
    }

    /// Defines the distances that live code needs. One that cannot be had fails its fixups.
    pub(super) fn settle(&self, graph: &mut LinkGraph<'_>) {
        if self.0.is_empty() {
            return;
        }
        let awaited: HashSet<Target> = self.0.iter().map(|&(_, symbol)| symbol.into()).collect();
        let edges = graph.live_blocks().flat_map(|block| graph.edges(block));
        let used: HashSet<Target> = edges
            .map(|edge| edge.target)
            .filter(|it| awaited.contains(it))
            .collect();
        for (name, symbol) in self
            .0
            .iter()
            .filter(|&&(_, symbol)| used.contains(&Target::from(symbol)))
        {
            if let Ok((
                _,
                Location {
                    thread_offset: Some(offset),
                    ..
                },
            )) = carrier::load(Subject::Variable(name), true)
            {
                graph.define_absolute(*symbol, offset);
            }
        }
    }
}

fn describe(location: Location, thread_offset: Target) -> Outside {
    Outside::ThreadLocal(ThreadLocal {
        module: Target::Absolute(location.module),
        offset: Target::Absolute(location.offset),
        thread_offset,
    })
}

/// Gives every thread a copy of the link's own variables, if it has any.
pub(super) fn allocate(
    storage: ThreadStorage,
    graph: &mut LinkGraph<'_>,
) -> Result<Option<(Library, Location)>, LinkError> {
    if graph.section_blocks(storage.section).is_empty() {
        return Ok(None);
    }
    let mut template = graph.read_section(storage.section)?;
    // The loader ignores storage of no size.
    template.resize(template.len().max(1), 0);
    let alignment = graph.section_alignment(storage.section);
    let subject = Subject::Storage {
        template: &template,
        alignment,
    };

    let is_fixed = |&block: &BlockId| {
        graph
            .edges(block)
            .any(|it| matches!(it.kind, EdgeKind::ThreadOffset32 | EdgeKind::ThreadOffset64))
    };
    let needs_static = graph
        .sections()
        .any(|id| graph.section_blocks(id).par_iter().any(is_fixed));
    // Without room, the fixups that need it fail, and name their variables.
    let fixed = needs_static
        .then(|| carrier::load(subject, true).ok())
        .flatten();
    let (library, location) = fixed
        .map_or_else(|| carrier::load(subject, false), Ok)
        .map_err(|error| LinkError::other(format!("cannot get thread-local storage: {error}")))?;
    graph.define_absolute(storage.module, location.module);
    if let Some(offset) = location.thread_offset {
        graph.set_thread_offset(storage.section, offset.cast_signed());
    }
    Ok(Some((library, location)))
}
