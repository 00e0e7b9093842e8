//! The live part of a graph as text, JSON or Graphviz.

use std::collections::BTreeSet;
use std::io::{self, Write};

use serde::{Serialize, Serializer};

use super::{View, printable};
use crate::{BlockId, Edge, Protection, SectionId};

const JSON_VERSION: u32 = 1;

/// The form of a dump.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A line for each section, block, label and edge.
    Text,
    /// The same content as JSON, for other programs to read.
    Json,
    /// A node for each block, and an arrow for each block that it refers to.
    Graphviz,
}

/// A JSON array whose items are made while it is written, because a graph may have millions of
/// blocks.
struct StreamedArray<F>(F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for StreamedArray<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

#[derive(Serialize)]
struct JsonGraph<Sections> {
    version: u32,
    sections: Sections,
}

#[derive(Serialize)]
struct JsonSection<'view, Blocks> {
    name: &'view str,
    protection: &'static str,
    link_only: bool,
    address: Option<u64>,
    size: Option<u64>,
    blocks: Blocks,
}

#[derive(Serialize)]
struct JsonBlock<'view> {
    id: usize,
    address: Option<u64>,
    size: u32,
    alignment: u64,
    origin: Option<&'view str>,
    labels: Vec<JsonLabel<'view>>,
    edges: Vec<JsonEdge>,
}

#[derive(Serialize)]
struct JsonLabel<'view> {
    name: &'view str,
    offset: u32,
    size: u64,
}

#[derive(Serialize)]
struct JsonEdge {
    offset: u32,
    kind: String,
    target: String,
    target_block: Option<usize>,
    target_address: Option<u64>,
    anchor: u32,
    addend: i64,
}

pub(super) fn protection_letters(protection: Protection) -> &'static str {
    match protection {
        Protection::Read => "r--",
        Protection::ReadWrite => "rw-",
        Protection::ReadExecute => "r-x",
    }
}

fn at(address: Option<u64>) -> String {
    address.map_or(String::new(), |address| format!(" at {address:#x}"))
}

/// A string of the DOT language, in which a backslash and `&` would start escapes.
fn quoted(text: &str) -> String {
    let text = printable(text).replace('\\', "\\\\").replace('"', "\\\"");
    format!("\"{}\"", text.replace('&', "&amp;"))
}

impl View<'_> {
    /// Writes every live block with its edges. Give it a buffered writer.
    pub fn dump(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Text => self.write_text(out),
            Format::Json => self.write_json(out),
            Format::Graphviz => self.write_graphviz(out),
        }
    }

    pub(super) fn used_sections(&self) -> impl Iterator<Item = SectionId> {
        let sections = self.graph.sections();
        sections.filter(|&id| !self.graph.section_blocks(id).is_empty())
    }

    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let graph = self.graph;
        for id in self.used_sections() {
            let section = graph.section(id);
            let kind = if section.is_link_only() {
                "link-only"
            } else {
                protection_letters(section.protection())
            };
            let start = at(graph.section_range(id).map(|range| range.start));
            writeln!(out, "section {} {kind}{start}", printable(section.name()))?;
            for &block in graph.section_blocks(id) {
                let (start, size) = (at(graph.block_address(block)), graph.block_size(block));
                let origin = self
                    .names
                    .origin(block)
                    .map(|it| format!(", from {}", printable(it)));
                let (alignment, origin) =
                    (graph.block_alignment(block), origin.unwrap_or_default());
                writeln!(
                    out,
                    "  block {}{start}, {size} bytes, aligned to {alignment}{origin}",
                    block.index()
                )?;
                for label in self.names.labels_in(block) {
                    writeln!(
                        out,
                        "    {:#x}: {}",
                        label.offset,
                        printable(&crate::demangle(&label.name))
                    )?;
                }
                for edge in graph.edges(block) {
                    let target = printable(&self.describe_target(edge));
                    writeln!(out, "    {:#x} {:?} -> {target}", edge.offset, edge.kind)?;
                }
            }
        }
        Ok(())
    }

    fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let graph = self.graph;
        let section = |id| JsonSection {
            name: graph.section(id).name(),
            protection: protection_letters(graph.section(id).protection()),
            link_only: graph.section(id).is_link_only(),
            address: graph.section_range(id).map(|range| range.start),
            size: graph.section_range(id).map(|range| range.end - range.start),
            blocks: StreamedArray(move || {
                graph
                    .section_blocks(id)
                    .iter()
                    .map(|&block| self.json_block(block))
            }),
        };
        let sections = StreamedArray(|| self.used_sections().map(section));
        serde_json::to_writer(
            &mut *out,
            &JsonGraph {
                version: JSON_VERSION,
                sections,
            },
        )?;
        writeln!(out)
    }

    fn json_block(&self, block: BlockId) -> JsonBlock<'_> {
        let graph = self.graph;
        let labels = self.names.labels_in(block).iter();
        let edge = |edge: Edge| JsonEdge {
            offset: edge.offset,
            kind: format!("{:?}", edge.kind),
            target: self.describe_target(edge),
            target_block: graph.locate(edge.target).map(|(block, _)| block.index()),
            target_address: graph.address_of(edge.target),
            anchor: edge.anchor,
            addend: edge.addend,
        };
        JsonBlock {
            id: block.index(),
            address: graph.block_address(block),
            size: graph.block_size(block),
            alignment: graph.block_alignment(block),
            origin: self.names.origin(block),
            labels: labels
                .map(|it| JsonLabel {
                    name: &it.name,
                    offset: it.offset,
                    size: it.size,
                })
                .collect(),
            edges: graph.edges(block).map(edge).collect(),
        }
    }

    fn write_graphviz(&self, out: &mut dyn Write) -> io::Result<()> {
        let graph = self.graph;
        writeln!(out, "digraph link {{\n  node [shape=box];")?;
        for id in self.used_sections() {
            let name = quoted(graph.section(id).name());
            writeln!(
                out,
                "  subgraph cluster_{} {{\n    label={name};",
                id.index()
            )?;
            for &block in graph.section_blocks(id) {
                writeln!(
                    out,
                    "    b{} [label={}];",
                    block.index(),
                    quoted(&self.describe(block, 0))
                )?;
            }
            writeln!(out, "  }}")?;
        }
        for block in graph.live_blocks() {
            let targets = graph
                .edges(block)
                .filter_map(|edge| graph.locate(edge.target));
            for target in BTreeSet::from_iter(targets.map(|(target, _)| target)) {
                writeln!(out, "  b{} -> b{};", block.index(), target.index())?;
            }
        }
        writeln!(out, "}}")
    }
}
