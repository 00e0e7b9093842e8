//! Says where the linker's veneers lead, for the tables that must describe them.
//!
//! A veneer is a stub that the linker adds where a branch cannot reach its target. It belongs to no
//! function, as branches of several may share it. It changes no register that an unwinder needs, so
//! every table treats it as the start of the code that it leads to.

use hashbrown::HashMap;
use relace_linker::{BlockId, LinkGraph, Target, Veneer};

use super::{EmittedCode, Fragment, FragmentGroup};

/// The code that a veneer leads to.
#[derive(Clone, Copy)]
pub(crate) enum VeneerTarget<'a> {
    /// New code: a fragment, and an emitted offset in it.
    Fragment(&'a FragmentGroup, &'a Fragment, u32),
    /// Code of the input that has not moved, by its address.
    Old(u64),
    /// Anything else, such as a block that `relace patch` or an experiment added.
    Other,
}

/// Every veneer of the graph, with its target.
pub(crate) fn veneer_targets<'a>(
    code: &'a EmittedCode,
    graph: &LinkGraph,
) -> Vec<(Veneer, VeneerTarget<'a>)> {
    if graph.veneers().is_empty() {
        return Vec::new();
    }
    let of_group = |group: &'a FragmentGroup| {
        (group.fragments.iter()).map(move |it| (group.block(it), (group, it)))
    };
    let fragments: HashMap<BlockId, _> = code.groups.iter().flat_map(of_group).collect();
    let target = |veneer: &Veneer| match veneer.target {
        Target::Absolute(address) => VeneerTarget::Old(address),
        Target::Block(block) if let Some(&(group, fragment)) = fragments.get(&block) => {
            VeneerTarget::Fragment(group, fragment, veneer.anchor)
        }
        _ => VeneerTarget::Other,
    };
    graph.veneers().iter().map(|it| (*it, target(it))).collect()
}
