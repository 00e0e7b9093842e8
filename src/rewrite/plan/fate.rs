//! A function's fate. The parent module explains how it is chosen.

use serde::Serialize;

use crate::analysis::PinReason;

/// What is done with a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "fate", content = "reason", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fate {
    /// It was not chosen for rewriting, or breakpoints would miss it if it moved. It stays, and its
    /// references follow the functions that moved.
    Left,
    /// It keeps its address and every byte.
    Pinned(PinReason),
    /// It has a new body, but pointers to it keep the old address.
    Forwarded,
    /// It has a new body and a new address. The old body may still run.
    Repointed,
    /// It has a new body and a new address, and nothing can reach the old body.
    Reclaimed,
}

impl Fate {
    /// Whether the function has a new body.
    pub fn is_moved(self) -> bool {
        matches!(self, Self::Forwarded | Self::Repointed | Self::Reclaimed)
    }
}
