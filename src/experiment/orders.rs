//! Lets an experiment order blocks and functions. It gets a slice of records that it can neither
//! make nor copy, so whatever it leaves there is a permutation.

use std::borrow::Cow;

use anyhow::Result;
use hashbrown::HashMap;
use relace_linker::{BlockId, LinkGraph};

use crate::Options;
use crate::emit::Code;
use crate::input::{FunctionId, Input};
use crate::ir::Body;
use crate::profile::{Counts, Heat};

/// A basic block of a function that is being rewritten.
#[derive(Debug)]
pub struct BasicBlock {
    id: u32,
    /// Where it starts in the input. A block that a pass added has that of the code it stands for.
    pub address: u64,
    /// Its size in the input, without a closing branch.
    pub size: u32,
    /// How often it ran, or 0 without a profile.
    pub count: u64,
    /// The [`id`](Self::id) of each block that it leads to, and how often it did so. The
    /// destinations of an indirect jump are known only from the profile.
    pub successors: Vec<(u32, u64)>,
}

impl BasicBlock {
    /// What tells it from the function's other blocks.
    pub fn id(&self) -> u32 {
        self.id
    }
}

/// The hot part of a function that was rewritten.
#[derive(Debug)]
pub struct HotFunction<'a> {
    block: BlockId,
    /// Its symbol, or a name made from its address.
    pub name: Cow<'a, str>,
    /// Where it starts in the input.
    pub address: u64,
    /// The size of the new code.
    pub size: u32,
    /// How often it was entered, or 0 without a profile.
    pub count: u64,
    /// The [`address`](Self::address) of the function that each call site called, and how often.
    pub calls: Vec<(u64, u64)>,
}

/// `order` holds the live blocks of one part of `body`, with its entry first.
pub(crate) fn order_blocks(
    input: &Input,
    body: &Body,
    counts: Option<&Counts>,
    options: &Options,
    order: &mut [u32],
) {
    let (Some(experiment), Some(&entry)) = (&options.experiment, order.first()) else {
        return;
    };
    let mut indirect: HashMap<u32, Vec<(u32, u64)>> = HashMap::new();
    for &(from, to, count) in counts.iter().flat_map(|it| &it.indirect) {
        indirect.entry(from).or_default().push((to, count));
    }
    let describe = |&id: &u32| {
        let block = &body.blocks[id as usize];
        let [taken, next] = counts.map_or([0; 2], |it| it.exits[id as usize]);
        let direct = [(block.next, next), (block.taken, taken)].into_iter();
        let direct = direct.filter_map(|(to, count)| Some((to.block()?, count)));
        let successors = direct.chain(indirect.remove(&id).unwrap_or_default());
        BasicBlock {
            id,
            address: block.address,
            size: block.size,
            count: counts.map_or(0, |it| it.blocks[id as usize]),
            successors: successors
                .filter(|&(to, _)| body.blocks[to as usize].part == block.part)
                .collect(),
        }
    };
    let mut blocks = Vec::from_iter(order.iter().map(describe));
    let name = input.name(body.part_of(&body.blocks[entry as usize]).id);
    experiment.order_blocks(&String::from_utf8_lossy(&name), &mut blocks);
    let others = blocks.iter().map(BasicBlock::id).filter(|&id| id != entry);
    for (slot, id) in order[1..].iter_mut().zip(others) {
        *slot = id;
    }
}

pub(crate) fn order_functions(
    input: &Input,
    code: &Code,
    heat: Option<&Heat>,
    options: &Options,
    graph: &mut LinkGraph,
) -> Result<()> {
    let Some(experiment) = &options.experiment else {
        return Ok(());
    };
    let functions = &input.functions;
    let fragments = code.groups.iter().flat_map(|group| {
        group
            .fragments
            .iter()
            .map(|it| (group.block(it), it.function))
    });
    let owners: HashMap<_, _> = fragments.collect();
    let mut calls: HashMap<u32, Vec<(u64, u64)>> = HashMap::new();
    for call in heat.iter().flat_map(|heat| heat.calls(functions)) {
        let callee = functions[FunctionId(call.to)].address;
        calls
            .entry(call.from)
            .or_default()
            .push((callee, call.count));
    }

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
