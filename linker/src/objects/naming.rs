//! The objects' names for what they added to a graph.

use object::LittleEndian as LE;
use object::read::elf::Sym;

use super::Loaded;
use super::file::text;
use super::indirection::Referent;
use super::resolve::SymbolState;
use crate::{BlockId, Label, LinkGraph, Names, Target};

impl Loaded<'_> {
    /// The graph's own names, and those of the objects: every symbol, local ones too, each
    /// block's file and section, and `NAME@got` and `NAME@plt` for entries and stubs.
    pub fn names(&self, graph: &LinkGraph<'_>) -> Names {
        let resolution = &self.resolution;
        let mut names = Names::of(graph);
        let mut labels = Vec::new();
        for (object, layout) in resolution.objects.iter().zip(&self.layouts) {
            for block in layout.blocks().map(BlockId) {
                let section = text(object.section_name(layout.origin(block).0));
                names.set_origin(block, format!("{}:{section}", object.name));
            }
            labels.extend(object.labels().filter_map(|(index, section)| {
                let (symbol, name) = (&object.symbols()[index], object.symbol_name(index).ok()?);
                let offset = symbol.st_value(LE).try_into().ok()?;
                Some(Label::new(
                    layout.block(section)?,
                    offset,
                    symbol.st_size(LE),
                    text(name),
                ))
            }));
        }
        for (global, id) in resolution.globals.iter().zip(0..) {
            let (symbol, name) = (resolution.symbol(id), text(resolution.name(id)));
            if matches!(
                global.state,
                SymbolState::Common | SymbolState::LinkerDefined
            ) && let Some((block, offset)) = graph.locate(symbol)
            {
                labels.push(Label::new(
                    block,
                    offset,
                    graph.block_size(block).into(),
                    &*name,
                ));
            }
            names.name_symbol(symbol, name);
        }
        names.add_labels(labels);

        let entries = self
            .table
            .entries
            .iter()
            .map(|(&(entry, referent), &block)| {
                let name = name_of(referent, &names, graph).unwrap_or_default();
                Label::new(
                    block,
                    0,
                    graph.block_size(block).into(),
                    format!("{name}{}", entry.suffix()),
                )
            });
        let entries = Vec::from_iter(entries);
        names.add_labels(entries);
        names
    }
}

/// The name of what a GOT entry or a stub leads to.
fn name_of(referent: Referent, names: &Names, graph: &LinkGraph<'_>) -> Option<String> {
    if let Target::Symbol(symbol) = referent.target {
        return names.symbol(symbol).map(str::to_owned);
    }
    let (block, _) = graph.locate(referent.target)?;
    let labels = names.labels_in(block);
    let label = labels.get(labels.partition_point(|it| i64::from(it.offset) < referent.offset))?;
    Some(label.name.clone())
}
