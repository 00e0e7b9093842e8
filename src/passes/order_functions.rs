//! Orders the hot fragments.

use crate::FunctionOrder;
use crate::input::{FunctionId, Functions};
use crate::layout::{Call, Node, cd_sort};
use crate::profile::Heat;

/// Sorts `hot`: for each function that has a hot fragment, its id, that fragment's size, and
/// whatever the caller wants carried along.
pub(crate) fn order_functions<T: Copy>(
    hot: &mut Vec<(FunctionId, u32, T)>,
    functions: &Functions,
    heat: Option<&Heat>,
    order: FunctionOrder,
) {
    hot.sort_by_key(|&(id, ..)| id);
    let (FunctionOrder::CdSort, Some(heat)) = (order, heat) else {
        return;
    };
    let mut nodes_by_function = vec![None; functions.len()];
    for (node, (id, ..)) in (0u32..).zip(hot.iter()) {
        nodes_by_function[id.index()] = Some(node);
    }
    let nodes: Vec<Node> = hot
        .iter()
        .map(|&(id, size, _)| Node {
            size,
            count: heat.entry_count(id).max(1),
        })
        .collect();
    let calls: Vec<Call> = (heat.calls(functions).into_iter())
        .filter_map(|call| {
            let (from, to) = (
                nodes_by_function[call.from as usize]?,
                nodes_by_function[call.to as usize]?,
            );
            // Blocks have moved and left, so only the site's rough position is known.
            let old_size = functions[FunctionId(call.from)].size;
            let offset =
                u64::from(call.offset) * u64::from(nodes[from as usize].size) / u64::from(old_size);
            Some(Call {
                from,
                to,
                offset: offset as u32,
                count: call.count,
            })
        })
        .collect();
    *hot = cd_sort::order(&nodes, &calls)
        .into_iter()
        .map(|node| hot[node as usize])
        .collect();
}
