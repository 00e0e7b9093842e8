//! Lets a user's [`Experiment`](crate::rewrite::experiment::Experiment) order the blocks of a
//! function.

use hashbrown::HashMap;

use super::Draft;
use crate::binary::Input;
use crate::ir::BlockIndex;
use crate::rewrite::config::Config;
use crate::rewrite::experiment::BasicBlock;

/// `order` holds the live blocks of one function of `body`, with its entry first. The entry stays
/// first, wherever the experiment puts it.
pub(super) fn order_blocks(
    input: &Input,
    draft: &Draft,
    config: &Config,
    order: &mut [BlockIndex],
) {
    let (Some(experiment), Some(&entry)) = (config.experiment, order.first()) else {
        return;
    };
    let mut indirect: HashMap<_, Vec<_>> = HashMap::new();
    for &(from, to, count) in draft.counts.iter().flat_map(|it| &it.indirect) {
        indirect.entry(from).or_default().push((to, count));
    }
    let describe = |&id: &BlockIndex| {
        let block = draft.block(id);
        let direct = draft.exits(id).edges(&block).into_iter().rev();
        let direct = direct.filter_map(|(to, count)| Some((to.block()?, count)));
        let successors = direct.chain(indirect.remove(&id).unwrap_or_default());
        BasicBlock {
            id: id.0,
            address: block.address,
            size: block.size,
            count: draft.count(id),
            successors: successors
                .filter(|&(to, _)| draft.block(to).part == block.part)
                .map(|(to, count)| (to.0, count))
                .collect(),
        }
    };
    let mut blocks = Vec::from_iter(order.iter().map(describe));
    let name = input.name(draft.body.part_of(&draft.block(entry)).id);
    experiment.order_blocks(&String::from_utf8_lossy(&name), &mut blocks);
    let others = blocks.iter().filter(|it| it.id != entry.0);
    for (index, block) in order[1..].iter_mut().zip(others) {
        *index = BlockIndex(block.id);
    }
}
