//! The worker threads of one call into the library.

use anyhow::{Context, Result};

use crate::support::error::Error;

/// The most tasks that a thread takes at once. Left to itself, rayon hands out shares so large that
/// other threads wait for the last.
pub(crate) const TASKS_AT_ONCE: usize = 8;

/// Unset, `threads` is one for each core.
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
