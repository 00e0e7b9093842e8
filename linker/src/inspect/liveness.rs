//! Why a block survived dead stripping.

use std::collections::VecDeque;

use super::{View, printable};
use crate::{BlockId, Edge, LinkError, LinkGraph};

impl LinkGraph<'_> {
    /// A shortest chain of edges from a root of the last dead stripping to `block`: each with the
    /// block that holds it, the root first. It is empty for a root, and for any block of a graph
    /// that was never stripped. `None` if no root reaches the block.
    pub fn why_live(&self, block: BlockId) -> Option<Vec<(BlockId, Edge)>> {
        let Some(roots) = &self.roots else {
            return Some(Vec::new());
        };
        // A breadth-first search. For each block, this holds `None` until it is reached,
        // `Some(None)` for a root, and otherwise the block and the index of the edge that led to
        // it.
        let mut reached: Vec<Option<Option<(BlockId, u32)>>> = vec![None; self.blocks.len()];
        for root in roots {
            reached[root.index()] = Some(None);
        }
        let mut queue = VecDeque::from(roots.clone());
        while reached[block.index()].is_none() {
            let from = queue.pop_front()?;
            for (edge, index) in self.edges(from).zip(0..) {
                if let Some((to, _)) = self.locate(edge.target)
                    && reached[to.index()].is_none()
                {
                    reached[to.index()] = Some(Some((from, index)));
                    queue.push_back(to);
                }
            }
        }
        let step = |to: BlockId| reached[to.index()].flatten();
        let steps = std::iter::successors(step(block), |&(from, _)| step(from));
        let mut chain = Vec::from_iter(
            steps.filter_map(|(from, index)| Some((from, self.edge(from, index as usize)?))),
        );
        chain.reverse();
        Some(chain)
    }
}

impl View<'_> {
    /// Lines that say why the block that holds `name` is live, or that it is not.
    pub fn why_live(&self, name: &str) -> Result<Vec<String>, LinkError> {
        let block = self
            .find(name)
            .and_then(|(target, _)| self.graph.locate(target));
        let (block, _) =
            block.ok_or_else(|| LinkError::other(format!("no block holds `{name}`")))?;
        let Some(chain) = self.graph.why_live(block) else {
            return Ok(vec![format!("`{name}` is dead: no root reaches it")]);
        };
        let origin = |block| {
            self.names
                .origin(block)
                .map_or(String::new(), |it| format!(" ({it})"))
        };
        let mut lines = vec![format!("`{name}`{} is live", origin(block))];
        lines.extend(chain.iter().rev().map(|&(from, edge)| {
            let (field, target) = (
                self.describe(from, edge.offset.into()),
                self.describe_target(edge),
            );
            format!("  as {field}{} refers to {target}", origin(from))
        }));
        lines.push(match self.graph.roots {
            Some(_) => "  and that block is a root".to_owned(),
            None => "  as nothing is stripped".to_owned(),
        });
        Ok(lines.iter().map(|line| printable(line)).collect())
    }
}
