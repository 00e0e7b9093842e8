//! Applies the order of functions to the hot and warm sections. Cold fragments keep the order in
//! which they were emitted.

use anyhow::Result;
use hashbrown::HashMap;
use relace_linker::{BlockId, LinkGraph};

use super::EmittedCode;
use crate::analysis::Survey;
use crate::binary::Input;
use crate::ir::FunctionId;
use crate::profile::Heat;
use crate::rewrite::config::Config;
use crate::rewrite::experiment::HotFunction;
use crate::rewrite::plan::Plan;
use crate::rewrite::transform::{self, Temperature};

impl EmittedCode {
    /// Puts the hot fragments in the order that the configuration asks for. Warm fragments follow
    /// the order of their hot ones.
    pub(crate) fn order(
        &self,
        survey: &Survey,
        plan: &Plan,
        heat: Option<&Heat>,
        config: &Config,
        graph: &mut LinkGraph,
    ) -> Result<()> {
        let [hot, warm] = [Temperature::Hot, Temperature::Warm].map(|wanted| {
            let fragments = self.fragments().filter(|it| it.0.temperature == wanted);
            let mut blocks = Vec::from_iter(fragments.map(|(it, block)| (it.function, block)));
            blocks.sort_by_key(|&(id, _)| id);
            blocks
        });
        let sizes: Vec<_> = hot
            .iter()
            .map(|&(id, block)| (id, graph.block_size(block)))
            .collect();
        let order = transform::order_functions(
            &sizes,
            &survey.input.functions,
            plan,
            heat,
            config.function_order,
        );
        let hot = order.iter().map(|&position| hot[position as usize]);
        let warm_block = |(id, _)| Some(warm[warm.binary_search_by_key(&id, |it| it.0).ok()?].1);
        graph.reorder(
            self.sections.warm,
            hot.clone().filter_map(warm_block).collect(),
        )?;
        graph.reorder(self.sections.hot, hot.map(|it| it.1).collect())?;
        apply_experiment(survey.input, self, heat, config, graph)
    }
}

/// Lets the user's experiment, if there is one, reorder the hot fragments once more.
fn apply_experiment(
    input: &Input,
    code: &EmittedCode,
    heat: Option<&Heat>,
    config: &Config,
    graph: &mut LinkGraph,
) -> Result<()> {
    let Some(experiment) = config.experiment else {
        return Ok(());
    };
    let functions = &input.functions;
    let owners: HashMap<_, _> = code
        .fragments()
        .map(|(it, block)| (block, it.function))
        .collect();
    let mut calls: HashMap<u32, Vec<(u64, u64)>> = HashMap::new();
    for call in heat.iter().flat_map(|heat| heat.calls(functions)) {
        let callee = functions[FunctionId(call.to)].address;
        calls
            .entry(call.from)
            .or_default()
            .push((callee, call.count));
    }

    // Blocks that are no fragment of a function stay at the end.
    let (owned, others): (Vec<BlockId>, Vec<BlockId>) = graph
        .section_blocks(code.sections.hot)
        .iter()
        .partition(|block| owners.contains_key(*block));
    let names = Vec::from_iter(owned.iter().map(|block| input.name(owners[block])));
    let describe = |(&block, name): (&BlockId, _)| {
        let id = owners[&block];
        HotFunction {
            block,
            name,
            address: functions[id].address,
            size: graph.block_size(block),
            count: heat.map_or(0, |heat| heat.entry_count(id)),
            calls: calls.remove(&id.0).unwrap_or_default(),
        }
    };
    let names = names.iter().map(|name| String::from_utf8_lossy(name));
    let mut hot = Vec::from_iter(owned.iter().zip(names).map(describe));
    experiment.order_functions(&mut hot);
    let order = hot.iter().map(|function| function.block).chain(others);
    Ok(graph.reorder(code.sections.hot, order.collect())?)
}
