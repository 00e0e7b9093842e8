//! Orders the functions that have a hot fragment. The algorithms are in `ordering/`; this file
//! builds the call graph that they take.

use std::cmp::Reverse;

use crate::binary::Functions;
use crate::ir::FunctionId;
use crate::profile::Heat;
use crate::rewrite::config::FunctionOrder;
use crate::rewrite::plan::Plan;
use crate::rewrite::transform::ordering::{CallArc, LayoutNode, call_clusters, cd_sort, scramble};

/// Returns the positions in `hot` in their new order. `hot` has the function and the size of each
/// hot fragment, sorted by function. An order that needs a profile changes nothing without one.
pub(crate) fn order_functions(
    hot: &[(FunctionId, u32)],
    functions: &Functions,
    plan: &Plan,
    heat: Option<&Heat>,
    order: FunctionOrder,
) -> Vec<u32> {
    let mut positions: Vec<u32> = (0..hot.len() as u32).collect();
    let id = |position: &u32| hot[*position as usize].0;
    let sort = match (order, heat) {
        (FunctionOrder::Listed, _) => {
            positions.sort_by_key(|it| plan.rank(id(it)));
            return positions;
        }
        (FunctionOrder::Random, _) => {
            positions.sort_by_key(|it| scramble(id(it).0.into()));
            return positions;
        }
        (FunctionOrder::CdSort, Some(_)) => cd_sort::order,
        (FunctionOrder::CallChains, Some(_)) => call_clusters::hfsort,
        (FunctionOrder::PettisHansen, Some(_)) => call_clusters::pettis_hansen,
        (FunctionOrder::EntryCount, Some(heat)) => {
            positions.sort_by_key(|it| Reverse(heat.entry_count(id(it))));
            return positions;
        }
        _ => return positions,
    };
    let (nodes, calls) = heat
        .map(|heat| call_graph(hot, functions, plan, heat))
        .unwrap_or_default();
    sort(&nodes, &calls)
}

/// The call graph, whose nodes are positions in `hot`. The calls and counts of a folded function go
/// to the function whose body it shares.
fn call_graph(
    hot: &[(FunctionId, u32)],
    functions: &Functions,
    plan: &Plan,
    heat: &Heat,
) -> (Vec<LayoutNode>, Vec<CallArc>) {
    let mut nodes_by_function = vec![None; functions.len()];
    let mut nodes = Vec::with_capacity(hot.len());
    for (node, &(id, size)) in (0u32..).zip(hot) {
        let sharers = [id].into_iter().chain(plan.folds.twins(id));
        sharers
            .clone()
            .for_each(|id| nodes_by_function[id.index()] = Some(node));
        let count = sharers
            .map(|id| heat.entry_count(id))
            .fold(0, u64::saturating_add);
        nodes.push(LayoutNode {
            size,
            count: count.max(1),
        });
    }
    let calls = heat.calls(functions).into_iter().filter_map(|call| {
        let (from, to) = (
            nodes_by_function[call.from as usize]?,
            nodes_by_function[call.to as usize]?,
        );
        // Blocks have been reordered and split off, so the call's old offset is only scaled to the
        // new size.
        let old_size = functions[FunctionId(call.from)].size;
        let offset =
            u64::from(call.offset) * u64::from(nodes[from as usize].size) / u64::from(old_size);
        (from != to).then_some(CallArc {
            from,
            to,
            offset: offset as u32,
            count: call.count,
        })
    });
    let calls = calls.collect();
    (nodes, calls)
}
