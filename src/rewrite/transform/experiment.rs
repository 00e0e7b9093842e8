//! Lets a user's [`Experiment`](crate::rewrite::experiment::Experiment) order the blocks of a
//! function.

use hashbrown::HashMap;

use crate::binary::Input;
use crate::ir::Body;
use crate::profile::BodyCounts;
use crate::rewrite::config::Config;
use crate::rewrite::experiment::BasicBlock;

/// `order` holds the live blocks of one function of `body`, with its entry first. The entry stays
/// first, wherever the experiment puts it.
pub(super) fn order_blocks(
    input: &Input,
    body: &Body,
    counts: Option<&BodyCounts>,
    config: &Config,
    order: &mut [u32],
) {
    let (Some(experiment), Some(&entry)) = (config.experiment, order.first()) else {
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
    for (block, id) in order[1..].iter_mut().zip(others) {
        *block = id;
    }
}
