//! The worker threads of one call into the library.

use anyhow::{Context, Result};

use crate::support::error::Error;

/// The most items of a parallel loop that a thread takes at once. By default rayon hands out shares
/// so large that the other threads sit idle while the last share is finished.
pub(crate) const TASKS_AT_ONCE: usize = 8;

/// Runs `work` in a new pool, so that the caller's global pool is left alone. If `threads` is
/// `None`, the pool has a thread for each core.
pub(crate) fn in_thread_pool<T: Send>(
    threads: Option<usize>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T, Error> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads.unwrap_or(0))
        .build();
    pool.context("cannot start the worker threads")
        .and_then(|pool| pool.install(work))
        .map_err(Error)
}
