//! Shows each link of a rewrite to an experiment.

use relace_linker::{Label, LinkError, LinkGraph, Linker, Names};

use crate::binary::Input;
use crate::rewrite::config::Config;
use crate::rewrite::emit::{EmittedCode, Fragment};
use crate::rewrite::experiment::Link;

/// The linker for one link of a rewrite, with the hooks of the user's experiment if there is one.
pub(super) fn linker<'a>(
    link: Link,
    input: &'a Input,
    code: &'a EmittedCode,
    config: &'a Config<'a>,
) -> Linker<'a> {
    let mut linker = Linker::new();
    let Some(experiment) = config.experiment else {
        return linker;
    };
    linker.measure(move |statistics| experiment.measured(link, statistics));
    linker.after_each(move |stage, graph| {
        let known = graph.sections().len();
        experiment.after(link, stage, graph, &|graph| names(input, code, graph))?;
        // The layout of the file has no place for a section that it does not know.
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

/// Names for a view of the graph. Each fragment has its function's name, with a suffix such as
/// `.cold.0` on all but the first.
fn names(input: &Input, code: &EmittedCode, graph: &LinkGraph) -> Names {
    let mut names = Names::of(graph);
    let label = |(fragment, block): (&Fragment, _)| {
        let mut name = String::from_utf8_lossy(&input.name(fragment.function)).into_owned();
        name.extend(code.suffix(fragment, 0).map(|it| it.to_string()));
        Label::new(block, 0, graph.block_size(block).into(), name)
    };
    let labels = Vec::from_iter(code.fragments().map(label));
    names.add_labels(labels);
    names
}
