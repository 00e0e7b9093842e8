//! A link-only section of one's own, inside a real rewrite: a table of where every piece of new
//! code went. The linker fills it in, and it costs the output nothing.
//!
//!     cargo run --example link_only_section -- BINARY OUTPUT

use std::sync::Arc;

use anyhow::{Result, bail};
use relace::linker::{Batch, EdgeKind, LinkError, LinkGraph, Names, Protection, Section, Stage};
use relace::{Experiment, Link, Options};

const TABLE: &str = ".code_index";

/// A record is an address, a size, and a name that ends with a zero byte.
struct CodeIndex;

impl Experiment for CodeIndex {
    fn after(
        &self,
        link: Link,
        stage: Stage,
        graph: &mut LinkGraph<'_>,
        names: &dyn Fn(&LinkGraph<'_>) -> Names,
    ) -> Result<(), LinkError> {
        match (link, stage) {
            // No address is known yet, and sizes may still shrink, so the fields are edges.
            (Link::Code, Stage::Prune) => {
                let table = graph.add_section(Section::new(TABLE, Protection::Read).link_only());
                let mut batch = Batch::default();
                for label in names(graph).labels() {
                    batch.start_block(table, 1);
                    batch.push_field(EdgeKind::Pointer64, label.block.into(), 0);
                    batch.push_field(EdgeKind::Size64, label.block.into(), 0);
                    batch.extend(label.name.as_bytes());
                    batch.extend(&[0]);
                }
                graph.append(batch);
            }
            (Link::Code, Stage::Resolve) => {
                let table = graph.find_section(TABLE).expect("the first stage added it");
                print_records(&graph.read_section(table)?);
            }
            _ => {}
        }
        Ok(())
    }
}

fn print_records(mut bytes: &[u8]) {
    while let Some((fields, rest)) = bytes.split_first_chunk() {
        let fields = u128::from_le_bytes(*fields);
        let name = rest.split(|&byte| byte == 0).next().unwrap_or_default();
        println!(
            "{:016x} {:016x} {}",
            fields as u64,
            fields >> 64,
            String::from_utf8_lossy(name)
        );
        bytes = &rest[name.len() + 1..];
    }
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let [binary, output] = &arguments[..] else {
        bail!("usage: link_only_section BINARY OUTPUT");
    };
    let mut options = Options::default();
    options.experiment = Some(Arc::new(CodeIndex));
    relace::rewrite(binary.as_ref(), output.as_ref(), &options, &|_| {})?;
    Ok(())
}
