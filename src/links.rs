//! The two links of a rewrite.

use anyhow::Result;
use relace_linker::{AddressMap, LinkGraph, Sequential};

use crate::analysis::Survey;
use crate::emit::{self, Code, NewBody};
use crate::experiment::{self, Link};
use crate::input::Input;
use crate::metadata::symbols::SymbolWriter;
use crate::metadata::{probes, translation, unwind};
use crate::output::{self, Layout, PAGE_SIZE};
use crate::plan::Plan;
use crate::{Options, SplitStrategy};

/// The first link: it relaxes and places the new code, and resolves the address map.
pub(crate) fn link_code(
    input: &Input,
    code: &Code,
    options: &Options,
    graph: &mut LinkGraph,
) -> Result<AddressMap> {
    output::check_reach(input, output::first_free_page(&input.file))?;
    experiment::linker(Link::Code, input, code, options).lay_out(
        graph,
        &mut Sequential::new(output::first_free_page(&input.file), PAGE_SIZE),
    )?;
    let ends = graph
        .sections()
        .filter_map(|it| Some(graph.section_range(it)?.end));
    output::check_reach(input, ends.max().unwrap_or_default())?;
    Ok(AddressMap::parse(
        &graph.read_section(code.sections.address_map)?,
    )?)
}

/// The second link: everything that names code is built from the map, and joins the same graph.
pub(crate) fn link_tables<'data>(
    survey: &Survey<'data>,
    plan: &Plan,
    code: &Code,
    bodies: &[NewBody],
    map: &AddressMap,
    options: &Options,
    graph: &mut LinkGraph<'data>,
) -> Result<Layout<'data>> {
    let input = survey.input;
    unwind::write_tables(input, code, map, graph)?;
    let linker = |link| experiment::linker(link, input, code, options);
    let mut layout = Layout::decide(
        &input.file,
        survey.lowest_reference,
        &code.reuse,
        linker(Link::Tables),
        &code.graft.extensions,
        graph,
    )?;
    output::check_reach(input, layout.end())?;

    let writer = SymbolWriter {
        is_three_way: options.split == Some(SplitStrategy::HotWarmCold),
        input,
        plan,
        map,
        bodies,
        reuse: &code.reuse,
        placing: layout.placing(),
    };
    let mut patches = emit::patches(survey, plan, map)?;
    let reused = code.reuse.new_code(graph);
    patches.extend(code.reuse.traps(&reused));
    patches.extend(writer.dynamic_patches());
    let symbols = writer.tables(code, graph)?;
    layout.entry = plan.pointer_value(layout.entry, map);
    if let Some(runtime) = &code.runtime {
        runtime.install(graph, &mut layout.entry, &mut patches);
    }
    if !code.graft.patches.is_empty() {
        patches.retain(|patch| code.graft.patches.iter().all(|it| it.place != patch.place));
        patches.extend(&code.graft.patches);
    }
    if let Some(huge_pages) = &code.huge_pages {
        huge_pages.install(plan, map, graph, &mut layout.entry, &mut patches);
    }

    for (section, content) in probes::sections(survey, plan, map, &patches)? {
        layout.supply(section, vec![content]);
    }
    if options.address_translation {
        for (name, note) in translation::write_notes(survey, plan, code, map, graph)? {
            let section = output::unloaded(name.as_bytes(), object::elf::SHT_NOTE, 4);
            layout.supply(section, vec![note.into()]);
        }
    }

    layout.add_input(&input.file, patches, reused, linker(Link::Image), graph)?;
    layout.add_unloaded(symbols, options);
    Ok(layout)
}
