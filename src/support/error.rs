//! The library's one error type.

/// Why a run failed. [`source`](std::error::Error::source) leads to the causes, outermost first.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(pub(crate) anyhow::Error);
