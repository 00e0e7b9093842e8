//! Counts and times of a link's stages.

use std::fmt;
use std::time::Duration;

use crate::{LinkGraph, Stage};

/// How long a stage took, and what was live when it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StageStatistics {
    /// Which stage.
    pub stage: Stage,
    /// Its time, without that of hooks.
    pub time: Duration,
    /// Sections that hold a block.
    pub sections: usize,
    /// Blocks.
    pub blocks: usize,
    /// Their edges.
    pub edges: usize,
    /// Their bytes, without padding.
    pub bytes: u64,
}

impl StageStatistics {
    pub(crate) fn take(stage: Stage, time: Duration, graph: &LinkGraph<'_>) -> Self {
        let sections = graph.sections();
        let blocks = || graph.live_blocks();
        Self {
            stage,
            time,
            sections: sections
                .filter(|&id| !graph.section_blocks(id).is_empty())
                .count(),
            blocks: blocks().count(),
            edges: blocks().map(|id| graph.edges(id).len()).sum(),
            bytes: blocks().map(|id| u64::from(graph.block_size(id))).sum(),
        }
    }
}

impl fmt::Display for StageStatistics {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stage, seconds) = (self.stage.name(), self.time.as_secs_f64());
        write!(
            out,
            "{stage:<7} {seconds:>8.4} s {:>3} sections ",
            self.sections
        )?;
        write!(
            out,
            "{:>8} blocks {:>9} edges {:>10} bytes",
            self.blocks, self.edges, self.bytes
        )
    }
}
