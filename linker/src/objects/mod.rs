//! Adds x86-64 ELF objects and archives to a graph.
//!
//! ```text
//! [read] -> resolve symbols, fetching members -> [split unwind tables] -> [blocks and edges]
//!        -> GOT and stubs -> check
//! ```
//!
//! Steps in brackets run in parallel. An input section becomes one block that borrows its bytes.

mod archive;
mod blocks;
mod definitions;
mod diagnose;
mod file;
mod fragments;
mod frames;
mod indirection;
mod input;
mod interner;
mod layout;
mod loaded;
#[cfg(feature = "inspect")]
mod naming;
mod outputs;
mod outside;
mod relocate;
mod resolve;
mod symbol_error;

pub use input::{Input, InputFile};
pub use loaded::{Definition, Frame, Keep, Loaded, ThreadStorage};
pub use outside::{Outside, Request, ThreadLocal};
pub use symbol_error::{SymbolError, SymbolProblem};

use crate::{LinkError, LinkGraph};

/// Says what to load. Constructors, destructors and retained sections are always live.
#[derive(Clone, Debug, Default)]
pub struct Loader<'data> {
    inputs: Vec<Input<'data>>,
    required: Vec<&'data str>,
    link_only: Vec<String>,
    keep: Keep,
}

impl<'data> Loader<'data> {
    /// A loader with no inputs, which keeps everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input. An archive serves every input, whether that comes before or after it. Of
    /// several archives that define a symbol, the first is used.
    pub fn add(&mut self, input: Input<'data>) -> &mut Self {
        self.inputs.push(input);
        self
    }

    /// Demands a definition of `symbol`, and keeps it live.
    pub fn require(&mut self, symbol: &'data str) -> &mut Self {
        self.required.push(symbol);
        self
    }

    /// Chooses what [`Loaded::roots`] holds.
    pub fn keep(&mut self, keep: Keep) -> &mut Self {
        self.keep = keep;
        self
    }

    /// Gathers the input sections of this name in a link-only section, which is live.
    pub fn link_only(&mut self, section: impl Into<String>) -> &mut Self {
        self.link_only.push(section.into());
        self
    }

    /// Adds the inputs to `graph`, in new sections. Nothing that is in the graph changes, and none
    /// of its names is looked at: `outside` answers for whatever the inputs do not define.
    ///
    /// After an error, the graph may hold part of the inputs and should be dropped.
    pub fn load(
        &self,
        graph: &mut LinkGraph<'data>,
        mut outside: impl FnMut(
            &Request<'_>,
            &mut LinkGraph<'data>,
        ) -> Result<Option<Outside>, LinkError>,
    ) -> Result<Loaded<'data>, LinkError> {
        let arch = graph.arch;
        let ask = &mut |request: &Request<'_>| outside(request, graph);
        let mut resolution = resolve::resolve(&self.inputs, &self.required, arch, ask)?;
        let mut outputs = outputs::Outputs::create(graph, &self.link_only);
        let layouts = layout::number(&resolution.objects, &mut outputs, graph)?;
        let made = definitions::settle(&mut resolution, &outputs, graph);
        let uses = blocks::append(&resolution, &layouts, &outputs, graph)?;

        let mut table = indirection::Table::new(&outputs);
        definitions::define_commons(&mut resolution, &outputs, graph)?;
        definitions::define_made(&made, &resolution, &mut table, graph);
        definitions::define(&resolution, &layouts, &mut table, graph)?;
        table.serve(&uses, &resolution, graph)?;
        table.flush(graph);
        fragments::join(&outputs, graph);

        let mut loaded = Loaded {
            resolution,
            layouts,
            outputs,
            table,
            uses,
            roots: None,
            keep: self.keep,
            required: self.required.clone(),
        };
        loaded.complete(graph)?;
        graph.check()?;
        loaded.check(graph)?;
        Ok(loaded)
    }
}
