//! The routines that an output can gain. They use no library and no thread-local storage.

use std::num::NonZero;

use anyhow::Result;
use relace_linker::{Batch, Target};

/// The longest name of a counter file, to which `.N.fdata` is added.
pub(crate) const COUNTER_FILE_NAME_LIMIT: usize = 4000;

/// Each method fills the open block of `batch`.
pub(crate) trait Routines: Sync {
    /// The start-up routine that maps the counter file over the counters.
    fn map_counters(&self, settings: &CounterFile, batch: &mut Batch) -> Result<()>;

    /// The routine that counts the targets of indirect calls and jumps. Returns its unwind program.
    fn recorder(&self, settings: &Recorder, batch: &mut Batch) -> Result<Vec<u8>>;

    /// The start-up routine that moves `size` bytes of code at `start` onto huge pages. All of them
    /// must be mapped, and nothing may write them. It goes on to `continues_at`, or returns.
    fn use_huge_pages(
        &self,
        start: Target,
        size: u64,
        continues_at: Option<Target>,
        batch: &mut Batch,
    ) -> Result<()>;
}

/// Where the routine finds the environment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Environment {
    /// It is the entry point.
    OnStack,
    /// It is `DT_INIT`, called by glibc.
    ThirdArgument,
    /// It is `DT_INIT`, called by a loader that may pass nothing.
    Unavailable,
}

/// The settings of [`Routines::map_counters`].
pub(crate) struct CounterFile<'a> {
    pub(crate) environment: Environment,
    /// What ran first before, if anything did.
    pub(crate) continues_at: Option<Target>,
    /// The header and the description that follows it.
    pub(crate) header: Target,
    /// The target table, then the counters.
    pub(crate) counters: Target,
    pub(crate) variable: &'a str,
    pub(crate) name: &'a [u8],
    /// For a process that can open no file of the first name's pool.
    pub(crate) fallback_name: Option<&'a [u8]>,
    pub(crate) file_per_process: bool,
    /// How often old counts are cleared, if ever.
    pub(crate) window_seconds: Option<NonZero<u32>>,
}

/// The settings of [`Routines::recorder`].
pub(crate) struct Recorder {
    /// All code, old and new, lies between these.
    pub(crate) code: [Target; 2],
    /// Aligned to 256 bytes, the size of a bucket.
    pub(crate) table: Target,
    pub(crate) slots: u32,
    pub(crate) is_atomic: bool,
}
