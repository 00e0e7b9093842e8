//! A unit's indirect jumps, and the tables that they go through.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::TableWithTargets;
use crate::analysis::findings::Findings;
use crate::analysis::tracing::{TableRead, TracedValue, ValueTracer};
use crate::ir::{Block, Body, Exit, Roles};

pub(in crate::analysis) struct TracedJump {
    pub(crate) address: u64,
    pub(crate) block: u32,
    /// Its ways through tables.
    pub(crate) routes: SmallVec<[TableRoute; 1]>,
    /// On some path its target is the result of other arithmetic.
    pub(crate) is_computed: bool,
    /// On some path its target is a constant.
    pub(crate) is_to_constant: bool,
}

#[derive(Clone, Copy)]
pub(in crate::analysis) struct TableRoute {
    pub(crate) read: TableRead,
    /// For a table of distances: the instruction that adds its address, and the one that supplies it.
    pub(crate) sum: Option<BaseAddition>,
}

#[derive(Clone, Copy)]
pub(in crate::analysis) struct BaseAddition {
    pub(super) added_at: u64,
    pub(super) origin: Option<u64>,
}

impl TableRoute {
    pub(crate) fn index_in(&self, tables: &[TableWithTargets]) -> Option<usize> {
        (tables.binary_search_by_key(&self.read.table, |it| it.table.address)).ok()
    }
}

/// Traces the jump of every block for which `wanted` holds.
pub(in crate::analysis) fn trace_jumps(
    tracer: &mut ValueTracer,
    wanted: impl Fn(&Block) -> bool,
) -> Vec<TracedJump> {
    let blocks = (0..)
        .zip(tracer.body.blocks.iter())
        .filter(|(_, block)| block.exit == Exit::Indirect && wanted(block));
    blocks
        .map(|(block, &Block { address, .. })| {
            let values = tracer.jump_targets(block);
            let routes = values.iter().filter_map(|value| match *value {
                TracedValue::Entry(read) if read.width == 8 => Some(TableRoute { read, sum: None }),
                TracedValue::Relative {
                    read,
                    origin,
                    added_at,
                } if read.width >= 4 => Some(TableRoute {
                    read,
                    sum: Some(BaseAddition { added_at, origin }),
                }),
                _ => None,
            });
            let is_computed = has_computed_target(tracer.body, &values);
            TracedJump {
                address: tracer
                    .steps(block)
                    .last()
                    .map_or(address, |step| step.address),
                block,
                routes: routes.collect(),
                is_computed,
                is_to_constant: values
                    .iter()
                    .any(|value| matches!(value, TracedValue::Constant(..))),
            }
        })
        .collect()
}

/// Whether a jump with these `values` may lead where no label or table shows.
fn has_computed_target(body: &Body, values: &[TracedValue]) -> bool {
    let is_inner = |address| {
        (body.parts.iter()).any(|it| it.code.contains(address) && address != it.code.address)
    };
    let is_label = |address| {
        let block = body.block_at(address).map(|it| &body.blocks[it as usize]);
        block.is_some_and(|it| it.address == address && it.roles.contains(Roles::LABEL))
    };
    // Large-model code adds two constants for a tail call; on other paths one may be lost.
    let is_from_got =
        (values.iter()).any(|it| matches!(*it, TracedValue::Constant(sum, None) if !is_inner(sum)));
    values.iter().any(|value| match *value {
        TracedValue::Constant(sum, None) => is_inner(sum) && !is_label(sum),
        TracedValue::Computed | TracedValue::Relative { .. } => !is_from_got,
        _ => false,
    })
}

/// Sorts `jumps` into groups by where they may lead. `targets` has the blocks of each table that
/// is understood; a jump through none of those may lead to any of the `labels`.
pub(in crate::analysis) fn group_jumps(
    jumps: &[TracedJump],
    targets: &BTreeMap<u64, Vec<u64>>,
    labels: &[u64],
    findings: &mut Findings,
) {
    let mut known: BTreeMap<SmallVec<[u64; 1]>, u32> = BTreeMap::new();
    for jump in jumps {
        let tables: SmallVec<[u64; 1]> = jump
            .routes
            .iter()
            .map(|route| route.read.table)
            .filter(|it| targets.contains_key(it))
            .collect();
        if tables.is_empty() && labels.is_empty() {
            continue;
        }
        let group = *known.entry(tables).or_insert_with_key(|tables| {
            let mut members: Vec<u64> = tables
                .iter()
                .flat_map(|table| &targets[table])
                .copied()
                .collect();
            members.sort_unstable();
            members.dedup();
            findings.groups.push(if tables.is_empty() {
                labels.to_vec()
            } else {
                members
            });
            findings.groups.len() as u32 - 1
        });
        findings.jump_groups.push((jump.address, group));
    }
}
