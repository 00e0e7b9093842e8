//! Counts and times of a link's stages.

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

    /// The lines of a table with a row for each record.
    pub fn table(records: &[Self]) -> Vec<String> {
        let head = format!(
            "{:<8} {:>9} {:>8} {:>9} {:>10} {:>11}",
            "stage", "seconds", "sections", "blocks", "edges", "bytes"
        );
        let rows = records.iter().map(|record| {
            let Self {
                sections,
                blocks,
                edges,
                bytes,
                ..
            } = record;
            let (stage, seconds) = (record.stage.name(), record.time.as_secs_f64());
            format!("{stage:<8} {seconds:>9.4} {sections:>8} {blocks:>9} {edges:>10} {bytes:>11}")
        });
        [head].into_iter().chain(rows).collect()
    }
}
