//! Shows each link of a rewrite to an experiment.

use relace_linker::{Label, LinkError, LinkGraph, Linker, Names};

use crate::emit::Code;
use crate::input::Input;
use crate::{Link, Options};

/// The linker for one link of a rewrite.
pub(super) fn linker<'a>(
    link: Link,
    input: &'a Input,
    code: &'a Code,
    options: &'a Options,
) -> Linker<'a> {
    let mut linker = Linker::new();
    let Some(experiment) = &options.experiment else {
        return linker;
    };
    linker.measure(move |statistics| experiment.measured(link, statistics));
    linker.after_each(move |stage, graph| {
        let known = graph.sections().len();
        experiment.after(link, stage, graph, &|graph| names(input, code, graph))?;
        let mut added = graph.sections().skip(known).map(|id| graph.section(id));
        match added.find(|section| !section.is_link_only()) {
            None => Ok(()),
            Some(section) => Err(LinkError::other(format!(
                "the experiment's section {} must be link-only; add code and constants to .text and .rodata",
                section.name()
            ))),
        }
    });
    linker
}

/// Each fragment goes by its function's name, with `.cold.N` after the first.
fn names(input: &Input, code: &Code, graph: &LinkGraph) -> Names {
    let mut names = Names::of(graph);
    let mut labels = Vec::new();
    for group in &code.groups {
        for fragment in &group.fragments {
            let (block, name) = (group.block(fragment), input.name(fragment.function));
            let mut name = String::from_utf8_lossy(&name).into_owned();
            if let Some(number) = fragment.ordinal.checked_sub(1) {
                name += &format!(".cold.{number}");
            }
            labels.push(Label::new(block, 0, graph.block_size(block).into(), name));
        }
    }
    names.add_labels(labels);
    names
}
